//! The pieces that pages share.

mod action;
mod diff;
mod file;
mod format;
mod icon;
mod paging;

use std::fmt::Display;

use drover_model::{DEFAULT_NAMESPACE, JobKey, NodeId};
use maud::{Markup, Render, html};

pub(crate) use self::action::Action;
pub(crate) use self::diff::diff;
pub(crate) use self::file::{Mark, excerpt, file};
pub(crate) use self::format::{Count, counted, cpu, memory, prose, span, when, when_exactly};
pub(crate) use self::icon::Icon;
pub(crate) use self::paging::{Paged, ROWS};
use crate::PageContext;
pub(crate) use crate::badge::{Badge, Tone};
use crate::link::Link;

/// The top of a page: its breadcrumbs, its title, a line about it, and its actions.
pub(crate) struct PageHeader<'a> {
    pub crumbs: &'a [(&'a str, Link)],
    pub title: &'a str,
    pub badge: Option<Badge>,
    pub about: Markup,
    pub actions: Markup,
}

impl<'a> PageHeader<'a> {
    pub(crate) fn new(title: &'a str, about: impl Render) -> Self {
        Self { crumbs: &[], title, badge: None, about: about.render(), actions: html! {} }
    }
}

impl Render for PageHeader<'_> {
    fn render(&self) -> Markup {
        html! {
            header.masthead {
                div {
                    @if !self.crumbs.is_empty() {
                        nav.crumbs aria-label="Way here" {
                            @for (name, link) in self.crumbs { a href=(link) { (name) } }
                        }
                    }
                    div.row { h1 { (self.title) } @if let Some(badge) = self.badge { (badge) } }
                    p { (self.about) }
                }
                div.row { (self.actions) }
            }
        }
    }
}

/// A row of tabs: each view's name, its link, and whether it is the one shown. `class` is `tabs` or `choices`.
pub(crate) fn views(class: &str, views: impl IntoIterator<Item = (impl Render, Link, bool)>) -> Markup {
    html! {
        nav class=(class) {
            @for (name, link, is_shown) in views { a href=(link) aria-current=[is_shown.then_some("page")] { (name) } }
        }
    }
}

/// An empty state, which says what would put something there.
pub(crate) fn empty(icon: Icon, title: &str, help: &str, next: impl Render) -> Markup {
    html! { div.card.empty { (icon) h2 { (title) } p { (prose(help)) } (next) } }
}

/// A table of `rows`. A heading that starts with `~` marks a column that is left out on narrow screens.
pub(crate) fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.card {
            table {
                thead {
                    tr { @for name in headings { th.minor[name.starts_with('~')] { (name.trim_start_matches('~')) } } }
                }
                tbody { (rows) }
            }
        }
    }
}

/// A list of names and values.
pub(crate) fn facts(pairs: impl IntoIterator<Item = (impl Render, impl Render)>) -> Markup {
    html! { dl.facts { @for (name, value) in pairs { dt { (name) } dd { (value) } } } }
}

pub(crate) fn panel(title: &str, body: Markup) -> Markup {
    html! { section.card.padded { h2 { (title) } (body) } }
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// A bar of `whole`, filled by `parts` from the left.
pub(crate) fn meter(whole: u32, parts: &[(Tone, u32)]) -> Markup {
    let whole = whole.max(parts.iter().map(|(_, count)| count).sum());
    let share = |count: u32| format!("{:.1}%", percent(count.into(), whole.into()));
    let starts = parts.iter().scan(0, |sum, (_, count)| Some(std::mem::replace(sum, *sum + count)));
    html! {
        svg.meter aria-hidden="true" {
            @for (&(tone, count), start) in parts.iter().zip(starts) {
                rect.(tone) x=(share(start)) width=(share(count)) height="100%" {}
            }
        }
    }
}

/// The percentage of something that is used.
#[derive(Clone, Copy)]
pub(crate) struct Share(f64);

impl Share {
    pub(crate) fn new(used: u64, all: u64) -> Self {
        Self(percent(used, all))
    }

    pub(crate) fn bar(self) -> Markup {
        html! { svg.meter aria-hidden="true" { rect.used width=(format_args!("{:.1}%", self.0)) height="100%" {} } }
    }

    /// The bar and the figure, after a `label` if there is one.
    pub(crate) fn gauge(self, label: &str) -> Markup {
        html! { div.gauge { @if !label.is_empty() { small { (label) } } (self.bar()) span { (self) } } }
    }
}

impl Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if 0.0 < self.0 && self.0 < 1.0 { f.write_str("<1%") } else { write!(f, "{:.0}%", self.0) }
    }
}

pub(crate) fn namespace_tag(namespace: &str) -> Markup {
    html! { @if namespace != DEFAULT_NAMESPACE { " " span.tag title="Namespace" { (namespace) } } }
}

pub(crate) fn job_link(job: &JobKey) -> Markup {
    html! { span { a.name href=(Link::job(job)) { (job.id) } (namespace_tag(&job.namespace)) } }
}

/// A node's name, which whoever reads an allocation may know. It is a link only for a viewer who may read nodes.
pub(crate) fn node_link(cx: &PageContext, id: NodeId) -> Markup {
    html! {
        @match cx.state.node(id) {
            Some(node) if cx.may_on_nodes(drover_model::acl::Capability::Read) => a href=(Link::node(id)) {
                (node.info.name)
            },
            Some(node) => (node.info.name),
            None => (id.short()),
        }
    }
}

/// A form that filters a list by name, and by namespace if there are several. `kept` are the page's other parameters.
pub(crate) fn filter(cx: &PageContext, what: &str, namespaces: &[&str], kept: &[&str]) -> Markup {
    html! {
        form #filter.row role="search" {
            @for name in kept {
                @if let Some(value) = cx.parameter(name) { input type="hidden" name=(name) value=(value); }
            }
            input type="search" name="q" value=(cx.search_text()) placeholder={ "Filter " (what) }
                aria-label={ "Filter " (what) };
            @if namespaces.len() > 1 {
                select name="namespace" aria-label="Namespace" data-submits {
                    option value="*" { "All namespaces" }
                    @for &name in namespaces { option selected[cx.parameter("namespace") == Some(name)] { (name) } }
                }
            }
        }
    }
}

pub(crate) fn no_match() -> Markup {
    empty(Icon::SEARCH, "Nothing matches", "Try fewer letters, or another filter.", "")
}
