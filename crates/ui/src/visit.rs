//! What a page is made from.

use drover_model::acl::{Capability, Resource};
use drover_model::{Timestamp, Viewer};
use drover_state::State;

use crate::ClusterSummary;
use crate::link::Link;

pub struct PageContext<'a> {
    pub state: &'a State,
    /// Of the same state.
    pub census: &'a ClusterSummary,
    pub now: Timestamp,
    /// A page shows only what the API would tell them, and offers only what it would let them do.
    pub viewer: &'a dyn Viewer,
    /// Whether the cluster asks for tokens at all.
    pub tokens: bool,
    /// Those of the page's address.
    pub parameters: &'a [(String, String)],
}

/// Parameters that a link to another view of the same page does not carry over.
const PASSING: [&str; 3] = ["index", "wait", "page"];

impl<'a> PageContext<'a> {
    pub(crate) fn parameter(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.parameters.iter().find(|(key, _)| key == name)?;
        Some(value.as_str()).filter(|value| !value.is_empty())
    }

    /// This page, with one parameter changed.
    pub(crate) fn with(&self, name: &str, value: impl std::fmt::Display) -> Link {
        let kept = self.parameters.iter().filter(|(key, _)| key != name && !PASSING.contains(&key.as_str()));
        kept.fold(Link::to(""), |link, (key, value)| link.with(key, value)).with(name, value)
    }

    pub(crate) fn may(&self, capability: Capability, namespace: &str) -> bool {
        self.viewer.may(capability, &Resource::Namespace, namespace)
    }

    pub(crate) fn may_on_nodes(&self, capability: Capability) -> bool {
        self.viewer.may(capability, &Resource::Node, "")
    }

    /// Those in which the viewer has `capability`, in order.
    pub(crate) fn namespaces(&self, capability: Capability) -> Vec<&'a str> {
        let names = self.state.namespaces().map(|namespace| namespace.name.as_str());
        names.filter(|name| self.may(capability, name)).collect()
    }

    /// Those of `namespaces` that the page's `namespace` asks for.
    pub(crate) fn among(&self, namespaces: &[&'a str]) -> Vec<&'a str> {
        let asked = self.parameter("namespace").filter(|&name| name != "*");
        namespaces.iter().copied().filter(|&name| asked.is_none_or(|asked| asked == name)).collect()
    }

    /// What is typed in the page's search box.
    pub(crate) fn sought(&self) -> &'a str {
        self.parameter("q").unwrap_or_default().trim()
    }

    /// Whether `name` holds that, in any letter case.
    pub(crate) fn seeks(&self) -> impl Fn(&str) -> bool + Copy + use<'a> {
        let sought = self.sought().as_bytes();
        move |name| sought.is_empty() || name.as_bytes().windows(sought.len()).any(|it| it.eq_ignore_ascii_case(sought))
    }
}
