//! What a node reports about an allocation and its tasks.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alloc::event::{TaskEvent, TaskEventKind};
use crate::alloc::input_wait::InputWait;
use crate::alloc::service::Registration;
use crate::job::UnitStatus;
use crate::{AllocId, Timestamp};

/// A node's complete report on one allocation. A later report replaces it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocReport {
    pub alloc: AllocId,
    pub progress: Progress,
}

/// The state of an allocation on its node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub status: AllocStatus,
    /// What keeps the node from starting the allocation.
    #[serde(rename = "hold")]
    pub blocker: Option<Box<StartBlocker>>,
    pub tasks: Vec<TaskState>,
    #[serde(default)]
    pub services: Vec<Registration>,
    /// The template inputs that the allocation waits for.
    #[serde(default, rename = "pause")]
    pub input_wait: Option<Box<InputWait>>,
    /// The number of the turn to restart in place that the allocation asks for, or is taking.
    #[serde(default, rename = "turn")]
    pub restart_turn: Option<u32>,
    /// Whether the node has stopped the allocation for exceeding its `max_run_duration`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
}

impl Progress {
    /// The latest status of the allocation's systemd unit, while its task runs.
    pub fn unit(&self) -> Option<&UnitStatus> {
        let task = self.tasks.first().filter(|task| task.phase == TaskPhase::Running)?;
        task.events.iter().rev().find_map(|event| match &event.kind {
            TaskEventKind::Unit(status) => Some(&**status),
            _ => None,
        })
    }
}

/// Nomad's `ClientStatus`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AllocStatus {
    #[default]
    Pending,
    /// A task has started.
    Running,
    /// The node is down, and the group's `disconnect` block keeps the allocation.
    Unknown,
    Complete,
    Failed,
    Lost,
}

impl AllocStatus {
    /// Whether the status is terminal.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Failed | Self::Lost)
    }
}

impl fmt::Display for AllocStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Unknown => "unknown",
            Self::Complete => "complete",
            Self::Failed => "failed",
            Self::Lost => "lost",
        })
    }
}

/// Why a node has not started an allocation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum StartBlocker {
    /// The allocations that last held its resources have not exited yet.
    #[serde(rename = "Room")]
    ResourcesHeld { holders: Vec<AllocId> },
    /// A program that drover did not start listens on one of its ports.
    PortTaken { label: String, address: SocketAddr, dynamic: bool },
    /// The node does not meet this rule of the job.
    Mismatch { rule: String },
}

impl fmt::Display for StartBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ResourcesHeld { holders } => {
                let ids: Vec<_> = holders.iter().map(|id| id.short()).collect();
                write!(f, "its room is held by {}, still stopping", ids.join(", "))
            }
            Self::PortTaken { label, address, .. } => {
                write!(f, "port {label:?} ({address}) is held by another program")
            }
            Self::Mismatch { rule } => write!(f, "the node does not meet the rule {rule}"),
        }
    }
}

/// The state of one task of an allocation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskState {
    pub name: Arc<str>,
    pub phase: TaskPhase,
    pub failed: bool,
    pub restarts: u32,
    pub last_restart: Option<Timestamp>,
    /// When the task's latest process started.
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
    /// The latest events, oldest first.
    pub events: Vec<TaskEvent>,
    /// A sentence for each template that can no longer be rendered, and whose last file the task still has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stale_templates: Vec<String>,
    /// Whether the task has failed because its image was refused, as it would be at every attempt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_image_refused: bool,
}

/// Nomad's `TaskState.State`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TaskPhase {
    #[default]
    Pending,
    Running,
    Dead,
}
