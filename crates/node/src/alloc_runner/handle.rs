//! How the rest of the node talks to one allocation's runner.

use std::sync::Arc;

use drover_hooks::{AllocRef, Allocation};
use drover_model::alloc::StopCause;
use drover_model::alloc::progress::{Progress, StartBlocker};
use drover_model::job::Signal;
use drover_model::{Mib, Timestamp};
use tokio::sync::{mpsc, oneshot, watch};

use crate::lifecycle::CommandError;

/// What the manager wants of an allocation.
#[derive(Clone, PartialEq)]
pub(crate) struct DesiredState {
    pub alloc: Arc<Allocation>,
    pub admission: Admission,
    /// Whether the servers have assigned the allocation since this agent started.
    pub is_confirmed: bool,
    pub stop: Option<StopCause>,
    /// Whether the stop skips its `shutdown_delay`s.
    pub skips_delays: bool,
    /// Whether the stop may wait no longer for delays and poststop tasks.
    pub is_forced: bool,
    /// When the node's drain is due to end, by the node's clock. Only an allocation that is stopping has this.
    pub drain_deadline: Option<Timestamp>,
}

impl DesiredState {
    pub(crate) fn new(alloc: Arc<Allocation>, admission: Admission) -> Self {
        Self {
            alloc,
            admission,
            is_confirmed: false,
            stop: None,
            skips_delays: false,
            is_forced: false,
            drain_deadline: None,
        }
    }
}

/// Whether the node lets an allocation start.
#[derive(Clone, PartialEq)]
pub(crate) enum Admission {
    Undecided,
    Blocked(StartBlocker),
    /// The allocation holds its resources.
    Admitted,
}

/// A request from a user or from the disk monitor, for one task or for all that run.
pub(crate) struct Request {
    pub task: Option<String>,
    pub command: TaskCommand,
    pub reply: oneshot::Sender<Result<(), CommandError>>,
}

#[derive(Clone, Copy)]
pub(crate) enum TaskCommand {
    Signal(Signal),
    Restart { all_tasks: bool, skip_delays: bool },
    WarnOverSize { used: Mib },
    Evict { used: Mib },
}

/// A runner, as others see it. The handle outlives the runner, and then keeps its last report.
#[derive(Clone)]
pub(crate) struct AllocHandle {
    pub desired: watch::Sender<DesiredState>,
    pub requests: mpsc::Sender<Request>,
    pub progress: watch::Receiver<Progress>,
    pub(super) first_version: AllocRef,
}

impl AllocHandle {
    /// The allocation as it is now, with what its hooks have added.
    pub(crate) fn alloc(&self) -> AllocRef {
        self.first_version.updated(self.desired.borrow().alloc.clone())
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.progress.borrow().status.is_final()
    }
}
