//! The contract of a hook for one task.

use std::convert::Infallible;
use std::future::{pending, ready};

use drover_fs::blocking;
use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::input::MissingInputs;
use drover_model::job::Task;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::mpsc;

use super::HookError;
use crate::allocation::Allocation;
use crate::changes::Changes;
use crate::description::NodeDescription;
use crate::env::{EnvError, TaskEnv, TaskRef};

/// Prepares one thing for a task, keeps it up to date, and hands it over through [`TaskRef::add`].
///
/// A task's hooks run once for all its attempts. They also run again for a running task after the agent restarts, so each
/// must leave alone what it has done before.
pub trait TaskHook: Send + Sync + 'static {
    /// What [`Self::start`] passes on to [`Self::reconcile`].
    type State: Send;
    /// Its text goes into the task's events, and so must hold no secret.
    type Error: std::error::Error + Send + Sync + 'static;

    /// Whether the task needs this hook.
    fn applies(&self, alloc: &Allocation, task: &Task) -> bool;

    /// Adds again what an earlier agent's hook had added to a task that it started. It reads only the task's own files.
    fn restore(&self, _task: &TaskRef) -> impl Future<Output = ()> + Send {
        ready(())
    }

    /// Returns once the task could start, as far as this hook goes. The next hook starts only then.
    fn start(&self, context: &TaskContext) -> impl Future<Output = Result<Self::State, Self::Error>> + Send;

    /// Keeps what [`Self::start`] has made up to date. It is dropped when the task has ended for good.
    fn reconcile(
        &self,
        _context: &TaskContext,
        _state: Self::State,
    ) -> impl Future<Output = Result<Infallible, Self::Error>> + Send {
        pending()
    }

    /// Undoes what would outlast the allocation, once that has ended. Slow work must be spawned, since the end is
    /// reported only afterwards.
    fn stop(&self, _task: &TaskRef) {}

    /// Keeps the node's attributes for this hook up to date, for as long as the node runs.
    fn fingerprint(&self, _node: &NodeDescription) -> impl Future<Output = ()> + Send {
        ready(())
    }
}

/// A running [`TaskHook::reconcile`].
pub(super) type Reconciling<'a> = BoxFuture<'a, Result<Infallible, HookError>>;

/// A [`TaskHook`] without its types, so that a list can hold different ones.
pub(super) trait AnyTaskHook: Send + Sync {
    fn applies(&self, alloc: &Allocation, task: &Task) -> bool;
    fn restore<'a>(&'a self, task: &'a TaskRef) -> BoxFuture<'a, ()>;
    fn start<'a>(&'a self, context: &'a TaskContext) -> BoxFuture<'a, Result<Reconciling<'a>, HookError>>;
    fn stop(&self, task: &TaskRef);
    fn fingerprint<'a>(&'a self, node: &'a NodeDescription) -> BoxFuture<'a, ()>;
}

impl<H: TaskHook> AnyTaskHook for H {
    fn applies(&self, alloc: &Allocation, task: &Task) -> bool {
        TaskHook::applies(self, alloc, task)
    }

    fn restore<'a>(&'a self, task: &'a TaskRef) -> BoxFuture<'a, ()> {
        TaskHook::restore(self, task).boxed()
    }

    fn start<'a>(&'a self, context: &'a TaskContext) -> BoxFuture<'a, Result<Reconciling<'a>, HookError>> {
        let reconcile = |state| self.reconcile(context, state).err_into().boxed();
        TaskHook::start(self, context).map_ok(reconcile).err_into().boxed()
    }

    fn stop(&self, task: &TaskRef) {
        TaskHook::stop(self, task);
    }

    fn fingerprint<'a>(&'a self, node: &'a NodeDescription) -> BoxFuture<'a, ()> {
        TaskHook::fingerprint(self, node).boxed()
    }
}

/// What a task's hooks report to its allocation's runner.
pub enum HookEvent {
    /// An event for the task's history.
    Task(TaskEventKind),
    /// The task cannot start without these inputs, and gives up its resources meanwhile.
    Missing(MissingInputs),
    /// A sentence for each template that can no longer be rendered. It replaces the last such list.
    StaleTemplates(Vec<String>),
    /// Every hook has started.
    Ready,
    Changed(Changes),
    /// A hook has failed, and the others have been dropped.
    Failed(HookError),
    /// The running task must be stopped as failed, for this reason.
    Abort(String),
}

/// The circumstances in which a task's hooks run.
#[derive(Debug, Clone, Copy, Default)]
pub struct HookOptions {
    /// Whether an earlier agent has started the task.
    pub is_running: bool,
    /// Whether templates are rendered again even if their files are there.
    pub rerenders: bool,
    /// Since when the allocation has waited for inputs, if it did so under an earlier agent.
    pub parked_since: Option<Timestamp>,
}

/// What a [`TaskHook`] is given.
pub struct TaskContext {
    pub task: TaskRef,
    /// The task's environment from before its hooks started. Its directories exist.
    pub env: TaskEnv,
    pub options: HookOptions,
    /// Since when the task has waited to start.
    pub waiting_since: Timestamp,
    pub(super) events: mpsc::Sender<HookEvent>,
}

impl TaskContext {
    pub async fn report(&self, event: HookEvent) {
        self.events.send(event).await.ok();
    }

    /// The task's environment with what the hooks have added so far, except for `env` templates.
    pub async fn current_env(&self) -> Result<TaskEnv, EnvError> {
        let task = self.task.clone();
        blocking(move || task.env_without_templates()).await
    }
}
