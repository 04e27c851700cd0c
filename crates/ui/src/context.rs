//! What a page is made from.

use drover_model::acl::{Capability, Resource};
use drover_model::{Timestamp, Viewer};
use drover_state::State;

use crate::ClusterSummary;
use crate::link::Link;

/// The state, the viewer and the request that a page is rendered for.
pub struct PageContext<'a> {
    pub state: &'a State,
    /// The summary of `state`.
    pub summary: &'a ClusterSummary,
    pub now: Timestamp,
    /// A page shows only what the API would show this viewer, and offers only what the API would let them do.
    pub viewer: &'a dyn Viewer,
    /// Whether ACLs are enabled.
    pub acl_enabled: bool,
    /// The query parameters of the page's address.
    pub parameters: &'a [(String, String)],
}

/// Parameters that a link to another view of the same page does not carry over.
const TRANSIENT_PARAMETERS: [&str; 3] = ["index", "wait", "page"];

impl<'a> PageContext<'a> {
    pub(crate) fn parameter(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.parameters.iter().find(|(key, _)| key == name)?;
        Some(value.as_str()).filter(|value| !value.is_empty())
    }

    /// A link to this page with one parameter changed.
    pub(crate) fn with(&self, name: &str, value: impl std::fmt::Display) -> Link {
        let kept =
            self.parameters.iter().filter(|(key, _)| key != name && !TRANSIENT_PARAMETERS.contains(&key.as_str()));
        kept.fold(Link::to(""), |link, (key, value)| link.with(key, value)).with(name, value)
    }

    pub(crate) fn may(&self, capability: Capability, namespace: &str) -> bool {
        self.viewer.may(capability, &Resource::Namespace, namespace)
    }

    pub(crate) fn may_on_nodes(&self, capability: Capability) -> bool {
        self.viewer.may(capability, &Resource::Node, "")
    }

    /// The namespaces in which the viewer has `capability`, sorted.
    pub(crate) fn namespaces(&self, capability: Capability) -> Vec<&'a str> {
        let names = self.state.namespaces().map(|namespace| namespace.name.as_str());
        names.filter(|name| self.may(capability, name)).collect()
    }

    /// Those of `namespaces` that the `namespace` parameter selects.
    pub(crate) fn selected_namespaces(&self, namespaces: &[&'a str]) -> Vec<&'a str> {
        let wanted = self.parameter("namespace").filter(|&name| name != "*");
        namespaces.iter().copied().filter(|&name| wanted.is_none_or(|wanted| wanted == name)).collect()
    }

    /// What is typed in the page's search box.
    pub(crate) fn search_text(&self) -> &'a str {
        self.parameter("q").unwrap_or_default().trim()
    }

    /// A test of whether a name contains the search text, in any letter case.
    pub(crate) fn matches_search(&self) -> impl Fn(&str) -> bool + Copy + use<'a> {
        let search_text = self.search_text().as_bytes();
        move |name| {
            search_text.is_empty()
                || name.as_bytes().windows(search_text.len()).any(|window| window.eq_ignore_ascii_case(search_text))
        }
    }
}
