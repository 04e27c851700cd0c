//! What a driver shares with the loop that holds one unit.

use drover_driver::TaskStatus;
use drover_model::job::UnitStatus;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct UnitHandle {
    /// Written by the driver.
    pub desired: watch::Sender<DesiredState>,
    /// Whether the unit is loaded, as the status of its task.
    pub task_status: watch::Sender<Option<TaskStatus>>,
    /// Written by the loop.
    pub unit_status: watch::Sender<Option<UnitStatus>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct DesiredState {
    /// Whether the unit is to be started. `None` until the node has said, so that an adopted unit is left as it is.
    pub launched: Option<bool>,
    /// Attempts up to this one are to stop and unload.
    pub unload_through: u64,
}

impl UnitHandle {
    /// Publishes the unit's status, if that has changed.
    pub(crate) fn report(&self, status: UnitStatus) {
        self.unit_status.send_if_modified(|reported| reported.replace(status.clone()) != Some(status));
    }

    pub(crate) fn is_under_systemd(&self) -> bool {
        self.unit_status.borrow().as_ref().is_some_and(|status| status.under_systemd)
    }
}
