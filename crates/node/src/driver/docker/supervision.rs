//! What the supervisor does for one container, by running a `helper`: relay its output, and stop it at its deadline.

use std::path::PathBuf;
use std::time::Duration;

use drover_supervisor::{Ended, Exit, Launch, Logs, Run, StopCommands};
use tokio::sync::watch;

use super::container::Container;
use super::helper::{self, Action};
use super::{Shared, Slot};

/// Nothing announces that the relay has made its file.
const READY_POLL: Duration = Duration::from_millis(2);
/// A helper is given up if it lasts this long after its container's exit.
const HELPER_PATIENCE: Duration = Duration::from_secs(60);

/// The supervisor's keys for a task's helpers: the relay's, which is the task's own, then those of the stop and the kill.
pub(super) fn keys(task: &str) -> [String; 3] {
    [task.to_owned(), format!("{task}/stop"), format!("{task}/kill")]
}

pub(super) struct Helpers<'a> {
    pub shared: &'a Shared,
    pub slot: &'a Slot,
    pub container: &'a Container,
}

impl Helpers<'_> {
    fn launch(&self, key: String, action: Action<'_>, logs: Option<Logs>) -> Launch {
        let command = helper::command(&self.shared.engine.socket, &self.container.id, action);
        Launch { key, attempt: self.container.attempt, command, logs }
    }

    fn ready_file(&self) -> PathBuf {
        self.shared.relays.join(&self.container.id)
    }

    /// Tells the supervisor how to stop the container. It has no effect on a task without a deadline.
    pub(super) fn register(&self) {
        let [key, stop, kill] = keys(&self.slot.key);
        let commands =
            StopCommands { stop: self.launch(stop, Action::Stop, None), kill: self.launch(kill, Action::Kill, None) };
        self.shared.supervisor.set_stop_commands(&key, Some(commands));
    }

    /// Returns once the relay is attached, or with its end if it came to none.
    pub(super) async fn start_relay(&self, logs: &Logs) -> Option<Ended> {
        let supervisor = &self.shared.supervisor;
        let run = supervisor.watch(&self.slot.key).await;
        if run.borrow().as_ref().is_some_and(|run| run.attempt < self.container.attempt) {
            supervisor.kill(&self.slot.key).await;
        }
        // Without the folder the relay fails, and Docker's log is copied instead.
        tokio::fs::create_dir_all(&self.shared.relays).await.ok();
        let ready = self.ready_file();
        let action = Action::Relay { ready: &ready, tty: self.container.tty };
        supervisor.start(self.launch(self.slot.key.clone(), action, Some(logs.clone()))).await;
        loop {
            let ended = run.borrow().as_ref().and_then(|run| run.ended.clone());
            if ended.is_some() || tokio::fs::try_exists(&ready).await.unwrap_or(false) {
                return ended;
            }
            tokio::time::sleep(READY_POLL).await;
        }
    }

    /// Waits for the relay to end, and returns whether it has relayed all of the container's output.
    pub(super) async fn relay_end(&self) -> bool {
        let mut run = self.shared.supervisor.watch(&self.slot.key).await;
        let is_over = |run: &Option<Run>| {
            let run = run.as_ref().filter(|run| run.attempt == self.container.attempt);
            self.slot.drops(run.and_then(|run| run.dropping.clone()));
            run.is_none_or(|run| run.ended.is_some())
        };
        run.wait_for(is_over).await.ok();
        self.exit(&run) == Some(Exit::Code(helper::DONE.into()))
    }

    /// The same, for a container that has exited.
    pub(super) async fn finish_relay(&self) -> bool {
        let outcome = tokio::time::timeout(HELPER_PATIENCE, self.relay_end()).await;
        self.shared.supervisor.kill(&self.slot.key).await;
        outcome.unwrap_or(false)
    }

    /// Whether the supervisor has stopped the container, which has exited.
    pub(super) async fn has_expired(&self) -> bool {
        for key in &keys(&self.slot.key)[1..] {
            let mut run = self.shared.supervisor.watch(key).await;
            if run.borrow().as_ref().is_none_or(|run| run.attempt != self.container.attempt) {
                continue;
            }
            let ended = run.wait_for(|run| run.as_ref().is_none_or(|run| run.ended.is_some()));
            tokio::time::timeout(HELPER_PATIENCE, ended).await.map(drop).ok();
            if self.exit(&run) != Some(Exit::Code(helper::NOT_SIGNALLED.into())) {
                return true;
            }
        }
        false
    }

    fn exit(&self, run: &watch::Receiver<Option<Run>>) -> Option<Exit> {
        let run = run.borrow().clone().filter(|run| run.attempt == self.container.attempt)?;
        Some(run.ended?.exit)
    }

    /// For a container that has ended. The relay of one that never started would wait for ever.
    pub(super) async fn release(&self) {
        self.shared.supervisor.set_stop_commands(&self.slot.key, None);
        self.shared.supervisor.kill(&self.slot.key).await;
        tokio::fs::remove_file(self.ready_file()).await.ok();
    }
}
