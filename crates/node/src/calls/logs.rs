//! `alloc logs`: waits for a task to start, and then streams its files or its unit's journal.

use drover_hooks::TaskRef;
use drover_model::alloc::progress::{Progress, TaskPhase, TaskState};
use drover_protocol::call::{CallError, Output, Reply, Start};
use tokio::sync::watch;

use super::inotify::FileWatcher;
use super::journal;
use super::read::LogFiles;
use super::reply::{CallResult, Replies};

pub(super) struct LogRequest {
    pub task: TaskRef,
    pub stream: Output,
    pub start: Start,
    /// Whether to wait for the task to start, and go on until it is dead.
    pub follow: bool,
}

/// One task's state, out of its allocation's progress.
struct TaskProgress<'a> {
    progress: watch::Receiver<Progress>,
    task: &'a str,
}

impl TaskProgress<'_> {
    fn is(&self, test: fn(&TaskState) -> bool) -> bool {
        self.progress.borrow().tasks.iter().any(|state| *state.name == *self.task && test(state))
    }

    async fn wait_until(&mut self, test: fn(&TaskState) -> bool) {
        let holds = |progress: &Progress| progress.tasks.iter().any(|state| *state.name == *self.task && test(state));
        self.progress.wait_for(holds).await.ok();
    }
}

fn has_started(state: &TaskState) -> bool {
    state.started.is_some()
}

fn is_dead(state: &TaskState) -> bool {
    state.phase == TaskPhase::Dead
}

pub(super) async fn send(
    LogRequest { task, stream, mut start, follow }: LogRequest,
    progress: watch::Receiver<Progress>,
    watcher: &FileWatcher,
    replies: &mut Replies,
) -> CallResult {
    let name = &*task.name;
    if task.spec().is_some_and(|spec| spec.logs.disabled) {
        return Err(CallError::NotFound(format!("task {name:?} has its logs disabled")).into());
    }
    let mut state = TaskProgress { progress, task: name };
    let waits_for_start = !state.is(has_started);
    if waits_for_start {
        if !follow || state.is(is_dead) {
            return Err(CallError::NotFound(format!("task {name:?} has not started, so it has no logs")).into());
        }
        // All that the task writes is new to this caller, even to one who starts at the end.
        if matches!(start, Start::FromEnd(_)) {
            start = Start::FromStart(0);
        }
        // The wait may be far longer than a caller waits for a first reply.
        replies.send(&Reply::Opened).await?;
        state.wait_until(|state| has_started(state) || is_dead(state)).await;
        if !state.is(has_started) {
            return Ok(Reply::Done);
        }
    }
    if task.alloc.job.unit.is_some() {
        state.wait_until(|state| journal::has_unit_status(state) || is_dead(state)).await;
    }
    let loaded_at = journal::loaded_at(&state.progress.borrow());
    if let Some((since, journalctl)) = loaded_at.and_then(|since| Some((since, journal::journalctl(&task)?))) {
        if !waits_for_start {
            replies.send(&Reply::Opened).await?;
        }
        return journal::send_as_log(
            journalctl,
            since,
            stream,
            start,
            follow.then(|| state.wait_until(is_dead)),
            replies,
        )
        .await;
    }
    let suffix = if stream == Output::Stdout { "stdout" } else { "stderr" };
    let files = LogFiles { root: task.alloc.dir().root, stem: format!("{name}.{suffix}") };
    let changes = if follow { Some(files.changes(watcher).await?) } else { None };
    let first = files.open(None, start).await?;
    if !waits_for_start {
        replies.send(&Reply::Opened).await?;
    }
    files.send(first, changes.map(|changes| (changes, state.wait_until(is_dead))), replies).await
}
