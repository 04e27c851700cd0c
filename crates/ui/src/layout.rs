//! The layout around a page, and the pages that stand alone.

use drover_model::acl::Capability;
use maud::{DOCTYPE, Markup, html};
use serde::{Deserialize, Serialize};

use crate::PageContext;
use crate::condition::{Class, NodeCondition};
use crate::link;
use crate::parts::{Action, Count, Icon, prose};

/// What an agent's `ui` settings add to the layout.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Branding {
    pub label: Label,
    pub consul_url: String,
    pub vault_url: String,
}

/// A label on every page, to tell one cluster from another.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Label {
    pub text: String,
    pub background_color: String,
    pub text_color: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Section {
    Overview,
    Jobs,
    Nodes,
    Services,
    Volumes,
    Variables,
    Servers,
    Tokens,
}

const SECTIONS: [(Section, &str, &str, Icon); 8] = [
    (Section::Overview, "Overview", "/ui", Icon::OVERVIEW),
    (Section::Jobs, "Jobs", "/ui/jobs", Icon::JOBS),
    (Section::Nodes, "Nodes", "/ui/clients", Icon::NODES),
    (Section::Services, "Services", "/ui/services", Icon::SERVICES),
    (Section::Volumes, "Volumes", "/ui/volumes", Icon::VOLUMES),
    (Section::Variables, "Variables", "/ui/variables", Icon::LOCK),
    (Section::Servers, "Servers", "/ui/servers", Icon::SERVERS),
    (Section::Tokens, "Tokens", "/ui/tokens", Icon::KEY),
];

/// A page's content, before the layout is put around it.
pub struct Page {
    section: Section,
    title: String,
    body: Markup,
}

impl Page {
    pub(crate) fn new(section: Section, title: impl Into<String>, body: Markup) -> Self {
        Self { section, title: title.into(), body }
    }

    /// The whole document. Its script fetches it again whenever the state's index has passed the one in it.
    pub fn framed(self, cx: &PageContext, branding: &Branding) -> String {
        let body = html! {
            a.skip href="#main" { "Skip to the page" }
            div #app data-index=(cx.state.index()) {
                (sidebar(cx, branding, self.section))
                main #main tabindex="-1" { (self.body) }
            }
        };
        document(&self.title, &body)
    }
}

fn document(title: &str, body: &Markup) -> String {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · drover" }
                link rel="icon" href="/ui/assets/icon.svg";
                link rel="stylesheet" href="/ui/assets/base.css";
                link rel="stylesheet" href="/ui/assets/parts.css";
                script src="/ui/assets/theme.js" {}
                script type="module" src="/ui/assets/main.js" {}
            }
            body {
                (body)
                dialog #confirm aria-labelledby="question" {}
                div #notices role="status" { p #offline hidden { "Out of touch with the cluster. Trying again…" } }
            }
        }
    };
    document.into_string()
}

fn brand() -> Markup {
    html! { a.brand href="/ui" { img src="/ui/assets/icon.svg" alt="" width="28" height="28"; "drover" } }
}

fn sidebar(cx: &PageContext, branding: &Branding, current: Section) -> Markup {
    let Label { text, background_color, text_color } = &branding.label;
    let summary = cx.summary;
    let reads_nodes = cx.may_on_nodes(Capability::Read);
    let is_offered = |section| match section {
        Section::Nodes | Section::Servers => reads_nodes,
        Section::Tokens => cx.acl_enabled,
        _ => true,
    };
    let attention_count = |section| match section {
        Section::Jobs => summary.jobs.count(&cx.namespaces(Capability::ListJobs), Class::Attention),
        Section::Nodes => summary.nodes.all.count(NodeCondition::Down),
        _ => 0,
    };
    html! {
        aside.side {
            (brand())
            @if !text.is_empty() {
                span #label data-background-color=(background_color) data-color=(text_color) { (text) }
            }
            form.find action="/ui/search" role="search" {
                input #find type="search" name="q" placeholder="Find" aria-label="Find a job, node or allocation";
                kbd aria-hidden="true" { "/" }
            }
            nav aria-label="Sections" {
                @for (section, name, href, icon) in SECTIONS.into_iter().filter(|&(section, ..)| is_offered(section)) {
                    a href=(href) aria-current=[(section == current).then_some("page")] {
                        (icon) (name)
                        @let count = attention_count(section);
                        @if count > 0 { span.count.wary title="Need attention" { (Count(count)) } }
                    }
                }
                @for (name, url) in [("Consul", &branding.consul_url), ("Vault", &branding.vault_url)] {
                    @if let Some(url) = link::outside(url) { a href=(url) { (Icon::OUTSIDE) (name) } }
                }
            }
            footer {
                @match cx.viewer.token() {
                    Some(token) => a href="/ui/tokens" {
                        @if token.name.is_empty() { "Signed in" } @else { (token.name) }
                    },
                    None if cx.acl_enabled => span { "Anonymous" },
                    None => span { "Tokens are off" },
                }
                button #theme.bare aria-label="Switch between light and dark" title="Light or dark" { (Icon::THEME) }
                @match cx.viewer.token() {
                    Some(_) => (Action::sign_out()),
                    None if cx.acl_enabled => a.button href="/ui/sign-in" { "Sign in" },
                    None => {},
                }
            }
        }
    }
}

/// The sign-in form, shown in place of a page. `refusal` says why the present token is not enough.
pub fn sign_in(refusal: Option<&str>) -> String {
    let title = if refusal.is_some() { "Not allowed" } else { "Sign in" };
    let body = html! {
        main.standalone {
            (brand())
            form.card.padded data-widget="sign-in" method="post" {
                h1 { (title) }
                @if let Some(refusal) = refusal {
                    p.soft { (prose(refusal)) ". " a href="/ui" { "Back to the overview" } }
                }
                label.field {
                    @if refusal.is_some() { "Another token" } @else { "Token" }
                    input name="token" type="password" autocomplete="current-password" required autofocus;
                }
                p.refusal role="alert" {}
                button.main type="submit" { "Sign in" }
                noscript { "Signing in needs JavaScript." }
            }
            p { "Or run " code { "drover ui" } " for a link that signs you in." }
        }
    };
    document(title, &body)
}

/// A placeholder that is shown until the script has fetched the page again with the session's key.
pub fn loader() -> String {
    document("Loading", &html! { div #loader { noscript { "These pages need JavaScript." } } })
}

/// An error page.
pub fn failure(title: &str, cause: &str) -> String {
    let body = html! {
        main.standalone {
            (brand())
            div.card.padded { h1 { (title) } p.soft { (prose(cause)) } a.button href="/ui" { "Back to the overview" } }
        }
    };
    document(title, &body)
}
