//! Tokens: the viewer's own, and for management all of them.

use drover_model::acl::{Permissions, Token};
use maud::{Markup, html};
use serde_json::json;

use crate::layout::Section;
use crate::link::Link;
use crate::parts::{Action, Icon, PageHeader, Paged, ROWS, empty, facts, filter, no_match, panel, table, when};
use crate::{Page, PageContext};

const POLICIES_MAX: usize = 500;
const NANOS_PER_HOUR: u64 = 3_600_000_000_000;

pub fn list(cx: &PageContext) -> Page {
    let manages = cx.acl_enabled && cx.viewer.is_management();
    let actions = html! { @if manages { (create(cx)) } };
    let body = html! {
        (PageHeader {
            actions,
            ..PageHeader::new("Tokens", "Who may do what. A secret is shown once, when its token is made.")
        })
        @match cx.viewer.token() {
            Some(token) => (panel("Yours", own(cx, token))),
            None if cx.acl_enabled => (empty(
                Icon::KEY,
                "You are not signed in",
                "You see what the `anonymous` policy allows.",
                html! { a.button.main href="/ui/sign-in" { "Sign in" } },
            )),
            None => (empty(
                Icon::KEY,
                "Tokens are off",
                "The settings say `acl { enabled = false }`, so whoever reaches this agent may do anything.",
                "",
            )),
        }
        @if manages { (all(cx)) }
    };
    Page::new(Section::Tokens, "Tokens", body)
}

fn own(cx: &PageContext, token: &Token) -> Markup {
    facts([
        ("Name", html! { (token.name) }),
        ("Accessor", html! { span.mono { (token.accessor) } }),
        ("Powers", permissions(cx, token)),
        ("Expires", expiry(cx, token)),
    ])
}

fn permissions(cx: &PageContext, token: &Token) -> Markup {
    html! {
        @match &token.permissions {
            Permissions::Management => span.tag { "management" },
            Permissions::Client { policies, roles } => {
                @for policy in policies { span.tag { (policy) } " " }
                @for role in roles.iter().filter_map(|&id| cx.state.role(id)) {
                    span.tag { "role " (role.name) } " "
                }
            },
        }
    }
}

fn expiry(cx: &PageContext, token: &Token) -> Markup {
    html! { @if let Some(at) = token.expires { (when(at, cx.now)) } @else { "never" } }
}

fn all(cx: &PageContext) -> Markup {
    let matches_search = cx.matches_search();
    let page = Paged::new(cx, cx.state.tokens().filter(|token| matches_search(&token.name)), ROWS);
    let rows = html! {
        @for token in &page.items {
            tr {
                td.name { (token.name) }
                td { (permissions(cx, token)) }
                td.minor.mono { (token.accessor.short()) }
                td.minor { (when(token.created.at, cx.now)) }
                td.minor { (expiry(cx, token)) }
                td { @if cx.viewer.token().is_none_or(|own| own.accessor != token.accessor) { (delete(token)) } }
            }
        }
    };
    html! {
        section {
            header { h2 { "All tokens" } (filter(cx, "tokens", &[], &[])) }
            @if page.items.is_empty() {
                (no_match())
            } @else {
                (table(&["Name", "Powers", "~Accessor", "~Made", "~Expires", ""], rows))
            }
            (page.pager)
        }
    }
}

fn delete(token: &Token) -> Action {
    Action::delete("Delete", Link::api("/v1/acl/token").then(token.accessor))
        .confirming(
            format!("Delete the token {:?}?", token.name),
            "Whoever uses it is refused from now on. This cannot be undone.",
        )
        .with_notice("The token is deleted.")
}

fn create(cx: &PageContext) -> Action {
    let fields = html! {
        label.field { "Name" input name="Name" required; }
        label.field { "Type" select name="Type" { option { "client" } option { "management" } } }
        label.field {
            span { "Policies " small { "for a client token" } }
            select name="Policies" multiple {
                @for policy in cx.state.policies().take(POLICIES_MAX) { option value=(policy.name) { (policy.name) } }
            }
        }
        label.field {
            span { "Hours until it expires " small { "optional" } }
            input name="ExpirationTTL" type="number" min="1" max="100000" data-unit=(NANOS_PER_HOUR);
        }
    };
    Action::put("New token", Link::api("/v1/acl/token"), json!({}))
        .confirming(
            "Make a token",
            "A client token may do what its policies allow. A management token may do anything.",
        )
        .with_fields(fields)
        .showing("SecretID", "This is its secret. Copy it now: it is kept nowhere.")
        .main()
}
