//! The list of nodes, and one node.

use drover_model::acl::Capability::{ReadJob, Write};
use drover_model::node::drain::Drain;
use drover_model::node::{DriverHealth, Node};
use maud::{Markup, html};
use serde_json::json;

use super::alloc_table::{self, ListedOn};
use super::map;
use crate::condition::NodeCondition;
use crate::layout::Section;
use crate::link::Link;
use crate::parts::{
    Action, Badge, Count, Icon, PageHeader, Paged, ROWS, Share, Tone, cpu, empty, facts, filter, memory, no_match,
    panel, prose, table, when,
};
use crate::summary::Member;
use crate::{Page, PageContext};

const WAITS_MAX: usize = 10;
const NANOS_PER_MINUTE: u64 = 60_000_000_000;

pub fn list(cx: &PageContext) -> Page {
    let nodes = &cx.summary.nodes;
    let page = Paged::new(cx, nodes.members_named(&nodes.all, cx.matches_search()), ROWS);
    let about =
        format!("{} of {} take new work.", Count(nodes.all.count(NodeCondition::Ready)), Count(nodes.all.len()));
    let body = html! {
        (PageHeader { actions: filter(cx, "nodes", &[], &[]), ..PageHeader::new("Nodes", about) })
        section {
            @if nodes.all.len() == 0 {
                (map::no_nodes())
            } @else if page.items.is_empty() {
                (no_match())
            } @else {
                (rows(&page.items))
            }
            (page.pager)
        }
    };
    Page::new(Section::Nodes, "Nodes", body)
}

pub(super) fn rows(members: &[&Member]) -> Markup {
    let rows = html! {
        @for member in members {
            @let info = &member.node.info;
            @let used = member.used;
            @let capacity = member.capacity();
            tr {
                td { a.name href=(Link::node(info.id)) { (info.name) } }
                td { (member.condition().badge()) }
                td.minor { (info.datacenter) }
                td.minor { (info.pool) }
                td.minor { (Count(used.allocs)) }
                td.minor { (Share::new(used.cpu.0, capacity.cpu.0).gauge("")) }
                td { (Share::new(used.memory.0, capacity.memory.0).gauge("")) }
            }
        }
    };
    table(&["Name", "Status", "~Datacenter", "~Pool", "~Copies", "~CPU", "Memory"], rows)
}

pub fn show(cx: &PageContext, node: &Node) -> Page {
    let info = &node.info;
    let readable = cx.namespaces(ReadJob);
    let header = PageHeader {
        crumbs: &[("Nodes", Link::to("/ui/clients"))],
        title: &info.name,
        badge: Some(NodeCondition::of(node).badge()),
        about: html! {
            (info.datacenter) " · pool " (info.pool)
            @if NodeCondition::of(node) == NodeCondition::Down { " · stopped answering " } @else { " · came up " }
            (when(node.status_since, cx.now))
        },
        actions: html! { @if cx.may_on_nodes(Write) { (actions(node)) } },
    };
    let allocs = cx.state.allocs_on_node(info.id).filter(|alloc| readable.contains(&&*alloc.job.namespace));
    let known = [("ID", info.id.to_string()), ("Address", info.http_address.clone()), ("Class", info.class.clone())];
    let body = html! {
        (header)
        @if let Some(active) = node.draining() { (drain(cx, node, active, &readable)) }
        @if let Some(member) = cx.summary.nodes.member(info.id) { (reservations(member)) }
        section #copies {
            h2 { "What runs here" }
            @match alloc_table::list(cx, ListedOn::Node, allocs.map(|alloc| &**alloc)) {
                Some(list) => (list),
                None => (empty(
                    Icon::JOBS,
                    "Nothing yet",
                    "Work that is placed here, and that you may read, is listed here.",
                    "",
                )),
            }
        }
        div #details.columns {
            div.stack {
                (panel("About", facts(known.into_iter().filter(|(_, value)| !value.is_empty()))))
                (panel("Drivers", facts(info.drivers.iter().map(|(name, health)| (name, driver(health))))))
            }
            div.stack {
                @if !info.meta.is_empty() { (panel("Meta", facts(&info.meta))) }
                @let volumes = Vec::from_iter(info.volumes.iter().filter(|(_, volume)| cx.viewer.sees_volume(volume)));
                @if !volumes.is_empty() {
                    (panel(
                        "Host volumes",
                        html! { div.row { @for (name, _) in &volumes { span.tag { (name) } } } },
                    ))
                }
                details.card.padded { summary { "Attributes" } (facts(&info.attributes)) }
            }
        }
    };
    Page::new(Section::Nodes, &info.name, body)
}

fn driver(health: &DriverHealth) -> Markup {
    html! {
        @match health {
            DriverHealth::Healthy => (Badge(Tone::Good, "healthy")),
            DriverHealth::Unusable(why) => span.soft { (prose(why)) },
        }
    }
}

fn reservations(member: &Member) -> Markup {
    let used = member.used;
    let all = member.capacity();
    let amounts = [
        ("CPU reserved", cpu(used.cpu), cpu(all.cpu), Share::new(used.cpu.0, all.cpu.0)),
        ("Memory reserved", memory(used.memory), memory(all.memory), Share::new(used.memory.0, all.memory.0)),
        ("Disk reserved", memory(used.disk), memory(all.disk), Share::new(used.disk.0, all.disk.0)),
    ];
    html! {
        div #stats.stats {
            @for (name, used, all, share) in amounts {
                div.card.padded { small { (name) } b { (used) small { " of " (all) } } (share.bar()) }
            }
        }
    }
}

fn drain(cx: &PageContext, node: &Node, drain: &Drain, readable: &[&str]) -> Markup {
    let mut waits = cx.summary.drain_waits(node.id(), cx.now, cx.viewer);
    waits.retain(|wait| readable.contains(&&*wait.job.namespace));
    html! {
        div #drain.card {
            div.concern.wary {
                b { "This node is draining" }
                p {
                    @if let Some(ends) = drain.force_deadline {
                        "What is left is stopped " (when(ends, cx.now)) "."
                    } @else {
                        "It has no deadline."
                    }
                }
                @for wait in waits.iter().take(WAITS_MAX) {
                    p { a href=(Link::alloc(wait.alloc)) { (wait.name) } " " (prose(wait.blocker)) "." }
                }
                @if waits.len() > WAITS_MAX { p { "And " (Count(waits.len() - WAITS_MAX)) " more." } }
            }
        }
    }
}

fn actions(node: &Node) -> Markup {
    let name = &node.info.name;
    let url = |verb| Link::api("/v1/node").then(node.id()).then(verb);
    if node.draining().is_some() {
        let cancel = Action::put("Stop draining", url("drain"), json!({ "DrainSpec": null, "MarkEligible": true }))
            .confirming(
                format!("Stop draining {name}?"),
                "What is still here stays, and the node takes new work again.",
            );
        return html! { (cancel) };
    }
    let eligibility = if node.eligible {
        Action::put("Take no new work", url("eligibility"), json!({ "Eligibility": "ineligible" }))
            .confirming(format!("Keep new work off {name}?"), "What runs here already is left alone.")
    } else {
        Action::put("Take work again", url("eligibility"), json!({ "Eligibility": "eligible" }))
            .confirming(format!("Let {name} take work?"), "New work may be placed here.")
    };
    let fields = html! {
        label.field {
            span { "Deadline in minutes " small { "(0 for none)" } }
            input name="DrainSpec.Deadline" type="number" min="0" max="100000" value="60"
                data-unit=(NANOS_PER_MINUTE) required;
        }
        label.field { input name="DrainSpec.IgnoreSystemJobs" type="checkbox"; "Leave system jobs running" }
        label.field { input name="DrainSpec.MoveVolumes" type="checkbox"; "Copy volumes to other nodes with their work" }
    };
    let drain = Action::put("Drain", url("drain"), json!({}))
        .confirming(
            format!("Drain {name}?"),
            "Its work moves to other nodes. Whatever is left at the deadline is stopped.",
        )
        .with_fields(fields)
        .with_notice(format!("{name} is draining."));
    html! { (eligibility) (drain.destructive()) }
}
