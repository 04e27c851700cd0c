//! The versions of a job.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::job::{Job, SourceMap};
use crate::{Index, Stamp};

/// Names one version of one job: the index at which it was stored, which is Nomad's `JobModifyIndex`.
///
/// Unlike a version number it is never used again, even after a purge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Revision(pub Index);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobVersion {
    pub job: Arc<Job>,
    /// Counts from 0.
    pub number: u64,
    /// Whether `job stop` made this version.
    pub stopped: bool,
    pub source: Option<Arc<Source>>,
    pub submitted: Stamp,
}

impl JobVersion {
    pub fn revision(&self) -> Revision {
        Revision(self.submitted.index)
    }
}

/// The file that a version was read from: Nomad's `Submission`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub text: String,
    /// `hcl2` or `json`.
    pub format: String,
    pub variable_flags: std::collections::BTreeMap<String, String>,
    pub variables: String,
    pub lines: SourceMap,
}
