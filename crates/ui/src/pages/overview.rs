//! The front page: what needs attention and why, and then the nodes.

use drover_model::JobKey;
use drover_model::acl::Capability::{ListJobs, Read, ReadJob, SubmitJob};
use maud::{Markup, html};

use super::{editor, job, map};
use crate::condition::{Class, NodeCondition};
use crate::layout::Section;
use crate::link::Link;
use crate::parts::{Count, Icon, PageHeader, Share, counted, cpu, empty, job_link, memory, when};
use crate::summary::Member;
use crate::{Page, PageContext};

const JOBS_MAX: usize = 5;
const NODES_MAX: usize = 3;

pub fn show(cx: &PageContext) -> Page {
    let summary = cx.summary;
    let namespaces = cx.namespaces(ListJobs);
    let reads_nodes = cx.may_on_nodes(Read);
    let [troubled, active, ended] = Class::ALL.map(|class| summary.jobs.count(&namespaces, class));
    let down = if reads_nodes { summary.nodes.all.count(NodeCondition::Down) } else { 0 };
    let (title, about) = headline(troubled, down, active);
    let down_nodes = summary.nodes.members(&summary.nodes.all).take(down.min(NODES_MAX));
    let body = html! {
        (PageHeader { actions: editor::button(cx), ..PageHeader::new(&title, about) })
        @if troubled + down > 0 {
            div #attention.card {
                @for job in summary.jobs.worst(&namespaces, JOBS_MAX) { (job_concern(cx, job)) }
                @for member in down_nodes { (node_concern(cx, member)) }
                @if troubled > JOBS_MAX {
                    p.note {
                        a href=(Link::to("/ui/jobs").with("show", "attention")) {
                            "And " (counted(troubled - JOBS_MAX, "more job", "more jobs"))
                        }
                    }
                }
                @if down > NODES_MAX {
                    p.note { a href="/ui/clients" { "And " (counted(down - NODES_MAX, "more node", "more nodes")) } }
                }
            }
        }
        @if troubled + active + ended == 0 && !cx.namespaces(SubmitJob).is_empty() {
            (empty(
                Icon::JOBS,
                "Run your first job",
                "Start from an example here, or use `drover job run FILE`.",
                editor::button(cx),
            ))
        }
        div #stats.stats {
            a.card.padded href="/ui/jobs" {
                small { "Jobs" } b { (Count(active)) small { " of " (Count(troubled + active)) " doing well" } }
            }
            @if reads_nodes { (totals(cx)) }
        }
        @if reads_nodes { (map::show(cx)) }
    };
    Page::new(Section::Overview, title, body)
}

fn headline(jobs: usize, nodes: usize, active: usize) -> (String, &'static str) {
    let kinds = [(jobs, "job", "jobs"), (nodes, "node", "nodes")].into_iter().filter(|&(count, ..)| count > 0);
    let subject = kinds.map(|(count, one, many)| counted(count, one, many)).collect::<Vec<_>>().join(" and ");
    match (jobs + nodes, active) {
        (0, 0) => ("All quiet".into(), "Nothing runs at the moment."),
        (0, _) => ("All is well".into(), "Nothing needs your attention."),
        (1, _) => (format!("{subject} needs attention"), "Here is what stands in the way."),
        _ => (format!("{subject} need attention"), "Here is what stands in the way."),
    }
}

fn job_concern(cx: &PageContext, key: &JobKey) -> Markup {
    let Some(record) = cx.state.job(key) else { return html! {} };
    let condition = cx.summary.jobs.condition(key);
    let badge = condition.badge(record);
    html! {
        div.concern.(badge.0) {
            div.row { (job_link(key)) (badge) }
            @if cx.may(ReadJob, &key.namespace) {
                p { (job::why::in_brief(cx, record)) }
                @if condition.is_of_rollout() {
                    a.button.next href=(Link::job(key)) { "See rollout" }
                } @else {
                    a.button.next href=(Link::job(key).then("why")) { "See why" }
                }
            }
        }
    }
}

fn node_concern(cx: &PageContext, Member { node, .. }: &Member) -> Markup {
    html! {
        div.concern.bad {
            div.row { a.name href=(Link::node(node.id())) { (node.info.name) } (NodeCondition::Down.badge()) }
            p {
                "This node stopped answering " (when(node.status_since, cx.now)) ". Its tasks may be running still."
            }
            a.button.next href=(Link::node(node.id())) { "See node" }
        }
    }
}

fn totals(cx: &PageContext) -> Markup {
    let all = &cx.summary.nodes.all;
    let used = all.used;
    let capacity = all.capacity;
    let amounts = [
        ("CPU reserved", Share::new(used.cpu.0, capacity.cpu.0), cpu(capacity.cpu)),
        ("Memory reserved", Share::new(used.memory.0, capacity.memory.0), memory(capacity.memory)),
    ];
    html! {
        a.card.padded href="/ui/clients" {
            small { "Nodes" } b { (Count(all.count(NodeCondition::Ready))) small { " of " (Count(all.len())) " ready" } }
        }
        @for (name, share, whole) in amounts {
            div.card.padded { small { (name) } b { (share) small { " of " (whole) } } (share.bar()) }
        }
    }
}
