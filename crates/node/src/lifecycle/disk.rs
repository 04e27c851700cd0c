//! What happens to a group that uses more of the disk than its `ephemeral_disk.size`.

use drover_model::alloc::event::TaskEventKind;
use drover_model::{Mib, Timestamp};

use super::task::TaskStep;
use super::{AllocLifecycle, GroupPolicy, LifecycleRole, ShutdownCause};

impl AllocLifecycle {
    /// Only the first call leaves an event, also across restarts of the agent.
    pub(crate) fn warn_over_size(&mut self, used: Mib, size: Mib, now: Timestamp) {
        if std::mem::replace(&mut self.was_over_size, true) {
            return;
        }
        let message = format!(
            "The allocation uses {used} of disk, over its `ephemeral_disk.size` of {size}. It may be stopped if the \
             node's disk gets nearly full"
        );
        for task in self.tasks.iter_mut().filter(|task| !task.is_done()) {
            task.add_event(now, TaskEventKind::DriverMessage(message.clone()));
        }
    }

    /// Fails the group, and kills its tasks at once: with a delay or a `kill_timeout` they could fill the disk. A group
    /// that was shutting down already keeps its cause. Poststop tasks that have yet to start still run.
    pub(crate) fn evict(&mut self, policy: &GroupPolicy, used: Mib, size: Mib, now: Timestamp) {
        let why = format!(
            "the node's disk is nearly full, and this allocation is the furthest over its `ephemeral_disk.size`, with \
             {used} for a size of {size}"
        );
        self.begin_shutdown(&policy.without_delays(), ShutdownCause::TaskFailed, None, now);
        for (task, task_policy) in self.tasks.iter_mut().zip(&policy.tasks) {
            match task.step {
                TaskStep::Done(_) | TaskStep::Killing(_) => continue,
                TaskStep::Waiting if task_policy.role == LifecycleRole::Poststop => continue,
                _ => task.kill(now),
            }
            task.add_event(now, TaskEventKind::Aborted(why.clone()));
        }
    }
}
