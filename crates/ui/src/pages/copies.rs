//! A table of allocations, for a job's page and a node's.

use std::cmp::Reverse;

use drover_model::alloc::Alloc;
use maud::{Markup, html};

use crate::PageContext;
use crate::condition::{is_troubled, of_alloc};
use crate::link::Link;
use crate::parts::{Paged, ROWS, cpu, job_link, memory, node_link, table, when};

/// So many are put in order. Any more follow as they come, so that the first page does not wait for them.
const SORTED_MAX: usize = 300;

/// What the page is about, and so need not be said of each.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Of {
    Job,
    Node,
}

/// `None` if there are no allocations.
pub(super) fn list<'a>(visit: &PageContext, of: Of, mut allocs: impl Iterator<Item = &'a Alloc>) -> Option<Markup> {
    let mut first: Vec<_> = allocs.by_ref().take(SORTED_MAX).collect();
    first.sort_by_cached_key(|it| {
        let age = Reverse(it.has_ended().then_some(it.modified.index));
        // A job is missing a copy that has failed. To a node it is only the past.
        let is_pressing = is_troubled(it) && (of == Of::Job || it.is_live());
        (!is_pressing, it.has_ended(), age, &it.job, &it.group, it.index)
    });
    first.first()?;
    let page = Paged::new(visit, first.into_iter().chain(allocs), ROWS);
    Some(html! { (rows(visit, of, &page.items)) (page.pager) })
}

pub(super) fn rows(visit: &PageContext, of: Of, allocs: &[&Alloc]) -> Markup {
    let rows = html! {
        @for alloc in allocs {
            tr {
                td {
                    a.name href=(Link::alloc(alloc.id)) { (alloc.group) "[" (alloc.index) "]" }
                    @if alloc.is_canary() { " " span.tag { "canary" } }
                }
                td { @if of == Of::Job { (node_link(visit, alloc.node)) } @else { (job_link(&alloc.job)) } }
                td { (of_alloc(alloc)) }
                td.minor { @if let Some(version) = visit.state.version(alloc.revision) { (version.number) } }
                td.minor.figure { @if !alloc.has_ended() { (cpu(alloc.resources.cpu)) " · " (memory(alloc.resources.memory)) } }
                td.minor.mono { (alloc.id.short()) }
                td.minor { (when(alloc.created.at, visit.now)) }
            }
        }
    };
    let other = if of == Of::Job { "Node" } else { "Job" };
    table(&["Copy", other, "Status", "~Version", "~Reserved", "~ID", "~Placed"], rows)
}
