//! Answers what users ask of a node: logs, files, commands, signals, restarts, volumes and meta.
//!
//! The servers have checked that the caller may ask.

mod exec;
mod inotify;
mod journal;
mod logs;
mod prefetch;
mod read;
mod reply;
mod stats;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;

use drover_driver::Exec;
use drover_fs::blocking;
use drover_hooks::{AllocRef, ConsulAgent, EnvBuilder, NodeDescription, TaskRef, TrustedNamespaces, send_sticky_disk};
use drover_model::AllocId;
use drover_model::job::Signal;
use drover_protocol::Receiver;
use drover_protocol::call::{Call, CallError, CallResponder, Input, Output, Reply};
use drover_protocol::monitor::LogTap;
use drover_protocol::usage::{AllocDisk, NodeUsage};
use drover_storage::{DiskMeter, ServedPath, VolumeEdit, VolumeTransfers, erase_volume_dir};
use futures_util::FutureExt;
use tokio::sync::{Semaphore, oneshot};

use self::inotify::FileWatcher;
use self::logs::LogRequest;
use self::reply::{CallResult, Interrupted, Replies, until_hung_up};
use crate::alloc_runner::{Request, TaskCommand};
use crate::manager::ManagerHandle;
use crate::services::ServiceRegistry;

/// The most calls that a node serves at once.
const CALLS_MAX: usize = 1024;

pub(crate) struct CallConfig {
    pub manager: ManagerHandle,
    pub node: NodeDescription,
    pub env: Arc<EnvBuilder>,
    pub services: Arc<ServiceRegistry>,
    pub consul: Arc<ConsulAgent>,
    pub alloc_dir: PathBuf,
    pub trusted_namespaces: TrustedNamespaces,
    pub is_exec_disabled: bool,
}

pub(crate) struct CallHandler {
    config: CallConfig,
    permits: Semaphore,
    watcher: FileWatcher,
    transfers: VolumeTransfers,
    meter: DiskMeter,
}

impl CallHandler {
    pub(crate) fn new(config: CallConfig) -> Self {
        Self {
            config,
            permits: Semaphore::new(CALLS_MAX),
            watcher: FileWatcher::default(),
            transfers: VolumeTransfers::default(),
            meter: DiskMeter::default(),
        }
    }

    pub(crate) async fn usage(&self, with_tasks: bool) -> Result<NodeUsage, CallError> {
        let CallConfig { manager, node, alloc_dir, .. } = &self.config;
        Ok(stats::of_node(node.get(), alloc_dir, manager.allocs().await?, with_tasks).await)
    }

    /// Serves one call, until it is answered or the caller hangs up.
    pub(crate) async fn answer(self: Arc<Self>, call: Call, link: CallResponder) {
        let (mut replies, inputs) = link.split();
        let result = match self.permits.try_acquire() {
            Ok(_permit) => catch_panic(self.serve(call, inputs, &mut replies)).await,
            Err(_) => Err(CallError::Failed(format!("the node is serving {CALLS_MAX} requests already")).into()),
        };
        let last = match result {
            Ok(reply) => reply,
            Err(Interrupted::Failed(error)) => Reply::Failed(error),
            Err(Interrupted::HungUp) => return,
        };
        replies.send(&last).await.ok();
    }

    async fn serve(&self, call: Call, inputs: Receiver<Input>, replies: &mut Replies) -> CallResult {
        let CallConfig { manager, node, services, consul, trusted_namespaces, .. } = &self.config;
        match call {
            Call::Logs { alloc, task, stream, start, follow } => {
                let handle = manager.find(alloc).await?;
                let request = LogRequest { task: find_task(&handle.alloc(), &task)?, stream, start, follow };
                until_hung_up(inputs, logs::send(request, handle.progress, &self.watcher, replies)).await
            }
            Call::Journal { alloc, lines, format, follow } => {
                let journalctl = journal::of_unit(&manager.find(alloc).await?)?;
                until_hung_up(inputs, journal::send_entries(journalctl, lines, &format, follow, replies)).await
            }
            Call::Read { alloc, path, start, limit, follow } => {
                let root = self.find(alloc).await?.dir().root;
                let watcher = follow.then_some(&self.watcher);
                until_hung_up(inputs, read::send_file(root, path, start, limit, watcher, replies)).await
            }
            Call::List { alloc, path } => {
                let root = self.find(alloc).await?.dir().root;
                Ok(Reply::Files(blocking(move || ServedPath::new(&root, &path)?.list()).await?))
            }
            Call::Stat { alloc, path } => {
                let root = self.find(alloc).await?.dir().root;
                Ok(Reply::File(blocking(move || ServedPath::new(&root, &path)?.stat()).await?))
            }
            Call::Exec { alloc, task, command, tty } => {
                exec::run(self.prepare_exec(alloc, &task, command).await?, tty, inputs, replies).await
            }
            Call::Signal { alloc, task, signal } => {
                self.send_command(alloc, task, TaskCommand::Signal(parse_signal(&signal)?)).await
            }
            Call::Restart { task: Some(_), all_tasks: true, .. } => {
                Err(CallError::Invalid("restart either one task or all tasks".into()).into())
            }
            Call::Restart { alloc, task, all_tasks, skip_delays } => {
                self.send_command(alloc, task, TaskCommand::Restart { all_tasks, skip_delays }).await
            }
            Call::Stats { alloc } => Ok(Reply::Stats(stats::of_tasks(&self.find(alloc).await?).await)),
            Call::Disk { alloc } => {
                let alloc = self.find(alloc).await?;
                let used_bytes = self.meter.bytes(alloc.id(), alloc.dir().root).await;
                Ok(Reply::Disk(AllocDisk { size: alloc.group().ephemeral_disk.size, used_bytes }))
            }
            Call::Usage { tasks } => Ok(Reply::Usage(self.usage(tasks).await?)),
            Call::Monitor(filter) => until_hung_up(inputs, monitor(LogTap::open(filter), replies)).await,
            Call::Collect { alloc } => Ok(manager.collect(alloc).await.map(|()| Reply::Done)?),
            Call::Ports { alloc } => {
                let probed = drover_hooks::probe_ports(&self.find(alloc).await?).await;
                Ok(Reply::Ports(probed.map_err(|error| CallError::Failed(error.to_string()))?))
            }
            Call::Checks { alloc } => Ok(Reply::Checks(services.latest(self.find(alloc).await?.id()))),
            Call::SendDisk { alloc } => {
                let handle = manager.find(alloc).await?;
                if !handle.has_finished() {
                    return Err(CallError::Failed(format!("allocation {} is still running", alloc.short())).into());
                }
                Ok(send_sticky_disk(handle.alloc().dir(), replies).await?)
            }
            Call::PutVolume { name, volume } => self.edit_volume(VolumeEdit::Put(name, volume)).await,
            Call::RegisterVolume { name, volume, path } => {
                self.edit_volume(VolumeEdit::Register(name, volume, path)).await
            }
            Call::MarkMoved { id, to } => self.edit_volume(VolumeEdit::MarkMoved(id, to)).await,
            Call::DeleteVolume { id } => self.edit_volume(VolumeEdit::Delete(id)).await,
            Call::Volume { id, action } => Ok(self.transfers.serve(&node.get(), id, action, inputs, replies).await?),
            Call::Prefetch(assignment) => {
                until_hung_up(inputs, prefetch::run(&self.config, *assignment, replies)).await
            }
            Call::Consul { queries, namespace } => {
                let is_trusted = namespace.is_some_and(|name| trusted_namespaces.contains(&name));
                Ok(Reply::Answers(consul.query_for_plan(is_trusted, queries).await))
            }
            Call::Meta { changes } => Ok(Reply::Meta(manager.apply_meta(changes).await?)),
        }
    }

    async fn find(&self, alloc: AllocId) -> Result<AllocRef, CallError> {
        Ok(self.config.manager.find(alloc).await?.alloc())
    }

    async fn edit_volume(&self, edit: VolumeEdit) -> CallResult {
        if let Some(dir) = self.config.manager.edit_volume(edit).await? {
            erase_volume_dir(dir).await.map_err(CallError::from)?;
        }
        Ok(Reply::Done)
    }

    async fn prepare_exec(&self, alloc: AllocId, task: &str, command: Vec<String>) -> Result<Exec, CallError> {
        if self.config.is_exec_disabled {
            return Err(CallError::Forbidden("this node's settings have disable_remote_exec".into()));
        }
        let task = find_task(&self.find(alloc).await?, task)?;
        task.exec(command).await.map_err(|error| CallError::Invalid(error.to_string()))
    }

    async fn send_command(&self, alloc: AllocId, task: Option<String>, command: TaskCommand) -> CallResult {
        let handle = self.config.manager.find(alloc).await?;
        if let Some(task) = &task {
            find_task(&handle.alloc(), task)?;
        }
        let (reply, replied) = oneshot::channel();
        handle.requests.send(Request { task, command, reply }).await.ok();
        match replied.await {
            Ok(Ok(())) => Ok(Reply::Done),
            Ok(Err(refusal)) => Err(CallError::Invalid(refusal.to_string()).into()),
            Err(_) => Err(CallError::Invalid(format!("allocation {} has ended", alloc.short())).into()),
        }
    }
}

async fn monitor(mut tap: LogTap, replies: &mut Replies) -> CallResult {
    replies.send(&Reply::Opened).await?;
    loop {
        replies.send(&Reply::Output(Output::Stderr, tap.next().await.into())).await?;
    }
}

fn find_task(alloc: &AllocRef, name: &str) -> Result<TaskRef, CallError> {
    if alloc.group().task(name).is_some() {
        return Ok(alloc.task(name));
    }
    let names: Vec<_> = alloc.group().tasks.iter().map(|task| &*task.name).collect();
    Err(CallError::Invalid(format!("the allocation has no task {name:?}, only {}", names.join(", "))))
}

/// Takes a name in any letter case, with or without `SIG`. As in Nomad, none means `SIGKILL`.
fn parse_signal(text: &str) -> Result<Signal, CallError> {
    let name = text.trim().to_ascii_uppercase();
    let name = if name.is_empty() { "KILL" } else { name.trim_start_matches("SIG") };
    let unknown =
        |_| CallError::Invalid(format!("{text:?} is not a signal: expected a name such as SIGHUP or SIGTERM"));
    format!("SIG{name}").parse().map_err(unknown)
}

/// Keeps a panic to its one call. Anywhere else in a node, a panic ends the agent.
async fn catch_panic(serving: impl Future<Output = CallResult>) -> CallResult {
    AssertUnwindSafe(serving).catch_unwind().await.unwrap_or_else(|_| {
        Err(CallError::Failed("drover failed on this request, which is a bug: the node's log says where".into()).into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_costs_one_call_even_on_another_thread() {
        let result = catch_panic(async { Ok(blocking(|| -> Reply { panic!("a bug") }).await) }).await;
        assert!(matches!(result, Err(Interrupted::Failed(CallError::Failed(_)))));
    }
}
