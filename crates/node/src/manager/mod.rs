//! The node's main loop: takes assignments, gives each allocation a runner, admits it, and collects it at its end.

mod admit;
mod collect;
mod handle;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use drover_driver::runtime::sleep_or_forever;
use drover_driver::{Driver, TaskKey};
use drover_hooks::{Allocation, NodeDescription};
use drover_model::alloc::StopCause;
use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress};
use drover_model::{AllocId, Index, Timestamp};
use drover_protocol::call::CallError;
use drover_protocol::session::Assignment;
use drover_protocol::uplink::Assigned;
use drover_storage::{VolumeEdit, VolumeStore};
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::handle::Command;
pub(crate) use self::handle::ManagerHandle;
use crate::alloc_runner::{self, Admission, AllocHandle, DesiredState, RunnerConfig};
use crate::lifecycle::AllocLifecycle;
use crate::meta::Meta;
use crate::store::Restored;

struct Entry {
    handle: AllocHandle,
    /// What the runner was last sent.
    desired: DesiredState,
    /// Set once the runner has ended.
    finished: Option<Timestamp>,
    /// Whether the servers no longer know the allocation.
    is_forgotten: bool,
    /// Those who have asked for the allocation to be collected now.
    collection_waiters: Vec<oneshot::Sender<()>>,
}

impl Entry {
    /// Wakes the runner only if the edit changes something.
    fn update(&mut self, edit: impl FnOnce(&mut DesiredState)) {
        let before = self.desired.clone();
        edit(&mut self.desired);
        if self.desired != before {
            self.handle.desired.send_replace(self.desired.clone());
        }
    }

    /// Keeps the first cause.
    fn stop(&mut self, cause: StopCause) {
        self.update(|desired| desired.stop = desired.stop.or(Some(cause)));
    }

    fn awaits_admission(&self) -> bool {
        let DesiredState { admission, is_confirmed, stop, .. } = &self.desired;
        *admission != Admission::Admitted && *is_confirmed && stop.is_none() && self.finished.is_none()
    }
}

/// The result of one of the manager's own tokio tasks.
enum Completion {
    RunnerEnded(AllocId),
    Collected(AllocId),
    DriverListed(Arc<dyn Driver>, Vec<TaskKey>),
    Nothing,
}

pub(crate) struct Manager {
    runners: Arc<RunnerConfig>,
    description: NodeDescription,
    meta: Meta,
    volumes: VolumeStore,
    maps_ports_everywhere: bool,
    allocs: BTreeMap<AllocId, Entry>,
    /// The last reports of collected allocations, until the servers forget them.
    collected: BTreeMap<AllocId, Progress>,
    is_collecting: bool,
    tasks: JoinSet<Completion>,
    has_removed_strays: bool,
    /// The index at which the servers last restored a backup.
    backup_index: Option<Index>,
    /// The allocations with a sticky disk that the servers have lost, as by a restore. Nobody has asked for their data to
    /// be deleted, so each is kept until the next allocation of its index has taken it over.
    orphans: BTreeSet<AllocId>,
    shutdown: Option<Shutdown>,
}

struct Shutdown {
    since: Instant,
    /// Dropped once no allocation runs.
    waiters: Vec<oneshot::Sender<()>>,
}

impl Manager {
    /// Starts a runner for each allocation that an earlier agent left.
    pub(crate) fn new(
        runners: Arc<RunnerConfig>,
        description: NodeDescription,
        meta: Meta,
        volumes: VolumeStore,
        maps_ports_everywhere: bool,
        restored: Restored,
    ) -> Self {
        let mut manager = Self {
            runners,
            description,
            meta,
            volumes,
            maps_ports_everywhere,
            allocs: BTreeMap::new(),
            collected: restored.collected,
            is_collecting: false,
            tasks: JoinSet::new(),
            has_removed_strays: false,
            backup_index: None,
            orphans: BTreeSet::new(),
            shutdown: None,
        };
        for (alloc, lifecycle) in restored.allocs {
            let has_begun = lifecycle.as_ref().is_some_and(AllocLifecycle::has_begun);
            let admission = if has_begun { Admission::Admitted } else { Admission::Undecided };
            manager.add(DesiredState::new(Arc::new(alloc), admission), lifecycle);
        }
        manager
    }

    /// Returns only when the runtime shuts down.
    pub(crate) async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        let mut descriptions = self.description.subscribe();
        loop {
            self.collect_next();
            let wake = [self.admit(), self.advance_shutdown()].into_iter().flatten().min();
            tokio::select! {
                Some(command) = commands.recv() => self.handle_command(command).await,
                // A changed node may meet a rule that blocked an allocation.
                Ok(()) = descriptions.changed() => {}
                Some(joined) = self.tasks.join_next() => match joined.map_err(|error| error.try_into_panic()) {
                    Ok(completion) => self.handle_completion(completion).await,
                    // Going on would leave an allocation without a runner. The restarted agent adopts it.
                    Err(Ok(panic)) => std::panic::resume_unwind(panic),
                    Err(Err(_)) => return,
                },
                () = sleep_or_forever(wake) => {}
            }
        }
    }

    async fn handle_command(&mut self, command: Command) {
        match command {
            Command::Assigned(assigned) => self.handle_assigned(assigned).await,
            Command::Find(id, reply) => drop(reply.send(self.find(id))),
            Command::List(reply) => drop(reply.send(self.allocs.values().map(|entry| entry.handle.clone()).collect())),
            Command::ApplyMeta(changes, reply) => drop(reply.send(self.meta.apply(changes, &self.description).await)),
            Command::EditVolume(edit, reply) => drop(reply.send(self.edit_volume(edit).await)),
            Command::Collect(only, reply) => drop(reply.send(self.request_collection(only))),
            Command::StopAll(waiter) => {
                let begin = || Shutdown { since: Instant::now(), waiters: Vec::new() };
                self.shutdown.get_or_insert_with(begin).waiters.push(waiter);
            }
        }
    }

    /// No allocation can start during the edit, because this loop waits for it.
    async fn edit_volume(&mut self, edit: VolumeEdit) -> Result<Option<PathBuf>, CallError> {
        let running = self.allocs.values().filter(|entry| entry.finished.is_none());
        let running: Vec<_> = running.map(|entry| entry.desired.alloc.clone()).collect();
        let user_of = |name: &str| {
            let user = running.iter().find(|alloc| alloc.volume_requests().any(|request| request.source == name));
            user.map(|alloc| alloc.id())
        };
        let edited = self.volumes.edit(&self.description.get(), edit, user_of).await?;
        self.description.update(|info| info.volumes = edited.volumes);
        Ok(edited.to_erase)
    }

    fn find(&self, id: AllocId) -> Result<AllocHandle, CallError> {
        if let Some(entry) = self.allocs.get(&id) {
            return Ok(entry.handle.clone());
        }
        let why = if self.collected.contains_key(&id) { "has been collected from" } else { "is not on" };
        Err(CallError::NotFound(format!("allocation {} {why} node {}", id.short(), self.description.get().name)))
    }

    fn add(&mut self, desired: DesiredState, lifecycle: Option<AllocLifecycle>) {
        let id = desired.alloc.id();
        let Some((handle, runner)) = alloc_runner::new(self.runners.clone(), desired.clone(), lifecycle) else {
            return tracing::error!("the record of allocation {} does not fit its job", id.short());
        };
        self.runners.heartbeat_stop.track(&handle.alloc());
        let entry = Entry { handle, desired, finished: None, is_forgotten: false, collection_waiters: Vec::new() };
        self.allocs.insert(id, entry);
        self.tasks.spawn(runner.map(move |()| Completion::RunnerEnded(id)));
    }

    async fn handle_assigned(&mut self, Assigned { is_complete: whole, allocs, mut forgotten, restored }: Assigned) {
        if whole {
            let listed: HashSet<_> = allocs.iter().map(|alloc| alloc.id).collect();
            forgotten.extend(self.allocs.keys().chain(self.collected.keys()).filter(|id| !listed.contains(id)));
            self.find_orphans(&forgotten, restored);
            self.remove_strays();
        }
        for assignment in allocs {
            // The servers may have been restored to an earlier state, so a whole list has everything reported again.
            if whole {
                self.repeat_report(assignment.id);
            }
            self.assign(assignment);
        }
        for id in forgotten {
            self.forget(id).await;
        }
        if whole {
            self.runners.heartbeat_stop.count_sync();
        }
    }

    fn repeat_report(&self, alloc: AllocId) {
        let report =
            |progress: &Progress| self.runners.uplink.report(AllocReport { alloc, progress: progress.clone() });
        if let Some(last) = self.collected.get(&alloc) {
            report(last);
        } else if let Some(entry) = self.allocs.get(&alloc) {
            report(&entry.handle.progress.borrow());
        }
    }

    fn assign(&mut self, assignment: Assignment) {
        let Assignment { id, ended, unconfirmed, skips_delays, .. } = assignment;
        let drain_deadline = assignment.drain_time_left.map(|left| self.runners.env.now() + left);
        if self.collected.contains_key(&id) {
            return;
        }
        let stop = assignment.stop.or(ended.then_some(StopCause::NodeLost));
        let Some(mut alloc) = Allocation::from_assignment(assignment) else {
            return tracing::error!("allocation {} names a group that its job does not have", id.short());
        };
        alloc.placement.restored = self.backup_index;
        alloc.placement.previous_allocs.extend(self.orphans_for(&alloc));
        let alloc = Arc::new(alloc);
        match self.allocs.get_mut(&id) {
            Some(entry) => {
                entry.is_forgotten = false;
                if entry.finished.is_none() {
                    self.runners.heartbeat_stop.track(&entry.handle.alloc().updated(alloc.clone()));
                }
                if ended || stop == Some(StopCause::NodeLost) {
                    self.runners.heartbeat_stop.expire(id);
                }
                entry.update(|desired| {
                    desired.is_confirmed = true;
                    desired.stop = desired.stop.or(stop);
                    desired.skips_delays = skips_delays;
                    desired.drain_deadline = drain_deadline;
                    if desired.alloc.placement.parking.resumed != alloc.placement.parking.resumed {
                        // Whatever used its resources while it was parked may not have exited yet.
                        desired.admission = Admission::Undecided;
                    }
                    if desired.alloc != alloc {
                        desired.alloc = alloc;
                    }
                });
            }
            None if unconfirmed => {
                let progress = Progress { status: AllocStatus::Lost, ..Progress::default() };
                self.runners.uplink.report(AllocReport { alloc: id, progress });
            }
            None if ended => {}
            None => {
                let new = DesiredState::new(alloc, Admission::Undecided);
                self.add(DesiredState { is_confirmed: true, stop, skips_delays, drain_deadline, ..new }, None);
            }
        }
    }

    async fn forget(&mut self, id: AllocId) {
        if let Some(entry) = self.allocs.get_mut(&id) {
            entry.is_forgotten = true;
            entry.stop(StopCause::NotNeeded);
        } else if self.collected.remove(&id).is_some()
            && let Err(error) = self.runners.store.forget(id).await
        {
            tracing::warn!("{error}");
        }
    }

    /// Removes what hooks and drivers hold for allocations that the node does not know. There are any only if the node's
    /// own records were lost, so this is done once.
    fn remove_strays(&mut self) {
        if std::mem::replace(&mut self.has_removed_strays, true) {
            return;
        }
        let known = self.allocs.keys().copied().collect();
        self.tasks.spawn(self.runners.hooks.reconcile_allocs(&known).map(|()| Completion::Nothing));
        for driver in self.runners.env.drivers().cloned() {
            self.tasks.spawn(driver.task_keys().map(|keys| Completion::DriverListed(driver, keys)));
        }
    }

    async fn handle_completion(&mut self, completion: Completion) {
        match completion {
            Completion::RunnerEnded(id) => {
                self.runners.heartbeat_stop.release(id);
                if let Some(entry) = self.allocs.get_mut(&id) {
                    let last = entry.handle.progress.borrow().tasks.iter().filter_map(|task| task.finished).max();
                    entry.finished = Some(last.unwrap_or_else(|| entry.handle.alloc().now()));
                }
            }
            Completion::Collected(id) => {
                self.is_collecting = false;
                self.orphans.remove(&id);
                let Some(entry) = self.allocs.remove(&id) else { return };
                self.collected.insert(id, entry.handle.progress.borrow().clone());
                if entry.is_forgotten {
                    self.forget(id).await;
                }
            }
            Completion::DriverListed(driver, keys) => {
                let is_known = |key: &TaskKey| key.alloc().is_some_and(|id| self.allocs.contains_key(&id));
                for key in keys.into_iter().filter(|key| !is_known(key)) {
                    self.tasks.spawn(driver.destroy(&key).map(|()| Completion::Nothing));
                }
            }
            Completion::Nothing => {}
        }
    }
}
