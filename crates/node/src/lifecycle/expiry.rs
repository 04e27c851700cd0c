//! The shutdown that `stop_on_client_after` demands, which unlike other stops has a time limit as a whole.

use drover_model::Timestamp;
use drover_model::alloc::StopCause;
use drover_model::alloc::event::TaskEventKind;

use super::{AllocLifecycle, GroupPolicy, ShutdownCause};

const MESSAGE: &str = "It is stopped, because its node was out of touch and its group has `stop_on_client_after`";

impl AllocLifecycle {
    /// Begins the usual stop. The event is of a kind that servers of format 2 can read.
    pub(crate) fn expire(&mut self, policy: &GroupPolicy, now: Timestamp) {
        self.begin_shutdown(
            policy,
            ShutdownCause::Requested(StopCause::NodeLost),
            Some(TaskEventKind::DriverMessage(MESSAGE.into())),
            now,
        );
    }

    /// Kills all that still runs, poststop tasks included, and lets no more start.
    pub(crate) fn kill(&mut self, policy: &GroupPolicy, now: Timestamp) {
        self.expire(policy, now);
        self.skip_poststop();
        for task in &mut self.tasks {
            task.kill(now);
        }
    }
}
