//! The trait that every driver implements.

use std::collections::BTreeSet;
use std::net::IpAddr;

use drover_model::alloc::event::TaskEventKind;
use drover_model::job::{Capabilities, Settings, Signal, Texts};
use drover_model::node::DriverHealth;
use drover_model::privilege::Privilege;
use drover_supervisor::Deadline;
use futures_util::future::{self, BoxFuture};
use futures_util::stream::{self, BoxStream};

use crate::{
    DriverError, Exec, ExecRequest, PrefetchError, PrefetchRequest, TaskConfig, TaskKey, TaskStatus, TaskUpdate, Usage,
};

/// Starts an attempt when it is polled, and resolves once the attempt runs or has failed to start.
pub type StartFuture = BoxFuture<'static, TaskStatus>;

/// One way to run tasks.
///
/// A task is known by its [`TaskKey`], and its attempts by rising numbers, from 1. Every driver keeps two promises:
///
/// - It starts each attempt at most once, however often it is asked, and runs one attempt of a task at a time.
/// - Its tasks outlive the agent. The next agent finds them through [`Self::watch`].
///
/// A node holds even the drivers that its settings turn off, so that they can stop what they started before.
/// [`crate::process::Processes`] keeps both promises for a driver whose tasks are plain processes.
pub trait Driver: Send + Sync {
    /// The name that a task gives as its `driver`.
    fn name(&self) -> &'static str;

    /// What the driver can do. The default is its row in the table of `drover-model`.
    fn capabilities(&self) -> Capabilities {
        Capabilities::of(self.name())
    }

    /// Yields the driver's fingerprint, and again whenever it changes. The node does not register before the first.
    fn fingerprint(&self) -> BoxStream<'static, Fingerprint>;

    /// Variables that replace the node's `NOMAD_*` ones for a task with this `config`, before any `${...}` is filled in.
    fn env_overrides(&self, _config: &Settings) -> Texts {
        Texts::new()
    }

    /// Fetches the image of a task that may soon be placed here. Dropping the future gives that up.
    ///
    /// It succeeds without fetching if the request does not say enough, since the task's start may yet succeed.
    fn prefetch(&self, _request: PrefetchRequest) -> BoxFuture<'static, Result<(), PrefetchError>> {
        Box::pin(future::ok(()))
    }

    /// Checks a task and prepares one attempt. This call may block. Nothing starts until the future is polled.
    ///
    /// An error fails the task for good. A failure that the next attempt may not meet belongs in the future's status.
    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError>;

    /// Gives up a slow start, such as an image pull. Its [`StartFuture`] still resolves, perhaps to a running task.
    fn cancel_start(&self, _key: &TaskKey) {}

    /// Yields the status of a task's latest attempt, and again whenever it changes. `None` means that there is none.
    fn watch(&self, key: &TaskKey) -> BoxStream<'static, Option<TaskStatus>>;

    /// Yields events for the task's history, such as the progress of a pull.
    fn events(&self, _key: &TaskKey) -> BoxStream<'static, TaskEventKind> {
        Box::pin(stream::empty())
    }

    /// Applies the parts of a job that change in place. The node calls it for a new or adopted task before it starts
    /// an attempt, and after each change. Repeating a call has no effect.
    fn update(&self, _key: &TaskKey, _update: TaskUpdate) {}

    /// Sends a signal to the task, if that attempt is running.
    fn signal(&self, key: &TaskKey, attempt: u64, signal: Signal) -> BoxFuture<'static, ()>;

    /// Asks the attempt to end, with its kill signal. The node calls [`Self::kill`] after the `kill_timeout`.
    fn stop(&self, key: &TaskKey, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.signal(key, attempt, signal)
    }

    /// Kills the task, and resolves when none of its processes is left.
    fn kill(&self, key: &TaskKey) -> BoxFuture<'static, ()>;

    /// Sets or clears the time by which the task must stop even if the agent is dead, for `stop_on_client_after`.
    /// The deadline holds for each attempt that is prepared after this call. With the default, only a live agent
    /// stops the task.
    fn set_deadline(&self, _key: &TaskKey, _deadline: Option<Deadline>) {}

    /// Kills the task and drops the driver's record of it.
    fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()>;

    /// Every task that the driver has a record of. The node destroys those that belong to none of its allocations.
    fn task_keys(&self) -> BoxFuture<'static, Vec<TaskKey>> {
        Box::pin(future::ready(Vec::new()))
    }

    /// What a running task has used so far.
    fn usage(&self, _key: &TaskKey) -> BoxFuture<'static, Option<Usage>> {
        Box::pin(future::ready(None))
    }

    /// The address of a running task in a network of the driver's own.
    fn address(&self, _key: &TaskKey) -> Option<IpAddr> {
        None
    }

    /// Prepares a command that runs inside a running task, for `alloc exec`, script checks and change scripts.
    fn exec(&self, _request: ExecRequest) -> BoxFuture<'static, Result<Exec, DriverError>> {
        Box::pin(future::ready(Err(DriverError::ExecUnsupported { driver: self.name() })))
    }

    /// A `journalctl` command that selects the output of the unit with this job id, if the driver gives tasks to
    /// systemd. The caller adds the arguments for range and format.
    fn journalctl(&self, _job_id: &str) -> Option<tokio::process::Command> {
        None
    }
}

/// What a driver adds to its node's description.
#[derive(Debug, Clone, PartialEq)]
pub struct Fingerprint {
    pub health: DriverHealth,
    /// The node publishes each as `driver.NAME.KEY`. It keeps those that a later fingerprint leaves out, since tasks
    /// that restart while a daemon is away may refer to them.
    pub attributes: Texts,
    /// What the node's settings grant the driver's tasks. An empty set leaves the last one in place.
    pub privileges: BTreeSet<Privilege>,
}

impl Fingerprint {
    pub fn healthy() -> Self {
        Self { health: DriverHealth::Healthy, attributes: Texts::new(), privileges: BTreeSet::new() }
    }

    /// The fingerprint of a driver that takes no new tasks, for this reason.
    pub fn unusable(reason: impl std::fmt::Display) -> Self {
        Self { health: DriverHealth::Unusable(reason.to_string()), ..Self::healthy() }
    }
}
