//! A table of allocations, for a job's page and a node's.

use std::cmp::Reverse;

use drover_model::alloc::Alloc;
use maud::{Markup, html};

use crate::PageContext;
use crate::condition::{is_troubled, of_alloc};
use crate::link::Link;
use crate::parts::{Paged, ROWS, cpu, job_link, memory, node_link, table, when};

/// How many allocations are sorted. Any more follow unsorted, so that the first page does not wait for them.
const SORTED_MAX: usize = 300;

/// Whose page the table is on. That column is left out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ListedOn {
    Job,
    Node,
}

/// One page of the table; `None` if there are no allocations.
pub(super) fn list<'a>(
    cx: &PageContext,
    listed_on: ListedOn,
    mut allocs: impl Iterator<Item = &'a Alloc>,
) -> Option<Markup> {
    let mut first: Vec<_> = allocs.by_ref().take(SORTED_MAX).collect();
    first.sort_by_cached_key(|alloc| {
        let age = Reverse(alloc.has_ended().then_some(alloc.modified.index));
        // A failed allocation needs attention on its job's page, which lacks it. On its node's page it is only history.
        let is_history = listed_on == ListedOn::Node && !alloc.is_live();
        let needs_attention = is_troubled(alloc) && !is_history;
        (!needs_attention, alloc.has_ended(), age, &alloc.job, &alloc.group, alloc.index)
    });
    if first.is_empty() {
        return None;
    }
    let page = Paged::new(cx, first.into_iter().chain(allocs), ROWS);
    Some(html! { (rows(cx, listed_on, &page.items)) (page.pager) })
}

pub(super) fn rows(cx: &PageContext, listed_on: ListedOn, allocs: &[&Alloc]) -> Markup {
    let rows = html! {
        @for alloc in allocs {
            tr {
                td {
                    a.name href=(Link::alloc(alloc.id)) { (alloc.group) "[" (alloc.index) "]" }
                    @if alloc.is_canary() { " " span.tag { "canary" } }
                }
                td { @if listed_on == ListedOn::Job { (node_link(cx, alloc.node)) } @else { (job_link(&alloc.job)) } }
                td { (of_alloc(alloc)) }
                td.minor { @if let Some(version) = cx.state.version(alloc.revision) { (version.number) } }
                td.minor.figure { @if !alloc.has_ended() { (cpu(alloc.resources.cpu)) " · " (memory(alloc.resources.memory)) } }
                td.minor.mono { (alloc.id.short()) }
                td.minor { (when(alloc.created.at, cx.now)) }
            }
        }
    };
    let other = if listed_on == ListedOn::Job { "Node" } else { "Job" };
    table(&["Copy", other, "Status", "~Version", "~Reserved", "~ID", "~Placed"], rows)
}
