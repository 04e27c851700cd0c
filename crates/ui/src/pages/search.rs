//! Finding a job or node by a part of its name, or a node or allocation by the start of its id.

use drover_model::acl::Capability::{ListJobs, Read, ReadJob};
use drover_model::{AllocId, NodeId};
use maud::html;

use super::copies::{self, Of};
use super::{jobs, nodes};
use crate::condition::Class;
use crate::frame::Section;
use crate::parts::{Icon, Masthead, empty};
use crate::{Page, PageContext};

/// Of each kind.
const FOUND_MAX: usize = 20;
/// Any shorter, and a word such as `db` would be taken for the start of many ids.
const ID_LENGTH_MIN: usize = 4;

pub fn show(visit: &PageContext) -> Page {
    let (census, state, sought, seeks) = (visit.census, visit.state, visit.sought(), visit.seeks());
    let (listable, readable) = (visit.namespaces(ListJobs), visit.namespaces(ReadJob));
    let id = Some(sought).filter(|it| it.len() >= ID_LENGTH_MIN);

    let jobs = Class::ALL.into_iter().flat_map(|class| census.jobs.of(&listable, class)).map(|(_, job)| job);
    let jobs: Vec<_> = jobs.filter(|job| seeks(&job.id)).take(FOUND_MAX).collect();
    let by_id = id.and_then(NodeId::with_prefix).into_iter().flat_map(|ids| state.nodes(ids));
    let by_id = by_id.filter(|node| !seeks(&node.info.name)).filter_map(|node| census.nodes.member(node.id()));
    let nodes = by_id.chain(census.nodes.members_named(&census.nodes.all, seeks));
    let nodes: Vec<_> = nodes.take(if visit.may_on_nodes(Read) { FOUND_MAX } else { 0 }).collect();
    let allocs = id.and_then(AllocId::with_prefix).into_iter().flat_map(|ids| state.allocs(ids)).map(|alloc| &**alloc);
    let allocs: Vec<_> = allocs.filter(|alloc| readable.contains(&&*alloc.job.namespace)).take(FOUND_MAX).collect();

    let body = html! {
        (Masthead::new("Found", format!("The first jobs, nodes and allocations that match “{sought}”.")))
        @if !jobs.is_empty() { section { h2 { "Jobs" } (jobs::rows(visit, &jobs)) } }
        @if !nodes.is_empty() { section { h2 { "Nodes" } (nodes::rows(&nodes)) } }
        @if !allocs.is_empty() { section { h2 { "Allocations" } (copies::rows(visit, Of::Node, &allocs)) } }
        @if jobs.is_empty() && nodes.is_empty() && allocs.is_empty() {
            (empty(Icon::SEARCH, "Nothing matches", "Try a part of a job's or node's name, or the start of an id.", ""))
        }
    };
    Page::new(Section::Overview, "Find", body)
}
