//! What the driver holds in memory for one task, and shares between its attempts and those who ask about them.

use std::net::IpAddr;

use drover_driver::{TaskKey, TaskStatus};
use tokio::sync::watch;

pub(crate) struct TaskHandle {
    pub key: TaskKey,
    pub status: watch::Sender<Option<TaskStatus>>,
    /// The container, while Docker is known to run it.
    pub container: watch::Sender<Option<RunningContainer>>,
    /// The latest message for the task's events.
    pub message: watch::Sender<Option<String>>,
    /// Set when the node cancels the start or kills the task, until the next attempt.
    pub is_cancelled: watch::Sender<bool>,
}

#[derive(Clone)]
pub(crate) struct RunningContainer {
    pub id: String,
    pub address: Option<IpAddr>,
    /// The task's `kill_signal`, or else its image's.
    pub stop_signal: Option<String>,
}

impl TaskHandle {
    pub(crate) fn new(key: TaskKey) -> Self {
        Self {
            key,
            status: watch::Sender::default(),
            container: watch::Sender::default(),
            message: watch::Sender::default(),
            is_cancelled: watch::Sender::default(),
        }
    }

    /// The number of the latest attempt.
    pub(crate) fn attempt(&self) -> Option<u64> {
        self.status.borrow().as_ref().map(|status| status.attempt)
    }

    /// Whether an attempt is under way.
    pub(crate) fn is_active(&self) -> bool {
        is_active(&self.status.borrow())
    }

    /// Resolves when no attempt is under way.
    pub(crate) async fn inactive(&self) {
        self.status.subscribe().wait_for(|status| !is_active(status)).await.ok();
    }

    /// The container, as soon as Docker has confirmed that it has started. `None` once no attempt is under way.
    pub(crate) async fn running(&self) -> Option<RunningContainer> {
        let mut container = self.container.subscribe();
        let confirmed = async { container.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            container = confirmed => container,
            () = self.inactive() => None,
        }
    }

    pub(crate) async fn cancelled(&self) {
        self.is_cancelled.subscribe().wait_for(|&is_cancelled| is_cancelled).await.ok();
    }

    /// Adds a message to the task's events.
    pub(crate) fn notify(&self, message: String) {
        self.message.send_replace(Some(message));
    }

    /// Says why output is being dropped, or that it no longer is.
    pub(crate) fn set_log_error(&self, error: Option<String>) {
        self.status.send_if_modified(|status| {
            status.as_mut().is_some_and(|status| std::mem::replace(&mut status.log_error, error.clone()) != error)
        });
    }

    /// Publishes the last status of an attempt.
    pub(crate) fn finish(&self, status: TaskStatus) {
        debug_assert!(status.ended.is_some(), "an attempt that is finished has an end");
        self.container.send_replace(None);
        self.status.send_replace(Some(status));
    }
}

fn is_active(status: &Option<TaskStatus>) -> bool {
    status.as_ref().is_some_and(|status| status.ended.is_none())
}
