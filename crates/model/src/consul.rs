//! The identities with which tasks and services log in to Consul, and which templates read it.

use serde::{Deserialize, Serialize};

use crate::job::{Group, Identity, Provider, Service, Task, Template};

/// The start of a service identity's name. The service's name follows, as the job writes it.
pub const SERVICE_IDENTITY_PREFIX: &str = "consul-service_";

/// The template functions that read Consul.
#[rustfmt::skip]
pub const TEMPLATE_FUNCTIONS: [&str; 12] = [
    "key", "keyExists", "keyOrDefault", "ls", "safeLs", "tree", "safeTree", "service", "services", "nodes", "node",
    "datacenters",
];

/// The servers' `task_identity` and `service_identity`, for tasks and services that declare none themselves.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DefaultIdentities {
    pub task: Option<Identity>,
    pub service: Option<Identity>,
}

impl DefaultIdentities {
    /// No defaults, for servers that set neither.
    pub const NONE: &Self = &Self { task: None, service: None };

    /// The identity that `task` logs in with. It gets the default only if it or its group has a `consul` block.
    pub fn of_task<'a>(&'a self, group: &Group, task: &'a Task) -> Option<&'a Identity> {
        let own = task.all_identities().find(|identity| identity.name() == Identity::FOR_CONSUL);
        own.or(self.task.as_ref().filter(|_| task.consul.is_some() || group.consul.is_some()))
    }

    /// The identity that `service` is registered with; `None` unless its provider is Consul.
    pub fn of_service<'a>(&'a self, service: &'a Service) -> Option<&'a Identity> {
        service.identity.as_ref().or(self.service.as_ref()).filter(|_| service.provider == Provider::Consul)
    }
}

impl Template {
    /// Whether the template's `data` names one of the [`TEMPLATE_FUNCTIONS`] in an action.
    ///
    /// The scheduler asks this on each pass, and so it scans the text and does not parse it. Submission has checked the
    /// syntax.
    pub fn reads_consul(&self) -> bool {
        let left = if self.left_delimiter.is_empty() { "{{" } else { &self.left_delimiter };
        let right = if self.right_delimiter.is_empty() { "}}" } else { &self.right_delimiter };
        let mut rest = self.data.as_deref().unwrap_or_default();
        while let Some((_, action)) = rest.split_once(left) {
            rest = action;
            while !rest.is_empty() && !rest.starts_with(right) {
                let token;
                (token, rest) = split_token(rest);
                if TEMPLATE_FUNCTIONS.contains(&token) {
                    return true;
                }
            }
            rest = rest.strip_prefix(right).unwrap_or(rest);
        }
        false
    }
}

/// Splits off the start of an action: a comment, a quoted text, a name with any `.` or `$` before it, or one character.
fn split_token(action: &str) -> (&str, &str) {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let Some(first) = action.chars().next() else { return (action, action) };
    let rest = &action[first.len_utf8()..];
    let length = match first {
        '/' if rest.starts_with('*') => rest[1..].find("*/").map(|at| at + "**/".len()),
        '"' | '\'' | '`' => {
            let mut is_escaped = false;
            let closes = |&(_, c): &(usize, char)| {
                let was_escaped = is_escaped;
                is_escaped = !was_escaped && c == '\\' && first != '`';
                c == first && !was_escaped
            };
            rest.char_indices().find(closes).map(|(at, _)| at + 1)
        }
        _ if is_in_name(first) || matches!(first, '.' | '$') => rest.find(|c| !is_in_name(c)),
        _ => Some(0),
    };
    action.split_at(first.len_utf8() + length.unwrap_or(rest.len()))
}
