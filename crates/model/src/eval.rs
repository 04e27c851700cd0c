//! Evaluations: the receipts for writes that need planning.

use serde::{Deserialize, Serialize};

use crate::reason::Unplaced;
use crate::{EvalId, JobKey, Stamp};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Eval {
    pub id: EvalId,
    pub job: JobKey,
    pub trigger: Trigger,
    pub status: EvalStatus,
    /// What the pass that covered it could not place.
    pub unplaced: Vec<Unplaced>,
    /// The evaluation that stands for that waiting work.
    pub blocked: Option<EvalId>,
    pub created: Stamp,
    pub modified: Stamp,
}

/// Nomad's `TriggeredBy`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trigger {
    JobRegister,
    JobDeregister,
    AllocStop,
    QueuedAllocs,
    PeriodicJob,
    DeploymentWatcher,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EvalStatus {
    Pending,
    Blocked,
    Complete,
}
