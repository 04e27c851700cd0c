//! Finding a job or node by a part of its name, or a node or allocation by the start of its id.

use drover_model::acl::Capability::{ListJobs, Read, ReadJob};
use drover_model::{AllocId, NodeId};
use maud::html;

use super::alloc_table::{self, ListedOn};
use super::{jobs, nodes};
use crate::condition::Class;
use crate::layout::Section;
use crate::parts::{Icon, PageHeader, empty};
use crate::{Page, PageContext};

/// The most results of each kind.
const FOUND_MAX: usize = 20;
/// The shortest id prefix. With less, a word such as `db` would match many ids.
const ID_LENGTH_MIN: usize = 4;

pub fn show(cx: &PageContext) -> Page {
    let summary = cx.summary;
    let state = cx.state;
    let search_text = cx.search_text();
    let matches_search = cx.matches_search();
    let listable = cx.namespaces(ListJobs);
    let readable = cx.namespaces(ReadJob);
    let id = Some(search_text).filter(|query| query.len() >= ID_LENGTH_MIN);

    let jobs = Class::ALL.into_iter().flat_map(|class| summary.jobs.of(&listable, class)).map(|(_, job)| job);
    let jobs: Vec<_> = jobs.filter(|job| matches_search(&job.id)).take(FOUND_MAX).collect();
    let by_id = id.and_then(NodeId::with_prefix).into_iter().flat_map(|ids| state.nodes(ids));
    let by_id =
        by_id.filter(|node| !matches_search(&node.info.name)).filter_map(|node| summary.nodes.member(node.id()));
    let nodes = by_id.chain(summary.nodes.members_named(&summary.nodes.all, matches_search));
    let nodes: Vec<_> = nodes.take(if cx.may_on_nodes(Read) { FOUND_MAX } else { 0 }).collect();
    let allocs = id.and_then(AllocId::with_prefix).into_iter().flat_map(|ids| state.allocs(ids)).map(|alloc| &**alloc);
    let allocs: Vec<_> = allocs.filter(|alloc| readable.contains(&&*alloc.job.namespace)).take(FOUND_MAX).collect();

    let body = html! {
        (PageHeader::new("Found", format!("The first jobs, nodes and allocations that match “{search_text}”.")))
        @if !jobs.is_empty() { section { h2 { "Jobs" } (jobs::rows(cx, &jobs)) } }
        @if !nodes.is_empty() { section { h2 { "Nodes" } (nodes::rows(&nodes)) } }
        @if !allocs.is_empty() { section { h2 { "Allocations" } (alloc_table::rows(cx, ListedOn::Node, &allocs)) } }
        @if jobs.is_empty() && nodes.is_empty() && allocs.is_empty() {
            (empty(Icon::SEARCH, "Nothing matches", "Try a part of a job's or node's name, or the start of an id.", ""))
        }
    };
    Page::new(Section::Overview, "Find", body)
}
