//! One page of a long list.

use maud::{Markup, html};

use crate::PageContext;

/// How many rows a table has.
pub(crate) const ROWS: usize = 50;

pub(crate) struct Paged<T> {
    pub items: Vec<T>,
    /// Links to the pages before and after, if there are any.
    pub pager: Markup,
}

impl<T> Paged<T> {
    /// The page that the visit asks for. No item beyond it but one is looked at.
    pub(crate) fn new(visit: &PageContext, items: impl IntoIterator<Item = T>, size: usize) -> Self {
        let page = visit.parameter("page").and_then(|page| page.parse::<u16>().ok()).map_or(1, usize::from).max(1);
        let mut items = items.into_iter().skip((page - 1) * size);
        let (shown, has_more) = (items.by_ref().take(size).collect(), items.next().is_some());
        let pager = html! {
            @if page > 1 || has_more {
                nav.pager aria-label="Pages" {
                    "Page " (page)
                    @if page > 1 { a.button rel="prev" href=(visit.with("page", page - 1)) { "Previous" } }
                    @if has_more { a.button rel="next" href=(visit.with("page", page + 1)) { "Next" } }
                }
            }
        };
        Self { items: shown, pager }
    }
}
