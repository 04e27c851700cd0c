//! The two kinds of hook, and the ordered lists that a node runs.

mod alloc;
mod script;
mod task;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use drover_fs::blocking;
use drover_model::AllocId;
use drover_model::alloc::event::TaskEventKind;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use self::alloc::AllocHook;
pub use self::script::run_change_script;
use self::task::{AnyTaskHook, Reconciling};
pub use self::task::{HookEvent, HookOptions, TaskContext, TaskHook};
use crate::description::NodeDescription;
use crate::env::{AllocRef, EnvError, TaskRef};

/// Any hook's own error.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

/// Lists hooks in the order in which they start. They stop in the opposite order.
#[derive(Default)]
pub struct HooksBuilder {
    alloc_hooks: Vec<Box<dyn AllocHook>>,
    task_hooks: Vec<Box<dyn AnyTaskHook>>,
}

impl HooksBuilder {
    pub fn alloc_hook(mut self, hook: impl AllocHook + 'static) -> Self {
        self.alloc_hooks.push(Box::new(hook));
        self
    }

    pub fn task_hook(mut self, hook: impl TaskHook) -> Self {
        self.task_hooks.push(Box::new(hook));
        self
    }

    pub fn build(self) -> Hooks {
        Hooks { lists: Arc::new(self), alloc_locks: Arc::default() }
    }
}

/// A node's hooks. Clones share them.
#[derive(Clone)]
pub struct Hooks {
    lists: Arc<HooksBuilder>,
    /// An allocation's tasks start side by side, and take turns at its hooks.
    alloc_locks: Arc<Mutex<HashMap<AllocId, Arc<tokio::sync::Mutex<()>>>>>,
}

impl Hooks {
    pub fn restore_alloc(&self, alloc: &AllocRef) {
        for hook in &self.lists.alloc_hooks {
            hook.restore(alloc);
        }
    }

    /// Starts the allocation's hooks, and returns their events for the task that is about to start.
    pub async fn start_alloc(&self, alloc: &AllocRef) -> Result<Vec<TaskEventKind>, HookError> {
        let mut events = Vec::new();
        for hook in self.lists.alloc_hooks.iter().filter(|hook| hook.applies(alloc)) {
            let lock = self.alloc_locks.lock().entry(alloc.id()).or_default().clone();
            let _turn = lock.lock().await;
            events.extend(hook.start(alloc).await?);
        }
        Ok(events)
    }

    /// Stops whatever the hooks have set up for allocations other than the `known` ones.
    pub fn reconcile_allocs(&self, known: &BTreeSet<AllocId>) -> impl Future<Output = ()> + use<> {
        let strays: BTreeSet<_> = self.lists.alloc_hooks.iter().flat_map(|hook| hook.reconcile(known)).collect();
        let hooks = self.clone();
        async move {
            join_all(strays.into_iter().map(|id| hooks.stop_alloc(id))).await;
        }
    }

    /// Removes all but the allocation's files, once none of its tasks is left.
    pub async fn stop_alloc(&self, id: AllocId) {
        let lock = self.alloc_locks.lock().remove(&id).unwrap_or_default();
        let _turn = lock.lock().await;
        for hook in self.lists.alloc_hooks.iter().rev() {
            hook.stop(id).await;
        }
    }

    /// Whether the task needs any task hook.
    pub fn apply_to(&self, task: &TaskRef) -> bool {
        self.of_task(task).next().is_some()
    }

    fn of_task<'a>(&'a self, task: &'a TaskRef) -> impl DoubleEndedIterator<Item = &'a dyn AnyTaskHook> {
        let applies = |hook: &&dyn AnyTaskHook| task.spec().is_some_and(|spec| hook.applies(&task.alloc, spec));
        self.lists.task_hooks.iter().map(Box::as_ref).filter(applies)
    }

    pub async fn restore_task(&self, task: &TaskRef) {
        for hook in self.of_task(task).collect::<Vec<_>>() {
            hook.restore(task).await;
        }
    }

    /// Starts the task's hooks in order, reports [`HookEvent::Ready`], and reconciles them until one fails or the future
    /// is dropped.
    pub async fn run_task(self, task: TaskRef, options: HookOptions, events: mpsc::Sender<HookEvent>) {
        let Err(error) = self.start_and_reconcile(task, options, &events).await;
        events.send(HookEvent::Failed(error)).await.ok();
    }

    async fn start_and_reconcile(
        &self,
        task: TaskRef,
        options: HookOptions,
        events: &mpsc::Sender<HookEvent>,
    ) -> Result<Infallible, HookError> {
        for event in self.start_alloc(&task.alloc).await? {
            events.send(HookEvent::Task(event)).await.ok();
        }
        let waiting_since = options.parked_since.unwrap_or_else(|| task.alloc.now());
        let context = blocking({
            let events = events.clone();
            move || {
                let env = task.env_without_templates()?;
                env.make_dirs()?;
                Ok::<_, EnvError>(TaskContext { task, env, options, waiting_since, events })
            }
        });
        let context = context.await?;
        // A later hook may wait for hours, so the earlier ones keep their tokens renewed meanwhile.
        let mut reconciling = FuturesUnordered::new();
        for hook in self.of_task(&context.task).collect::<Vec<_>>() {
            let started = tokio::select! {
                started = hook.start(&context) => started?,
                error = first_error(&mut reconciling) => return Err(error),
            };
            reconciling.push(started);
        }
        context.report(HookEvent::Ready).await;
        Err(first_error(&mut reconciling).await)
    }

    /// Stops the hooks of every task, and forgets the tasks' secrets.
    pub fn stop_tasks(&self, alloc: &AllocRef) {
        for task in alloc.tasks() {
            for hook in self.of_task(&task).rev() {
                hook.stop(&task);
            }
        }
        alloc.clear_task_additions();
    }

    /// Keeps the hooks' attributes in the node's description up to date. Returns if no hook has any.
    pub async fn fingerprint(&self, node: &NodeDescription) {
        let of_allocs = self.lists.alloc_hooks.iter().map(|hook| hook.fingerprint(node));
        join_all(of_allocs.chain(self.lists.task_hooks.iter().map(|hook| hook.fingerprint(node)))).await;
    }
}

async fn first_error(reconciling: &mut FuturesUnordered<Reconciling<'_>>) -> HookError {
    match reconciling.next().await {
        Some(Err(error)) => error,
        None => std::future::pending().await,
    }
}
