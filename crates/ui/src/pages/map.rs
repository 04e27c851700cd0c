//! The map of nodes. The more there are, the less is drawn of each: a card, a tile, or a dot that stands for several.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drover_model::JobKey;
use drover_model::acl::Capability::ReadJob;
use drover_model::job::Target;
use maud::{Markup, html};

use crate::PageContext;
use crate::condition::NodeCondition;
use crate::link::Link;
use crate::parts::{Icon, Paged, Share, Tone, counted, empty};
use crate::summary::{Group, Member};

const CARDS_MAX: usize = 36;
const TILES_MAX: usize = 300;
const SPECKS_MAX: usize = 1500;
const GROUPS_MAX: usize = 24;
const META_KEYS_MAX: usize = 100;
/// How many of a node's allocations are looked at to find the jobs that run there.
const ALLOCS_MAX: usize = 200;
/// How many of those jobs are named.
const JOBS_MAX: usize = 8;

pub(super) fn show(cx: &PageContext) -> Markup {
    let nodes = &cx.summary.nodes;
    if nodes.all.len() == 0 {
        return no_nodes();
    }
    let target = cx.parameter("by").and_then(|name| Target::named(name)?.ok()).unwrap_or(Target::Datacenter);
    let grouping = nodes.grouped_by(&target);
    let opened = cx.parameters.iter().find(|(name, _)| name == "in");
    let opened = opened.and_then(|(_, value)| grouping.get_key_value(&value.as_str().into()));
    let map = Map { cx, target: &target, readable: cx.namespaces(ReadJob) };
    html! {
        section #map {
            header { h2 { "Nodes" } (map.chooser(opened.is_some())) }
            @if let Some((value, group)) = opened {
                @let page = Paged::new(cx, nodes.members(group), CARDS_MAX);
                div.map { (map.group(&value.text, group, map.cards(page.items))) }
                (page.pager)
            } @else {
                @let page = Paged::new(cx, grouping.iter(), GROUPS_MAX);
                @let shown: usize = page.items.iter().map(|(_, group)| group.len()).sum();
                div.map {
                    @for (value, group) in page.items {
                        (map.group(&value.text, group, match shown {
                            _ if shown <= CARDS_MAX => map.cards(nodes.members(group)),
                            _ if shown <= TILES_MAX => map.tiles(group),
                            _ => map.specks(&value.text, group, shown.div_ceil(SPECKS_MAX)),
                        }))
                    }
                }
                @if shown > CARDS_MAX {
                    small {
                        "A square is " (counted(shown.div_ceil(SPECKS_MAX), "node", "nodes"))
                        ", coloured by how full of CPU or memory. Red is down, and amber takes no new work. "
                        "Open a group to see what runs there."
                    }
                }
                (page.pager)
            }
        }
    }
}

pub(super) fn no_nodes() -> Markup {
    let help = "`drover node intro create` makes the token with which a client joins.";
    empty(Icon::NODES, "No node has joined yet", help, "")
}

struct Map<'a> {
    cx: &'a PageContext<'a>,
    target: &'a Target,
    /// The namespaces whose jobs the viewer may see, sorted.
    readable: Vec<&'a str>,
}

impl Map<'_> {
    fn link(&self) -> Link {
        Link::to("/ui").with("by", self.target.name())
    }

    fn chooser(&self, is_opened: bool) -> Markup {
        let own = [Target::Datacenter, Target::Pool, Target::Class];
        let meta = self.cx.summary.nodes.meta_keys.keys().take(META_KEYS_MAX).cloned().map(Target::Meta);
        let mut targets: Vec<_> = own.into_iter().chain(meta).collect();
        if !targets.contains(self.target) {
            targets.push(self.target.clone());
        }
        html! {
            form.row action="/ui#map" {
                @if is_opened { a.button href={ (self.link()) "#map" } { "All groups" } }
                label.row.soft {
                    "Group by"
                    select name="by" data-submits {
                        @for target in &targets {
                            @let name = target.name();
                            option value=(name) selected[target == self.target] {
                                (name.strip_prefix("node.").unwrap_or(&name))
                            }
                        }
                    }
                }
            }
        }
    }

    fn group(&self, value: &str, group: &Group, nodes: Markup) -> Markup {
        let used = group.used;
        let capacity = group.capacity;
        html! {
            div.card.padded {
                header {
                    a.name href={ (self.link().with("in", value)) "#map" } {
                        @if value.is_empty() { "Not set" } @else { (value) }
                    }
                    small {
                        (counted(group.len(), "node", "nodes")) " · CPU " (Share::new(used.cpu.0, capacity.cpu.0))
                        " · memory " (Share::new(used.memory.0, capacity.memory.0))
                    }
                }
                (nodes)
            }
        }
    }

    /// The jobs on a node with their numbers of allocations, the largest first; and whether there are more.
    fn jobs_on(&self, member: &Member) -> (Vec<(&JobKey, u32)>, bool) {
        let mut allocs = self.cx.state.allocs_on_node(member.node.id());
        let mut counts = BTreeMap::new();
        for alloc in allocs.by_ref().take(ALLOCS_MAX).filter(|alloc| alloc.is_live()) {
            if self.readable.binary_search(&&*alloc.job.namespace).is_ok() {
                *counts.entry(&alloc.job).or_default() += 1;
            }
        }
        let mut jobs = Vec::from_iter(counts);
        jobs.sort_by_key(|&(_, count)| Reverse(count));
        let has_more = jobs.len() > JOBS_MAX || allocs.next().is_some();
        jobs.truncate(JOBS_MAX);
        (jobs, has_more)
    }

    fn cards<'m>(&self, members: impl IntoIterator<Item = &'m Member>) -> Markup {
        html! { div.nodes { @for member in members { (self.card(member)) } } }
    }

    fn card(&self, member: &Member) -> Markup {
        let used = member.used;
        let capacity = member.capacity();
        let (jobs, has_more) = self.jobs_on(member);
        html! {
            article.node {
                header {
                    a.name href=(Link::node(member.node.id())) { (member.node.info.name) }
                    @if member.condition() != NodeCondition::Ready { (member.condition().badge()) }
                }
                (Share::new(used.cpu.0, capacity.cpu.0).gauge("CPU"))
                (Share::new(used.memory.0, capacity.memory.0).gauge("Mem"))
                div.work {
                    @for (job, count) in jobs {
                        a.{ "hue-" (hue(job)) } href=(Link::job(job)) { (job.id) @if count > 1 { " ×" (count) } }
                    }
                    @if has_more { small { "and more" } }
                    @if used.allocs == 0 { small { "Empty" } }
                }
            }
        }
    }

    fn tiles(&self, group: &Group) -> Markup {
        let title = |member: &Member| {
            let used = member.used;
            let capacity = member.capacity();
            let cpu = Share::new(used.cpu.0, capacity.cpu.0);
            let memory = Share::new(used.memory.0, capacity.memory.0);
            let jobs: Vec<_> = self.jobs_on(member).0.iter().map(|(job, _)| &*job.id).collect();
            let name = &member.node.info.name;
            let condition = member.condition().badge().1;
            format!("{name}: {condition}, CPU {cpu}, memory {memory}\n{}", jobs.join(", "))
        };
        html! {
            div.tiles {
                @for member in self.cx.summary.nodes.members(group) {
                    a.tile.(member.condition().badge().0).{ "f" (member.tenths()) }
                        href=(Link::node(member.node.id())) title=(title(member)) {}
                }
            }
        }
    }

    /// Dots, drawn from the group's sums alone. They round up, so that one node that is down still shows.
    fn specks(&self, value: &str, group: &Group, nodes_each: usize) -> Markup {
        let unready = group.count(NodeCondition::Draining) + group.count(NodeCondition::Ineligible);
        html! {
            a.specks href={ (self.link().with("in", value)) "#map" } aria-label={ "The nodes of " (value) } {
                @for (tone, nodes) in [(Tone::Bad, group.count(NodeCondition::Down)), (Tone::Warning, unready)] {
                    @for _ in 0..nodes.div_ceil(nodes_each) { i.(tone) {} }
                }
                @for (tenths, nodes) in group.tenths.iter().enumerate().rev() {
                    @let speck = html! { i.{ "f" (tenths) } {} };
                    @for _ in 0..nodes.div_ceil(nodes_each) { (speck) }
                }
            }
        }
    }
}

/// One of eight colours, which is the same for a job on every node.
fn hue(job: &JobKey) -> u32 {
    job.id.bytes().fold(0, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x9e37_79b9)) >> 29
}
