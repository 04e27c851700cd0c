//! One page of a long list.

use maud::{Markup, html};

use crate::PageContext;

/// The number of rows on one page of a table.
pub(crate) const ROWS: usize = 50;

pub(crate) struct Paged<T> {
    pub items: Vec<T>,
    /// Links to the pages before and after, if there are any.
    pub pager: Markup,
}

impl<T> Paged<T> {
    /// The page that the `page` parameter asks for. Only one item beyond it is looked at.
    pub(crate) fn new(cx: &PageContext, items: impl IntoIterator<Item = T>, size: usize) -> Self {
        let page = cx.parameter("page").and_then(|page| page.parse::<u16>().ok()).map_or(1, usize::from).max(1);
        let mut items = items.into_iter().skip((page - 1) * size);
        let shown = items.by_ref().take(size).collect();
        let has_more = items.next().is_some();
        let pager = html! {
            @if page > 1 || has_more {
                nav.pager aria-label="Pages" {
                    "Page " (page)
                    @if page > 1 { a.button rel="prev" href=(cx.with("page", page - 1)) { "Previous" } }
                    @if has_more { a.button rel="next" href=(cx.with("page", page + 1)) { "Next" } }
                }
            }
        };
        Self { items: shown, pager }
    }
}
