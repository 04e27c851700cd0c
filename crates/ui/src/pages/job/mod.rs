//! A job or unit: its overview, and what its other tabs share.

mod actions;
mod deployment;
pub(super) mod runs;
pub mod versions;
pub mod why;

use drover_model::Job;
use drover_model::job::{Group, Periodic};
use drover_state::JobRecord;
use maud::{Markup, html};

use super::alloc_table::{self, ListedOn};
use crate::condition::{AllocCounts, Class, Condition, is_troubled};
use crate::layout::Section;
use crate::link::{self, Link};
use crate::parts::{Count, PageHeader, Tone, cpu, facts, file, memory, meter, panel, views, when};
use crate::{Page, PageContext};

const GROUPS_MAX: usize = 50;

#[derive(Clone, Copy, PartialEq)]
enum Tab {
    Overview,
    Why,
    Versions,
    Source,
}

fn page(cx: &PageContext, record: &JobRecord, shown: Tab, body: Markup) -> Page {
    let version = &record.current;
    let key = record.job().key();
    let mut crumbs = vec![("Jobs", Link::to("/ui/jobs"))];
    crumbs.push((&key.namespace, Link::to("/ui/jobs").with("namespace", &key.namespace)));
    crumbs.extend(version.origin.iter().map(|origin| (&*origin.parent.id, Link::job(&origin.parent))));
    let header = PageHeader {
        crumbs: &crumbs,
        title: &key.id,
        badge: Some(cx.summary.jobs.condition(&key).badge(record)),
        about: html! {
            (kind(record)) " · version " (version.number) " · submitted " (when(version.submitted.at, cx.now))
            @if let Some(submitter) = &version.submitter { " by " (submitter) }
        },
        actions: actions::of_job(cx, record),
    };
    let tabs = [
        ("Overview", Link::job(&key), shown == Tab::Overview),
        ("Why", Link::job(&key).then("why"), shown == Tab::Why),
        ("Versions", Link::job(&key).then("versions"), shown == Tab::Versions),
        ("Source", Link::job(&key).then("definition"), shown == Tab::Source),
    ];
    Page::new(Section::Jobs, &*key.id, html! { (header) (views("tabs", tabs)) (body) })
}

pub(super) fn kind(record: &JobRecord) -> String {
    let job = record.job();
    match job.unit {
        Some(_) if job.kind.is_system() => "global unit".into(),
        Some(_) => "unit".into(),
        None if record.current.is_parent() => format!("{} {}", record.current.role(), job.kind),
        None => job.kind.to_string(),
    }
}

fn shares(counts: AllocCounts) -> [(Tone, u32, &'static str); 5] {
    [
        (Tone::Good, counts.running, "running"),
        (Tone::Idle, counts.complete, "complete"),
        (Tone::Busy, counts.starting, "starting"),
        (Tone::Bad, counts.unknown, "out of touch"),
        (Tone::Warning, counts.unplaced, "without a node"),
    ]
}

pub(super) fn bar(counts: AllocCounts) -> Markup {
    meter(counts.wanted, &shares(counts).map(|(tone, count, _)| (tone, count)))
}

/// A job's condition, deployment, groups and allocations.
pub fn overview(cx: &PageContext, record: &JobRecord) -> Page {
    let job = record.job();
    let key = record.job().key();
    let condition = cx.summary.jobs.condition(&key);
    let is_held_up = condition.class() == Class::Attention || condition == Condition::Queued;
    // A deployment's own panel already explains it.
    let is_explained = is_held_up && !condition.is_of_rollout();
    let others = cx.state.allocs_of_job(&key).map(|alloc| &**alloc).filter(|alloc| !is_troubled(alloc));
    let allocs = cx.summary.jobs.troubled(cx.state, &key).chain(others).filter(|alloc| record.owns(alloc));
    let body = html! {
        @if is_explained {
            div #concern.card {
                div.concern.(condition.badge(record).0) {
                    b { "What stands in the way" }
                    p { (why::in_brief(cx, record)) }
                    a.button.next href=(Link::job(&key).then("why")) { "See why" }
                }
            }
        }
        (deployment::progress(cx, record))
        @if record.current.is_parent() { (runs::recent(cx, record)) } @else {
            div #groups.columns { @for spec in job.groups.iter().take(GROUPS_MAX) { (group(cx, record, spec)) } }
        }
        @if let Some(list) = alloc_table::list(cx, ListedOn::Job, allocs) { section #copies { h2 { "Copies" } (list) } }
        div #details.columns {
            (about(job))
            @if !job.meta.is_empty() { (panel("Meta", facts(&job.meta))) }
        }
    };
    page(cx, record, Tab::Overview, body)
}

fn group(cx: &PageContext, record: &JobRecord, group: &Group) -> Markup {
    let counts = AllocCounts::of(record, |name| name == group.name);
    let all_cpu = group.cpu();
    let all_memory = group.memory();
    html! {
        div.card.padded.group-bars {
            header {
                h2 {
                    (group.name) " " small { (Count(counts.running + counts.complete)) " of " (Count(counts.wanted)) }
                }
                (actions::scale(cx, record, group))
            }
            (bar(counts))
            ul.legend {
                @for (tone, count, word) in shares(counts) { @if count > 0 { li.(tone) { (Count(count)) " " (word) } } }
            }
            @if record.job().unit.is_none() {
                small {
                    @for task in &group.tasks { (task.name) " (" (task.driver) ") · " }
                    (cpu(all_cpu)) " and " (memory(all_memory)) " for each copy"
                }
            }
        }
    }
}

fn about(job: &Job) -> Markup {
    let schedule = |periodic: &Periodic| {
        let lines: Vec<_> = periodic.cron.iter().chain(&periodic.crons).map(String::as_str).collect();
        format!("{} ({})", lines.join("; "), if periodic.enabled { &periodic.time_zone } else { "disabled" })
    };
    let known = [
        ("Name", job.name.clone()),
        ("Priority", job.priority.to_string()),
        ("Datacenters", job.datacenters.join(", ")),
        ("Node pool", job.node_pool.clone()),
        ("Schedule", job.periodic.iter().map(schedule).collect()),
        (
            "After",
            job.after.iter().map(|after| format!("{} ({})", after.name, after.state)).collect::<Vec<_>>().join(", "),
        ),
    ];
    let body = html! {
        @if let Some(ui) = &job.ui {
            p { (ui.description) }
            div.row {
                @for entry in &ui.links {
                    @if let Some(url) = link::outside(&entry.url) { a.button href=(url) rel="noreferrer" { (entry.label) } }
                }
            }
        }
        (facts(known.into_iter().filter(|(_, value)| !value.is_empty())))
    };
    panel("About", body)
}

/// The file that the job came from, or else the job as JSON; and whether it is the file.
pub(super) fn text(record: &JobRecord) -> (String, bool) {
    match record.current.source.as_ref().filter(|source| !source.text.is_empty()) {
        Some(source) => (source.text.clone(), true),
        None => (serde_json::to_string_pretty(record.job()).unwrap_or_default(), false),
    }
}

/// A job's source file.
pub fn source(cx: &PageContext, record: &JobRecord) -> Page {
    let (text, is_source_file) = text(record);
    let values =
        record.current.source.iter().filter(|source| !source.variable_flags.is_empty() || !source.variables.is_empty());
    let body = html! {
        @if !is_source_file { p.soft { "This job came without its file, so here it is as the API has it." } }
        div.card { (file(&text)) }
        @for source in values {
            details.card.padded {
                summary { "The values of its variables" } (facts(&source.variable_flags)) pre { (source.variables) }
            }
        }
    };
    page(cx, record, Tab::Source, body)
}
