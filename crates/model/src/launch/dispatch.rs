//! A request to run a parameterized job, and the job that comes of it.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::job::{MAX_PRIORITY, Parameterized, PayloadRule, Texts};
use crate::{Job, Timestamp};

/// The largest payload of a dispatch.
pub const PAYLOAD_BYTES_MAX: usize = 16 << 10;
const META_BYTES_MAX: usize = 64 << 10;
const TOKEN_BYTES_MAX: usize = 256;
const PREFIX_BYTES_MAX: usize = 64;
/// How many keys a message lists.
const LISTED_MAX: usize = 20;

/// The arguments of `job dispatch`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Dispatch {
    pub payload: Bytes,
    pub meta: Texts,
    /// The idempotency token.
    pub token: Option<Arc<str>>,
    /// Text to put in the new job's id.
    pub id_prefix: Option<String>,
    /// Overrides the parent's priority.
    pub priority: Option<u32>,
}

/// The parts of a dispatched job that came from its [`Dispatch`], and so outlast an edit of its parent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DispatchOverrides {
    pub meta_keys: Vec<String>,
    pub has_priority: bool,
}

impl DispatchOverrides {
    /// All that the dispatch of `child` may have set, for a child that has no record of it.
    pub fn assumed_for(child: &Job) -> Self {
        Self {
            meta_keys: child.parameterized.iter().flat_map(Parameterized::keys).cloned().collect(),
            has_priority: true,
        }
    }

    /// Whether the dispatch of `child` gave all that `rules` require.
    pub fn satisfies(&self, rules: &Parameterized, child: &Job, payload: &[u8]) -> bool {
        let is_given = |key: &String| self.meta_keys.contains(key) && child.meta.contains_key(key);
        rules.meta_required.iter().all(is_given) && (rules.payload != PayloadRule::Required || !payload.is_empty())
    }

    /// The dispatched job `child`, made again from a later version of its parent. It keeps its schedule if the parent
    /// has none any more, and gets none if it had none.
    pub fn apply(&self, parent: &Job, child: &Job) -> Job {
        let mut job = Job {
            id: child.id.clone(),
            name: child.name.clone(),
            priority: if self.has_priority { child.priority } else { parent.priority },
            periodic: child.periodic.as_ref().map(|own| parent.periodic.as_ref().unwrap_or(own).clone()),
            ..parent.clone()
        };
        job.meta.extend(self.meta_keys.iter().filter_map(|key| Some((key.clone(), child.meta.get(key)?.clone()))));
        job
    }
}

/// Why a parameterized job refuses a dispatch.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadDispatch {
    #[error("it needs a payload")]
    PayloadMissing,
    #[error("it takes no payload")]
    PayloadForbidden,
    #[error("it needs the meta {}", quoted(.0))]
    MetaMissing(Vec<String>),
    #[error("it does not take the meta {}; it takes {}", quoted(.given), quoted(.taken))]
    MetaUnknown { given: Vec<String>, taken: Vec<String> },
    #[error("the meta {0:?} holds a NUL character, which no variable of a task can")]
    MetaHoldsNul(String),
    #[error("{what} is over the limit of {limit} bytes")]
    TooLarge { what: &'static str, limit: usize },
    #[error("the prefix of an id can have only letters, digits, `.`, `-` and `_`")]
    Prefix,
    #[error("the priority must be from 1 to {MAX_PRIORITY}")]
    Priority,
}

fn quoted(keys: &[String]) -> String {
    let listed: Vec<_> = keys.iter().take(LISTED_MAX).map(|key| format!("{key:?}")).collect();
    if listed.is_empty() { "none".into() } else { listed.join(", ") }
}

impl Parameterized {
    /// Every key that a dispatch may give.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.meta_required.iter().chain(&self.meta_optional)
    }
}

impl Dispatch {
    /// Checks the request against the size limits and the job's `parameterized` block.
    pub fn check(&self, rules: &Parameterized) -> Result<(), BadDispatch> {
        let prefix = self.id_prefix.as_deref().unwrap_or_default();
        let sizes = [
            ("the payload", self.payload.len(), PAYLOAD_BYTES_MAX),
            ("the meta", self.meta.iter().map(|(key, value)| key.len() + value.len()).sum(), META_BYTES_MAX),
            ("the idempotency token", self.token.as_deref().map_or(0, str::len), TOKEN_BYTES_MAX),
            ("the prefix of the id", prefix.len(), PREFIX_BYTES_MAX),
        ];
        if let Some((what, _, limit)) = sizes.into_iter().find(|(_, size, limit)| size > limit) {
            Err(BadDispatch::TooLarge { what, limit })
        } else if !prefix.chars().all(|c| c.is_alphanumeric() || ".-_".contains(c)) {
            Err(BadDispatch::Prefix)
        } else if self.priority.is_some_and(|priority| !(1..=MAX_PRIORITY).contains(&priority)) {
            Err(BadDispatch::Priority)
        } else if rules.payload == PayloadRule::Required && self.payload.is_empty() {
            Err(BadDispatch::PayloadMissing)
        } else if rules.payload == PayloadRule::Forbidden && !self.payload.is_empty() {
            Err(BadDispatch::PayloadForbidden)
        } else {
            self.check_meta(rules)
        }
    }

    fn check_meta(&self, rules: &Parameterized) -> Result<(), BadDispatch> {
        let taken: std::collections::BTreeSet<_> = rules.keys().collect();
        let given: Vec<_> = self.meta.keys().filter(|key| !taken.contains(key)).cloned().collect();
        let missing: Vec<_> = rules.meta_required.iter().filter(|key| !self.meta.contains_key(*key)).cloned().collect();
        if !given.is_empty() {
            Err(BadDispatch::MetaUnknown { given, taken: taken.into_iter().cloned().collect() })
        } else if !missing.is_empty() {
            Err(BadDispatch::MetaMissing(missing))
        } else if let Some((key, _)) = self.meta.iter().find(|(_, value)| value.contains('\0')) {
            Err(BadDispatch::MetaHoldsNul(key.clone()))
        } else {
            Ok(())
        }
    }

    pub fn overrides(&self) -> DispatchOverrides {
        DispatchOverrides { meta_keys: self.meta.keys().cloned().collect(), has_priority: self.priority.is_some() }
    }

    /// The child job that this dispatch makes of `parent`. `suffix` distinguishes dispatches within one second.
    pub fn job(&self, parent: &Job, at: Timestamp, suffix: u32) -> Job {
        let prefix = self.id_prefix.as_ref().map(|prefix| format!("{prefix}-")).unwrap_or_default();
        let id = format!("{}/dispatch-{prefix}{}-{suffix:08x}", parent.id, at.seconds());
        let mut job =
            Job { name: id.clone(), id, priority: self.priority.unwrap_or(parent.priority), ..parent.clone() };
        // Escape `${`: a token that may only dispatch must not be able to read the task's secrets through its meta.
        job.meta.extend(self.meta.iter().map(|(key, value)| (key.clone(), value.replace("${", "$${"))));
        job
    }
}
