//! Variables, the root keys that encrypt them, and the tasks that may read them.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::trust::Sealed;
use crate::{JobKey, KeyId, LockId, Timestamp};

const PATH_BYTES_MAX: usize = 128;
/// The most that the keys and values of one variable may add up to.
pub const ITEMS_BYTES_MAX: usize = 64 << 10;
const JOBS_PATH: &str = "nomad/jobs";

/// A variable's namespace and path.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VariableKey {
    pub namespace: String,
    pub path: String,
}

/// Why a variable cannot have a path.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadPath {
    #[error("a variable's path is 1 to {PATH_BYTES_MAX} letters, digits, `-`, `_`, `~` and `/`")]
    Spelling,
    #[error("a variable's path cannot start or end with `/`, or have two in a row")]
    Slashes,
    #[error("under `nomad`, a variable must be in nomad/jobs or nomad/job-templates")]
    Reserved,
}

impl VariableKey {
    pub fn new(namespace: &str, path: &str) -> Self {
        Self { namespace: namespace.into(), path: path.into() }
    }

    /// Checks that a variable may be written at this path.
    pub fn check(&self) -> Result<(), BadPath> {
        let is_plain = self.path.chars().all(|c| c.is_ascii_alphanumeric() || "-_~/".contains(c));
        match self.path.split('/').collect::<Vec<_>>()[..] {
            _ if !is_plain || !(1..=PATH_BYTES_MAX).contains(&self.path.len()) => Err(BadPath::Spelling),
            ref parts if parts.contains(&"") => Err(BadPath::Slashes),
            ["nomad", "jobs", ..] | ["nomad", "job-templates", _] => Ok(()),
            ["nomad", ..] => Err(BadPath::Reserved),
            _ => Ok(()),
        }
    }
}

/// A variable as the servers store it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    pub items: Encrypted,
    /// The latest lock, which may have expired.
    pub lock: Option<Lock>,
}

impl Variable {
    /// The lock, unless both its `ttl` and its `delay` have passed by `now`.
    pub fn lock_at(&self, now: Timestamp) -> Option<&Lock> {
        self.lock.as_ref().filter(|lock| now < lock.renewed + lock.ttl + lock.delay)
    }
}

/// Bytes encrypted under the root key `key`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Encrypted {
    pub key: KeyId,
    pub bytes: Bytes,
}

/// A lock on a variable. The holder must renew it within `ttl`. Others wait a further `delay`, to let the holder stop.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub id: LockId,
    pub ttl: Duration,
    pub delay: Duration,
    pub renewed: Timestamp,
}

/// Encrypts variables and signs workload identities.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RootKey {
    pub id: KeyId,
    pub secret: Sealed,
    /// The Ed25519 public key that verifies its signatures.
    pub public: Bytes,
}

/// One task of a job, in any of its allocations.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub job: JobKey,
    pub group: String,
    pub task: String,
}

impl Workload {
    /// Whether `variable` is at `nomad/jobs`, or at the path of this workload's job, group or task.
    pub fn owns(&self, variable: &VariableKey) -> bool {
        let mut rest = variable.path.strip_prefix(JOBS_PATH).filter(|_| *variable.namespace == *self.job.namespace);
        for name in [&*self.job.id, &self.group, &self.task] {
            rest = rest
                .and_then(|rest| if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/')?.strip_prefix(name) });
        }
        rest == Some("")
    }
}

/// The tasks that a policy is attached to. A field that is `None` matches all.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub namespace: String,
    pub job: Option<String>,
    pub group: Option<String>,
    pub task: Option<String>,
}

impl Attachment {
    /// Whether the policy applies to `workload`.
    pub fn covers(&self, workload: &Workload) -> bool {
        let names = [(&self.job, &*workload.job.id), (&self.group, &workload.group), (&self.task, &workload.task)];
        *self.namespace == *workload.job.namespace
            && names.iter().all(|(wanted, name)| wanted.as_deref().is_none_or(|wanted| wanted == *name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_owns_only_the_paths_that_lead_to_it() {
        let task = Workload { job: JobKey::new("default", "shop"), group: "web".into(), task: "app".into() };
        let owns = |namespace, path| task.owns(&VariableKey::new(namespace, path));
        for path in ["nomad/jobs", "nomad/jobs/shop", "nomad/jobs/shop/web", "nomad/jobs/shop/web/app"] {
            assert!(owns("default", path) && !owns("other", path), "{path}");
        }
        for path in ["nomad/jobs/shops", "nomad/jobs/shop/db", "nomad/jobs/shop/web/app/x", "nomad/jobsx", "shop"] {
            assert!(!owns("default", path), "{path}");
        }
    }
}
