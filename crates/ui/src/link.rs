//! The addresses of pages and API calls. Every name that goes into one is escaped here.

use std::fmt::{self, Display};

use drover_model::{AllocId, DEFAULT_NAMESPACE, JobKey, NodeId};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The prefix under which scripts reach the API, since the session's cookie is sent nowhere outside `/ui`.
pub const API: &str = "/ui/api";

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A path with its query.
#[derive(Clone)]
pub struct Link {
    path: String,
    query: String,
}

impl Link {
    /// A link to a fixed path, which is not escaped.
    pub fn to(path: &'static str) -> Self {
        Self { path: path.into(), query: String::new() }
    }

    pub(crate) fn api(path: &'static str) -> Self {
        Self { path: format!("{API}{path}"), query: String::new() }
    }

    pub fn job(job: &JobKey) -> Self {
        Self::to("/ui/jobs").of_job(job)
    }

    pub fn alloc(id: AllocId) -> Self {
        Self::to("/ui/allocations").then(id)
    }

    pub fn node(id: NodeId) -> Self {
        Self::to("/ui/clients").then(id)
    }

    pub(crate) fn of_job(self, job: &JobKey) -> Self {
        self.then(&job.id).in_namespace(&job.namespace)
    }

    /// Appends one path segment.
    pub(crate) fn then(mut self, segment: impl Display) -> Self {
        self.path.push('/');
        self.path.extend(utf8_percent_encode(&segment.to_string(), RESERVED));
        self
    }

    /// Appends one query parameter.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.query.push(if self.query.is_empty() { '?' } else { '&' });
        self.query.extend(utf8_percent_encode(name, RESERVED).chain(["="]));
        self.query.extend(utf8_percent_encode(&value.to_string(), RESERVED));
        self
    }

    pub(crate) fn in_namespace(self, namespace: &str) -> Self {
        if namespace == DEFAULT_NAMESPACE { self } else { self.with("namespace", namespace) }
    }
}

impl Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.path, self.query)
    }
}

/// An address from a job or a setting, if it is HTTP(S). Any other scheme could run a script.
pub(crate) fn outside(url: &str) -> Option<&str> {
    let (scheme, _) = url.split_once("://")?;
    ["http", "https"].iter().any(|known| known.eq_ignore_ascii_case(scheme)).then_some(url)
}

/// Translates an address of Nomad's UI, which names a namespace as in `/ui/jobs/web@prod/versions`.
///
/// A unit's name has an `@` too, but a dot follows it, and no namespace has one.
pub fn from_nomads(path: &str, query: Option<&str>) -> Option<String> {
    let (before, after) = path.rsplit_once('@')?;
    let (namespace, rest) = after.split_at(after.find('/').unwrap_or(after.len()));
    let is_name = !namespace.is_empty() && namespace.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let query = query.map(|query| format!("&{query}")).unwrap_or_default();
    is_name.then(|| format!("{before}{rest}?namespace={namespace}{query}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment_or_value() {
        let link = Link::job(&JobKey::new("a&b", "x/../y@z?#\"")).then("why");
        assert_eq!(link.to_string(), "/ui/jobs/x%2F..%2Fy%40z%3F%23%22/why?namespace=a%26b");
    }

    #[test]
    fn nomads_addresses_are_told_from_a_units() {
        assert_eq!(from_nomads("/ui/jobs/web@prod", None).unwrap(), "/ui/jobs/web?namespace=prod");
        assert_eq!(from_nomads("/ui/jobs/a@b@c/why", Some("x=1")).unwrap(), "/ui/jobs/a@b/why?namespace=c&x=1");
        assert_eq!(from_nomads("/ui/jobs/web@1.service", None), None);
    }

    #[test]
    fn only_the_web_is_linked_to() {
        assert!(outside("HTTPS://docs.example/x").is_some());
        assert_eq!(["javascript:x//://", "javascript://%0Ax", "data:text/html,x"].map(outside), [None; 3]);
    }
}
