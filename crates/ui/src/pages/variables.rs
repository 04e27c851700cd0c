//! Variables. No page holds a value: the script fetches them when it is asked to.

use drover_model::acl::Capability::List;
use drover_model::variable::{Variable, VariableKey};
use drover_state::Stamped;
use maud::html;

use crate::layout::Section;
use crate::link::Link;
use crate::parts::{Icon, PageHeader, Paged, ROWS, empty, filter, namespace_tag, no_match, table, when};
use crate::{Page, PageContext};

pub fn list(cx: &PageContext) -> Page {
    let state = cx.state;
    let matches_search = cx.matches_search();
    let all = state.namespaces().flat_map(|namespace| state.variables(&namespace.name, ""));
    let page =
        Paged::new(cx, all.filter(|(key, _)| matches_search(&key.path) && cx.viewer.may_on_variable(List, key)), ROWS);
    let rows = html! {
        @for (key, variable) in &page.items {
            tr {
                td {
                    a.name href=(below(Link::to("/ui/variables/var"), key)) { (key.path) }
                    (namespace_tag(&key.namespace))
                    @if variable.lock_at(cx.now).is_some() { " " span.tag { "locked" } }
                }
                td.soft { (when(variable.modified.at, cx.now)) }
            }
        }
    };
    let about = "Encrypted settings and secrets for tasks. Values stay hidden until you ask.";
    let body = html! {
        (PageHeader { actions: filter(cx, "variables", &[], &[]), ..PageHeader::new("Variables", about) })
        section {
            @if !page.items.is_empty() {
                (table(&["Path", "Changed"], rows))
            } @else if !cx.search_text().is_empty() {
                (no_match())
            } @else {
                (empty(
                    Icon::LOCK,
                    "No variables to show",
                    "`drover var put nomad/jobs/NAME key=value` stores one that the job NAME may read.",
                    "",
                ))
            }
            (page.pager)
        }
    };
    Page::new(Section::Variables, "Variables", body)
}

fn below(link: Link, key: &VariableKey) -> Link {
    key.path.split('/').fold(link, Link::then).in_namespace(&key.namespace)
}

pub fn show(cx: &PageContext, key: &VariableKey, variable: &Stamped<Variable>) -> Page {
    let about = html! {
        (key.namespace) " · made " (when(variable.created.at, cx.now))
        " · changed " (when(variable.modified.at, cx.now))
    };
    let body = html! {
        (PageHeader { crumbs: &[("Variables", Link::to("/ui/variables"))], ..PageHeader::new(&key.path, about) })
        // The id changes with the variable, so that the widget is replaced and old values are not left on show.
        form.card.padded id={ "values-" (variable.modified.index) } data-widget="variable"
            data-url=(below(Link::api("/v1/var"), key)) {
            header { h2 { "Values" } button type="submit" { "Show values" } }
            dl.facts hidden {}
            p.refusal role="alert" {}
        }
    };
    Page::new(Section::Variables, &key.path, body)
}
