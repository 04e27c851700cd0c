//! Evaluations: the receipts for writes that need planning.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::reason::Unplaced;
use crate::{EvalId, JobKey, Stamp};

/// The record that a write asked for scheduling. One scheduling pass completes all of its job's pending evaluations.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Eval {
    pub id: EvalId,
    pub job: JobKey,
    pub trigger: Trigger,
    pub status: EvalStatus,
    /// What the scheduling pass could not place: Nomad's `FailedTGAllocs`.
    pub unplaced: Vec<Unplaced>,
    /// The blocked evaluation that was created for `unplaced`.
    pub blocked: Option<EvalId>,
    pub created: Stamp,
    pub modified: Stamp,
}

/// Nomad's `TriggeredBy`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Trigger {
    JobRegister,
    JobDeregister,
    AllocStop,
    QueuedAllocs,
    PeriodicJob,
    DeploymentWatcher,
}

/// Nomad's `Status` of an evaluation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EvalStatus {
    Pending,
    Blocked,
    Complete,
}
