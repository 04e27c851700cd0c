//! Answers what users ask of a node: logs, files, commands, signals, restarts and meta.

mod beneath;
mod changes;
mod exec;
mod journal;
mod read;
mod stats;

use std::os::fd::OwnedFd;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use drover_model::AllocId;
use drover_model::job::{Signal, Task};
use drover_model::progress::{Progress, TaskPhase, TaskState};
use drover_protocol::call::{Call, CallError, CallResponder, Input, Output, Reply, Start};
use drover_protocol::monitor::LogTap;
use drover_protocol::usage::{AllocDisk, NodeUsage};
use drover_protocol::{LinkError, Receiver, Sender};
use futures_util::FutureExt;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::disk::Meter;
use crate::driver::Exec;
use crate::ground::{self, volumes};
use crate::manager::Command;
use crate::runner::{Handle, Request, TaskCommand};
use crate::site::Site;
use beneath::Found;
use changes::Watcher;

/// The most calls that a node serves at once.
const CALLS_MAX: usize = 1024;

type Replies = Sender<Reply>;

/// Why a call ended early.
enum Ended {
    Failed(CallError),
    HungUp,
}

impl From<CallError> for Ended {
    fn from(error: CallError) -> Self {
        Self::Failed(error)
    }
}

impl From<LinkError> for Ended {
    fn from(_: LinkError) -> Self {
        Self::HungUp
    }
}

/// A running node.
#[derive(Clone)]
pub struct Node {
    site: Arc<Site>,
    commands: mpsc::Sender<Command>,
    calls: Arc<Semaphore>,
    watcher: Arc<Watcher>,
    transfers: Arc<ground::transfer::Transfers>,
    meter: Arc<Meter>,
}

impl Node {
    pub(crate) fn new(site: Arc<Site>, commands: mpsc::Sender<Command>) -> Self {
        Self {
            site,
            commands,
            calls: Arc::new(Semaphore::new(CALLS_MAX)),
            watcher: Arc::default(),
            transfers: Arc::default(),
            meter: Arc::default(),
        }
    }

    /// The namespace of the group that has this address in a network of its own.
    pub fn namespace_at(&self, address: std::net::IpAddr) -> Option<String> {
        self.site.ground.namespace_at(address)
    }

    /// Stops every task, starts no more, and returns once all are gone.
    pub async fn stop_all(&self) {
        self.ask(Command::StopAll).await.ok();
    }

    /// What the machine is using, and with `tasks` what each of those is. It takes a quarter of a second.
    pub async fn usage(&self, tasks: bool) -> Result<NodeUsage, CallError> {
        Ok(stats::of_node(&self.site, self.ask(Command::All).await?, tasks).await)
    }

    /// All that the node still has, finished or not. A node that is stopping has none.
    pub(crate) async fn allocs(&self) -> Vec<Handle> {
        self.ask(Command::All).await.unwrap_or_default()
    }

    /// Returns once a finished allocation has been collected, or all that keep no data.
    pub(crate) async fn collect(&self, alloc: Option<AllocId>) -> Result<(), CallError> {
        // Each wait ends when its sender goes, with the allocation.
        futures_util::future::join_all(self.ask(|answer| Command::Collect(alloc, answer)).await??).await;
        Ok(())
    }

    /// Serves one call, until it is answered or the caller hangs up. Whether the caller may ask is not checked here.
    pub async fn answer(&self, call: Call, link: CallResponder) {
        let (mut replies, inputs) = link.split();
        let outcome = match self.calls.try_acquire() {
            Ok(_turn) => contain(self.serve(call, inputs, &mut replies)).await,
            Err(_) => Err(CallError::Failed(format!("the node is serving {CALLS_MAX} requests already")).into()),
        };
        match outcome {
            Ok(last) => drop(replies.send(&last).await),
            Err(Ended::Failed(error)) => drop(replies.send(&Reply::Failed(error)).await),
            Err(Ended::HungUp) => {}
        }
    }

    async fn serve(&self, call: Call, inputs: Receiver<Input>, replies: &mut Replies) -> Result<Reply, Ended> {
        match call {
            Call::Logs { alloc, task, stream, start, follow } => {
                unless_hung_up(inputs, self.logs(alloc, &task, stream, start, follow, replies)).await
            }
            Call::Journal { alloc, lines, format, follow } => {
                let (handle, work) = self.find(alloc).await?;
                let loaded_at = journal::loaded_at(&handle.progress.borrow());
                loaded_at
                    .ok_or_else(|| CallError::NotFound("this is no unit under systemd, so it has no journal".into()))?;
                let journalctl = self.site.units.journalctl(&work.job.id);
                unless_hung_up(inputs, journal::entries(journalctl, (lines, &format, follow), replies)).await
            }
            Call::Read { alloc, path, start, limit, follow } => {
                let root = self.root(alloc).await?;
                let watcher = follow.then_some(&*self.watcher);
                unless_hung_up(inputs, read::file(root, path, start, limit, watcher, replies)).await
            }
            Call::List { alloc, path } => {
                let root = self.root(alloc).await?;
                Ok(Reply::Files(blocking(move || Found::new(&root, &path)?.list()).await?))
            }
            Call::Stat { alloc, path } => {
                let root = self.root(alloc).await?;
                Ok(Reply::File(blocking(move || Found::new(&root, &path)?.stat()).await?))
            }
            Call::Exec { alloc, task, command, tty } => {
                exec::run(self.command(alloc, task, command).await?, tty, inputs, replies).await
            }
            Call::Signal { alloc, task, signal } => {
                Ok(self.wish(alloc, task, TaskCommand::Signal(parse_signal(&signal)?)).await?)
            }
            Call::Restart { task: Some(_), all_tasks: true, .. } => {
                Err(CallError::Invalid("restart either one task or all tasks".into()).into())
            }
            Call::Restart { alloc, task, all_tasks, skip_delays } => {
                Ok(self.wish(alloc, task, TaskCommand::Restart { all_tasks, skip_delays }).await?)
            }
            Call::Stats { alloc } => Ok(Reply::Stats(stats::of_tasks(&self.site, &self.find(alloc).await?.1).await)),
            Call::Disk { alloc } => {
                let size = self.find(alloc).await?.1.group().ephemeral_disk.size;
                let used_bytes = self.meter.bytes(alloc, self.site.folders(alloc).root).await;
                Ok(Reply::Disk(AllocDisk { size, used_bytes }))
            }
            Call::Usage { tasks } => Ok(Reply::Usage(self.usage(tasks).await?)),
            Call::Monitor(wanted) => unless_hung_up(inputs, monitor(LogTap::open(wanted), replies)).await,
            Call::Collect { alloc } => Ok(self.collect(alloc).await.map(|()| Reply::Done)?),
            Call::Checks { alloc } => {
                self.find(alloc).await?;
                Ok(Reply::Checks(self.site.services.latest(alloc)))
            }
            Call::Pack { alloc } => {
                let (handle, _) = self.find(alloc).await?;
                if !handle.progress.borrow().status.is_final() {
                    return Err(CallError::Failed(format!("allocation {} is still running", alloc.short())).into());
                }
                Ok(ground::pack(self.site.folders(alloc), replies).await?)
            }
            Call::PutVolume { name, volume } => Ok(self.edit_volume(volumes::Edit::Put(name, volume)).await?),
            Call::RegisterVolume { name, volume, path } => {
                Ok(self.edit_volume(volumes::Edit::Register(name, volume, path)).await?)
            }
            Call::Volume { id, action } => Ok(self.transfers.serve(&self.site, (id, action), inputs, replies).await?),
            Call::MarkMoved { id, to } => Ok(self.edit_volume(volumes::Edit::MarkMoved(id, to)).await?),
            Call::DeleteVolume { id } => Ok(self.edit_volume(volumes::Edit::Delete(id)).await?),
            Call::Consul { queries, namespace } => {
                Ok(Reply::Answers(crate::inputs::ask_once(&self.site, namespace.as_deref(), queries).await))
            }
            Call::Meta { changes } => Ok(Reply::Meta(self.ask(|answer| Command::Meta(changes, answer)).await??)),
        }
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, CallError> {
        let (answer, answered) = oneshot::channel();
        self.commands.send(command(answer)).await.ok();
        answered.await.map_err(|_| CallError::Failed("the node is stopping".into()))
    }

    async fn edit_volume(&self, edit: volumes::Edit) -> Result<Reply, CallError> {
        if let Some(folder) = self.ask(|answer| Command::Volume(edit, answer)).await?? {
            volumes::erase(folder).await?;
        }
        Ok(Reply::Done)
    }

    async fn find(&self, alloc: AllocId) -> Result<(Handle, Arc<Allocation>), CallError> {
        let handle = self.ask(|answer| Command::Find(alloc, answer)).await??;
        let work = handle.orders.borrow().work.clone();
        Ok((handle, work))
    }

    async fn root(&self, alloc: AllocId) -> Result<std::path::PathBuf, CallError> {
        self.find(alloc).await.map(|_| self.site.folders(alloc).root)
    }

    /// Following waits for the task to start, and ends when it is dead.
    async fn logs(
        &self,
        alloc: AllocId,
        task: &str,
        stream: Output,
        start: Start,
        follow: bool,
        replies: &mut Replies,
    ) -> Result<Reply, Ended> {
        let (Handle { mut progress, .. }, work) = self.find(alloc).await?;
        if named(&work, task)?.logs.disabled {
            return Err(CallError::NotFound(format!("task {task:?} has its logs disabled")).into());
        }
        let has_started = |state: &TaskState| state.started.is_some();
        let is_dead = |state: &TaskState| state.phase == TaskPhase::Dead;
        // What the task writes from here on is wanted, even by a caller who starts at the end.
        let start = match start {
            Start::FromEnd(_) if !holds(&progress.borrow(), task, has_started) => Start::FromStart(0),
            start => start,
        };
        let waits = !holds(&progress.borrow(), task, has_started);
        if waits {
            if !follow || holds(&progress.borrow(), task, is_dead) {
                return Err(CallError::NotFound(format!("task {task:?} has not started, so it has no logs")).into());
            }
            // Said before the wait, which may be far longer than a caller waits for a first reply.
            replies.send(&Reply::Opened).await?;
            until(&mut progress, task, |state| has_started(state) || is_dead(state)).await;
            if !holds(&progress.borrow(), task, has_started) {
                return Ok(Reply::Done);
            }
        }
        if work.job.unit.is_some() {
            until(&mut progress, task, |state| journal::has_status(state) || is_dead(state)).await;
        }
        let loaded_at = journal::loaded_at(&progress.borrow());
        if let Some(since) = loaded_at {
            if !waits {
                replies.send(&Reply::Opened).await?;
            }
            let (journalctl, end) = (self.site.units.journalctl(&work.job.id), until(&mut progress, task, is_dead));
            return journal::log(journalctl, since, (stream, start), follow.then_some(end), replies).await;
        }
        let stream = if stream == Output::Stdout { "stdout" } else { "stderr" };
        let log = read::Log { root: self.site.folders(alloc).root, stem: format!("{task}.{stream}") };
        let changes = if follow { Some(log.changes(&self.watcher).await?) } else { None };
        let first = log.open(None, start).await?;
        if !waits {
            replies.send(&Reply::Opened).await?;
        }
        log.send(first, changes.map(|changes| (changes, until(&mut progress, task, is_dead))), replies).await
    }

    async fn command(&self, alloc: AllocId, task: String, words: Vec<String>) -> Result<Exec, CallError> {
        if self.site.config.tasks.exec_disabled {
            return Err(CallError::Forbidden("this node's settings have disable_remote_exec".into()));
        }
        let (_, work) = self.find(alloc).await?;
        named(&work, &task)?;
        let (site, driver) = (self.site.clone(), self.site.driver(&work, &task).map_err(CallError::Failed)?);
        let setup = blocking(move || site.setup(work, &task)).await.map_err(CallError::Failed)?;
        driver.exec(setup, words).await.map_err(CallError::Invalid)
    }

    async fn wish(&self, alloc: AllocId, task: Option<String>, wish: TaskCommand) -> Result<Reply, CallError> {
        let (handle, work) = self.find(alloc).await?;
        task.as_ref().map(|task| named(&work, task)).transpose()?;
        let (answer, answered) = oneshot::channel();
        handle.requests.send(Request { task, wish, answer }).await.ok();
        let outcome =
            answered.await.map_err(|_| CallError::Invalid(format!("allocation {} has ended", alloc.short())))?;
        outcome.map(|()| Reply::Done).map_err(|refusal| CallError::Invalid(refusal.to_string()))
    }
}

async fn monitor(mut tap: LogTap, replies: &mut Replies) -> Result<Reply, Ended> {
    replies.send(&Reply::Opened).await?;
    loop {
        replies.send(&Reply::Output(Output::Stderr, tap.next().await.into())).await?;
    }
}

fn pollable(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as its holder keeps it.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

fn named<'a>(work: &'a Allocation, task: &str) -> Result<&'a Task, CallError> {
    work.group().task(task).ok_or_else(|| {
        let names: Vec<_> = work.group().tasks.iter().map(|task| &*task.name).collect();
        CallError::Invalid(format!("the allocation has no task {task:?}, only {}", names.join(", ")))
    })
}

/// In any letter case, with or without `SIG`. Nomad takes none to mean `SIGKILL`.
fn parse_signal(text: &str) -> Result<Signal, CallError> {
    let name = text.trim().to_ascii_uppercase();
    let name = if name.is_empty() { "KILL" } else { name.trim_start_matches("SIG") };
    let unknown =
        |_| CallError::Invalid(format!("{text:?} is not a signal: expected a name such as SIGHUP or SIGTERM"));
    format!("SIG{name}").parse().map_err(unknown)
}

fn holds(progress: &Progress, task: &str, test: impl Fn(&TaskState) -> bool) -> bool {
    progress.tasks.iter().any(|state| &*state.name == task && test(state))
}

async fn until(progress: &mut watch::Receiver<Progress>, task: &str, test: impl Fn(&TaskState) -> bool) {
    progress.wait_for(|progress| holds(progress, task, &test)).await.ok();
}

/// Keeps a panic to its one call. Anywhere else in a node, one ends the agent.
async fn contain(serving: impl Future<Output = Result<Reply, Ended>>) -> Result<Reply, Ended> {
    AssertUnwindSafe(serving).catch_unwind().await.unwrap_or_else(|_| {
        Err(CallError::Failed("drover failed on this request, which is a bug: the node's log says where".into()).into())
    })
}

async fn unless_hung_up(
    mut inputs: Receiver<Input>,
    work: impl Future<Output = Result<Reply, Ended>>,
) -> Result<Reply, Ended> {
    tokio::select! {
        outcome = work => outcome,
        () = async { while inputs.recv().await.is_ok() {} } => Err(Ended::HungUp),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_costs_one_call_even_on_another_thread() {
        let outcome = contain(async { Ok(blocking(|| -> Reply { panic!("a bug") }).await) }).await;
        assert!(matches!(outcome, Err(Ended::Failed(CallError::Failed(_)))));
    }
}
