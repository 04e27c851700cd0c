//! Fetching what a task needs before there is a task.

use crate::{DriverConfig, Redactor};

/// As much of a task as is known before its allocation is placed.
pub struct PrefetchRequest {
    /// A name that only the task's hooks could set is unset.
    pub config: DriverConfig,
    /// The namespace of the task's job.
    pub namespace: String,
    /// Whether that may use the node's own credentials and network.
    pub is_trusted: bool,
    pub redactor: Redactor,
}

/// Why a task's image is not on the node. The text holds no filled-in value.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum PrefetchError {
    /// The next attempt may succeed.
    #[error("{0}")]
    Failed(String),
    /// Every attempt would fail.
    #[error("{0}")]
    Refused(String),
}
