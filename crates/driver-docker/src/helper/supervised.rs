//! Has the supervisor run a container's helpers, and reads how they ended.

use std::path::PathBuf;
use std::time::Duration;

use drover_driver::TaskKey;
use drover_supervisor::{Command, Ended, Exit, Launch, Logs, Run, StopCommands, Supervisor};
use tokio::sync::watch;

use super::action::{Action, DONE, NOT_SIGNALLED};
use crate::HELPER_COMMAND;
use crate::handle::TaskHandle;
use crate::record::ContainerRecord;

/// How often the relay's ready file is looked for.
const READY_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A helper is given up if it lasts this long after its container's exit.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// What the helpers of all containers have in common.
pub(crate) struct Helpers {
    pub supervisor: Supervisor,
    /// Docker's socket.
    pub socket: PathBuf,
    /// Where each relay creates a file once it is attached.
    pub relays_dir: PathBuf,
}

/// The supervisor's keys for the helpers that stop and kill a task. The relay has the task's own key.
fn stop_keys(task: &TaskKey) -> [String; 2] {
    [format!("{task}/stop"), format!("{task}/kill")]
}

impl Helpers {
    pub(crate) fn of<'a>(&'a self, handle: &'a TaskHandle, record: &'a ContainerRecord) -> ContainerHelpers<'a> {
        ContainerHelpers { shared: self, handle, record }
    }

    /// Kills a task's helpers, and has the supervisor drop its records of them.
    pub(crate) async fn forget(&self, task: &TaskKey) {
        self.supervisor.forget(task.as_str()).await;
        for key in stop_keys(task) {
            self.supervisor.forget(&key).await;
        }
    }
}

/// The helpers of one container.
pub(crate) struct ContainerHelpers<'a> {
    shared: &'a Helpers,
    handle: &'a TaskHandle,
    record: &'a ContainerRecord,
}

impl ContainerHelpers<'_> {
    fn relay_key(&self) -> &str {
        self.handle.key.as_str()
    }

    pub(crate) fn ready_file(&self) -> PathBuf {
        self.shared.relays_dir.join(&self.record.id)
    }

    fn launch(&self, key: String, action: Action, logs: Option<Logs>) -> Launch {
        let socket = std::path::absolute(&self.shared.socket).unwrap_or_else(|_| self.shared.socket.clone());
        let mut args = vec![HELPER_COMMAND.into(), socket.into(), self.record.id.clone().into()];
        args.extend(action.into_args());
        let command = Command {
            program: "/proc/self/exe".into(),
            arg0: Some("drover".into()),
            args,
            dir: "/".into(),
            ..Command::default()
        };
        Launch { key, attempt: self.record.attempt, command, logs }
    }

    /// Tells the supervisor how to stop the container. That has no effect on a task without a deadline.
    pub(crate) fn register_stop_commands(&self) {
        let [stop, kill] = stop_keys(&self.handle.key);
        let commands =
            StopCommands { stop: self.launch(stop, Action::Stop, None), kill: self.launch(kill, Action::Kill, None) };
        self.shared.supervisor.set_stop_commands(self.relay_key(), Some(commands));
    }

    /// Returns `None` once the relay is attached, or the relay's end if that comes first.
    pub(crate) async fn start_relay(&self, logs: &Logs) -> Option<Ended> {
        let supervisor = &self.shared.supervisor;
        let run = supervisor.watch(self.relay_key()).await;
        if run.borrow().as_ref().is_some_and(|run| run.attempt < self.record.attempt) {
            supervisor.kill(self.relay_key()).await;
        }
        // Without the directory the relay fails, and Docker's log is copied instead.
        tokio::fs::create_dir_all(&self.shared.relays_dir).await.ok();
        let ready_file = self.ready_file();
        let action = Action::Relay { ready_file: ready_file.clone(), tty: self.record.tty };
        supervisor.start(self.launch(self.relay_key().to_owned(), action, Some(logs.clone()))).await;
        loop {
            let ended = run.borrow().as_ref().and_then(|run| run.ended.clone());
            if ended.is_some() || tokio::fs::try_exists(&ready_file).await.unwrap_or(false) {
                return ended;
            }
            tokio::time::sleep(READY_POLL_INTERVAL).await;
        }
    }

    /// Waits for the relay to end, and returns whether it has relayed all of the container's output.
    pub(crate) async fn relay_end(&self) -> bool {
        let mut run = self.shared.supervisor.watch(self.relay_key()).await;
        let is_over = |run: &Option<Run>| {
            let run = run.as_ref().filter(|run| run.attempt == self.record.attempt);
            self.handle.set_log_error(run.and_then(|run| run.log_error.clone()));
            run.is_none_or(|run| run.ended.is_some())
        };
        run.wait_for(is_over).await.ok();
        self.has_exited_with(&run, DONE)
    }

    /// Like [`Self::relay_end`], for a container that has exited.
    pub(crate) async fn finish_relay(&self) -> bool {
        let is_complete = tokio::time::timeout(HELPER_TIMEOUT, self.relay_end()).await;
        self.shared.supervisor.kill(self.relay_key()).await;
        is_complete.unwrap_or(false)
    }

    /// Whether a container that has exited was stopped by the supervisor, at its deadline.
    pub(crate) async fn has_expired(&self) -> bool {
        for key in stop_keys(&self.handle.key) {
            let mut run = self.shared.supervisor.watch(&key).await;
            if run.borrow().as_ref().is_none_or(|run| run.attempt != self.record.attempt) {
                continue;
            }
            let ended = run.wait_for(|run| run.as_ref().is_none_or(|run| run.ended.is_some()));
            tokio::time::timeout(HELPER_TIMEOUT, ended).await.map(drop).ok();
            if !self.has_exited_with(&run, NOT_SIGNALLED) {
                return true;
            }
        }
        false
    }

    fn has_exited_with(&self, run: &watch::Receiver<Option<Run>>, code: u8) -> bool {
        let run = run.borrow();
        let ended = run.as_ref().filter(|run| run.attempt == self.record.attempt).and_then(|run| run.ended.as_ref());
        ended.is_some_and(|ended| ended.exit == Exit::Code(code.into()))
    }

    /// Ends the helpers of a container that has ended. The relay of one that never started would wait for ever.
    pub(crate) async fn release(&self) {
        self.shared.supervisor.set_stop_commands(self.relay_key(), None);
        self.shared.supervisor.kill(self.relay_key()).await;
        tokio::fs::remove_file(self.ready_file()).await.ok();
    }
}
