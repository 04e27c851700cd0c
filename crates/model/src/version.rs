//! The versions of a job.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::job::{Job, SourceMap};
use crate::launch::Origin;
use crate::{Index, Stamp, Timestamp};

/// Names one version of one job: the index at which it was stored, which is Nomad's `JobModifyIndex`.
///
/// Unlike a version number it is never used again, even after a purge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Revision(pub Index);

/// One stored version of a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobVersion {
    pub job: Arc<Job>,
    /// Nomad's `Version`, which counts from 0.
    pub number: u64,
    /// Whether `job stop` made this version.
    pub stopped: bool,
    pub source: Option<Arc<Submission>>,
    pub submitted: Stamp,
    /// `None` unless this is the child of a periodic or parameterized job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Arc<Origin>>,
    /// The token or task that submitted this version, in words. `None` when ACLs are off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitter: Option<Arc<str>>,
}

impl JobVersion {
    pub fn revision(&self) -> Revision {
        Revision(self.submitted.index)
    }
}

/// A name that a user has given to a version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub name: String,
    pub description: String,
    pub tagged: Timestamp,
}

/// The file that a version was read from: Nomad's `Submission`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub text: String,
    /// `hcl2` or `json`.
    pub format: String,
    pub variable_flags: std::collections::BTreeMap<String, String>,
    pub variables: String,
    /// The line of `text` that each field came from.
    pub lines: SourceMap,
}
