//! The `why` page: a funnel from all nodes down through each rule, beside the lines of the file that make the rules.

use drover_model::deployment::DeploymentPhase;
use drover_model::reason::{AllocCondition, AllocWhy, Condition, FilterStep, GroupWhy, Obstacle, Unplaced, Why};
use drover_state::JobRecord;
use maud::{Markup, html};

use super::{Tab, deployment, page, text};
use crate::link::Link;
use crate::parts::{Count, Mark, Paged, Tone, counted, excerpt, node_link, prose};
use crate::{Page, PageContext};

const GROUPS_PER_PAGE: usize = 10;

pub fn show(cx: &PageContext, record: &JobRecord) -> Page {
    let why = cx.summary.why(&record.job().key(), cx.now, cx.viewer);
    let mut groups: Vec<_> = why.groups.iter().collect();
    groups.sort_by_key(|group| (group.unplaced.is_none(), group.all_running()));
    let groups = Paged::new(cx, groups, GROUPS_PER_PAGE);
    let marks: Vec<_> = groups.items.iter().flat_map(|group| marks(group)).collect();
    let (text, is_source_file) = text(record);
    let body = html! {
        div.columns {
            div.stack {
                @if why.is_held_back() {
                    div.card.padded {
                        p.lines { (prose(obstacle(&why))) }
                        @let root = &why.root().job;
                        @if *root != why.job && cx.state.job(root).is_some() {
                            p { a href=(Link::job(root).then("why")) { "More about " (root.id) } }
                        }
                    }
                }
                @for group in &groups.items {
                    (group_panel(cx, if why.groups.len() == 1 { &why.job.id } else { &group.name }, group))
                }
                @if let Some(deployment) = &why.rollout { div.card.padded { (deployment::explanation(cx, deployment)) } }
                (groups.pager)
            }
            @if is_source_file { div.card { (excerpt(&text, &marks)) } }
        }
    };
    page(cx, record, Tab::Why, body)
}

/// The main reason, in a sentence or two.
pub(in crate::pages) fn in_brief(cx: &PageContext, record: &JobRecord) -> Markup {
    brief(&cx.summary.why(&record.job().key(), cx.now, cx.viewer))
}

fn brief(why: &Why) -> Markup {
    let unplaced = why.groups.iter().find_map(|group| group.unplaced.as_ref());
    let troubled = why.groups.iter().flat_map(|group| &group.allocs).find(|alloc| !is_fine(alloc));
    let held = why
        .rollout
        .as_ref()
        .filter(|deployment| deployment.phase != DeploymentPhase::Running || deployment.awaits_promotion());
    html! {
        @if why.fault.is_none() && matches!(why.obstacle, Some(Obstacle::Parent(_))) && why.root().job != why.job {
            (brief(why.root()))
        } @else if why.is_held_back() {
            (prose(obstacle(why).split("\n\n").next().unwrap_or_default()))
        } @else if let Some(unplaced) = unplaced {
            (counted(unplaced.count, "copy has", "copies have")) " no node. "
            @if let Some(last) = unplaced.filters.last() {
                code { (last.condition.requirement) } " rules out "
                @match last.ruled_out {
                    1 if unplaced.nodes == 1 => "the only one. ",
                    all if all == unplaced.nodes => { "all " (Count(all)) ". " },
                    rest => { "the last " (Count(rest)) " of " (Count(unplaced.nodes)) ". " },
                }
            } @else {
                "The cluster has none yet."
            }
            @if let Some(advice) = advice(unplaced).next() { (prose(advice)) }
        } @else if let Some(note) = why.groups.iter().find_map(|group| group.data.first()).filter(|_| !why.all_running()) {
            (prose(note))
        } @else if let Some(rollout) = held {
            (prose(rollout.to_string().lines().next().unwrap_or_default().trim_end_matches(" At that time:")))
        } @else if let Some(alloc) = troubled {
            (prose(alloc))
        } @else if let Some(group) = why.groups.iter().find(|group| !group.all_running()) {
            (group.name) " " (group.headline())
        }
    }
}

fn obstacle(why: &Why) -> String {
    Why { groups: Vec::new(), rollout: None, ..why.clone() }.to_string()
}

fn is_fine(alloc: &AllocWhy) -> bool {
    alloc.unhealthy_reasons.is_empty()
        && alloc.stale_templates.is_empty()
        && alloc.prefetch.is_none()
        && matches!(
            alloc.condition,
            AllocCondition::Running { .. } | AllocCondition::Succeeded | AllocCondition::Starting
        )
}

/// Advice for unplaced allocations: likely mistakes first, and then what would let one be placed.
fn advice(unplaced: &Unplaced) -> impl Iterator<Item = String> {
    let keys = unplaced.filters.iter().flat_map(|step| &step.unknown_keys).map(ToString::to_string);
    let hints = unplaced.filters.iter().flat_map(|step| &step.hint).map(ToString::to_string);
    let data = unplaced.data.iter().map(ToString::to_string);
    data.chain(keys).chain(hints).chain(unplaced.remedies.iter().map(|remedy| format!("It would run {remedy}.")))
}

fn marks(group: &GroupWhy) -> Vec<Mark> {
    let mark =
        |condition: &Condition, tone, words| Some(Mark { line: condition.at.as_ref()?.line as usize, tone, words });
    match &group.unplaced {
        Some(unplaced) => (unplaced.filters.iter())
            .filter_map(|step| mark(&step.condition, Tone::Warning, format!("rules out {}", Count(step.ruled_out))))
            .collect(),
        None => group.rules.iter().filter_map(|rule| mark(rule, Tone::Good, "met".into())).collect(),
    }
}

fn group_panel(cx: &PageContext, subject: &str, group: &GroupWhy) -> Markup {
    html! {
        section.card.padded {
            h2 { (subject) " " (group.headline()) }
            @if let Some(unplaced) = &group.unplaced { (shortage(unplaced)) }
            @if let Some(node) = &group.reserved {
                p {
                    "Newer work stays off " (node_link(cx, node.id)) ", where it will fit once batch work has ended."
                }
            }
            @if !group.allocs.is_empty() {
                ol.timeline {
                    @for alloc in &group.allocs {
                        li.(if is_fine(alloc) { Tone::Good } else { Tone::Warning }) {
                            a.link href=(Link::alloc(alloc.alloc)) { (alloc.name) }
                            " on " (node_link(cx, alloc.node.id))
                            " " (prose(&alloc.condition))
                            @if let Some(blocker) = &alloc.replacement_blocker { " " (prose(blocker)) }
                            @if let Some(prefetch) = &alloc.prefetch { small { (prose(prefetch)) } }
                            @for reason in &alloc.unhealthy_reasons { small { (prose(reason)) } }
                            @for problem in &alloc.stale_templates { small { (prose(problem)) } }
                        }
                    }
                    @if group.unlisted > 0 { li.soft { "And " (Count(group.unlisted)) " more." } }
                }
            }
            @for note in &group.data { p { (prose(note)) } }
            @if group.unplaced.is_none() && group.running > 0 && group.outdated == 0 {
                p.soft {
                    "Its nodes were chosen among those that had room and passed its rules: "
                    @for rule in &group.rules { code { (rule.requirement) } " " }
                }
            }
        }
    }
}

pub(in crate::pages) fn shortage(unplaced: &Unplaced) -> Markup {
    let advice: Vec<_> = advice(unplaced).collect();
    html! {
        @if unplaced.nodes == 0 { p { "The cluster has no nodes yet." } } @else { (funnel(unplaced)) }
        @if !advice.is_empty() {
            div.advice { h3 { "What would help" } @for sentence in advice { p { (prose(sentence)) } } }
        }
        @if !unplaced.nearest.is_empty() {
            h3 { "Nearest misses" }
            ul.soft {
                @for miss in &unplaced.nearest {
                    li {
                        b { (miss.node.name) } " fails only on "
                        @for (position, unmet) in miss.unmet.iter().enumerate() {
                            @if position > 0 { "; and on " }
                            code { (unmet.condition.requirement) }
                            @if let Some(has) = &unmet.has { ", with " (has) }
                        }
                    }
                }
            }
        }
    }
}

fn funnel(unplaced: &Unplaced) -> Markup {
    let all = unplaced.nodes;
    let before = unplaced
        .filters
        .iter()
        .scan(all, |left, step| Some(std::mem::replace(left, left.saturating_sub(step.ruled_out))));
    html! {
        ol.funnel {
            li { (band(all, all, all)) div { b { (counted(all, "node", "nodes")) " in question" } } }
            @for (FilterStep { condition, ruled_out, found, .. }, before) in unplaced.filters.iter().zip(before) {
                li {
                    (band(before, before.saturating_sub(*ruled_out), all))
                    div {
                        code { (condition.requirement) }
                        small {
                            @if let Some(at) = &condition.at {
                                a.link href={ "#L" (at.line) } { "Line " (at.line) } " rules"
                            } @else {
                                "Rules"
                            }
                            " out " (Count(ruled_out))
                            @if let Some(found) = found { ": " (found) }
                        }
                    }
                }
            }
        }
    }
}

/// One step of the funnel, which `before` nodes of `all` enter and `after` leave.
fn band(before: u32, after: u32, all: u32) -> Markup {
    // Give any number of nodes a minimum width, so that one out of thousands still shows.
    let half = |nodes: u32| if nodes == 0 { 0.0 } else { 3.0 + 47.0 * f64::from(nodes) / f64::from(all) };
    let top = half(before);
    let bottom = half(after);
    let shape =
        |bottom: f64| format!("{:.1},0 {:.1},0 {:.1},1 {:.1},1", 50.0 - top, 50.0 + top, 50.0 + bottom, 50.0 - bottom);
    html! {
        figure {
            svg viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" { polygon points=(shape(bottom)) {} }
            figcaption { (Count(after)) span.unseen { " left" } }
        }
    }
}
