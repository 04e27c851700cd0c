//! The leader's scheduler: observes every change, queues the jobs that it affects, and plans them in order.

use std::collections::BTreeSet;
use std::mem::take;

use drover_model::alloc::Alloc;
use drover_model::job::JobKind;
use drover_model::node::Node;
use drover_model::plan::Plan;
use drover_model::prefetch::Prefetch;
use drover_model::{Index, JobKey, NodeId, Timestamp, VolumeId};
use drover_state::{Change, Command, JobRecord, State};

use crate::cluster::{Cluster, QueueRank, Slot, starts_phase};
use crate::fault::blame;
use crate::ids::SeededIds;
use crate::launcher::Launcher;
use crate::pass::{PassResult, pass};
use crate::peers::named;
use crate::place::Pace;
use crate::queue::{BlockedJobs, EvalQueue, Quarantine, RequeuePolicy, ResumeQueue, VolumeWaiters};
use crate::reconcile::JobContext;

/// Produces the leader's plans and launches. The same seed, commands and times always give the same plans.
pub struct Scheduler {
    cluster: Cluster,
    ids: SeededIds,
    queue: EvalQueue,
    blocked: BlockedJobs,
    volume_waiters: VolumeWaiters,
    resume_queue: ResumeQueue,
    launcher: Launcher,
    system_jobs: BTreeSet<JobKey>,
    /// The jobs that have prefetches. They need another node if theirs goes down or is drained.
    prefetching: BTreeSet<JobKey>,
    /// The active reservation as of the last [`Self::process_changes`].
    reservation: Option<(QueueRank, NodeId)>,
    pending: PendingChanges,
    paused: bool,
    /// The jobs to skip until they change.
    quarantined: BTreeSet<JobKey>,
    planning_since: PlanningStart,
    passes: u64,
}

/// When planning began, or was last unpaused. Deployments from before then get time for their nodes to report.
#[derive(Clone, Copy)]
struct PlanningStart {
    index: Index,
    /// The time of the first pass, once there has been one.
    at: Option<Timestamp>,
}

/// Changes since the last plan, collected so that a burst is processed once.
#[derive(Default)]
struct PendingChanges {
    freed: BTreeSet<Slot>,
    changed: BTreeSet<Slot>,
    /// The jobs that arrived on or left some node. They are tracked only while some job has a peer rule.
    arrived: BTreeSet<JobKey>,
    departed: BTreeSet<JobKey>,
}

impl Scheduler {
    /// Builds the indexes and queues every job. Schedulers with different seeds never make the same id.
    pub fn new(state: &State, seed: u64) -> Self {
        Self::with_quarantine(state, seed, &Quarantine::default())
    }

    /// Like [`Self::new`], but each job in `quarantine` is skipped until a [`Change::Job`] for it is observed.
    pub fn with_quarantine(state: &State, seed: u64, quarantine: &Quarantine) -> Self {
        let mut scheduler = Self {
            cluster: Cluster::new(state),
            ids: SeededIds::new(seed, state.index()),
            queue: EvalQueue::default(),
            blocked: BlockedJobs::default(),
            volume_waiters: VolumeWaiters::default(),
            resume_queue: ResumeQueue::default(),
            launcher: Launcher::default(),
            system_jobs: BTreeSet::new(),
            prefetching: BTreeSet::new(),
            reservation: None,
            pending: PendingChanges::default(),
            paused: state.scheduler_config().paused,
            planning_since: PlanningStart { index: state.index(), at: None },
            quarantined: quarantine.jobs().cloned().collect(),
            passes: 0,
        };
        for (job, record) in state.jobs() {
            blame(job, || scheduler.load_job(state, job, record));
        }
        scheduler.launcher.find_purged_runs(state);
        scheduler
    }

    fn load_job(&mut self, state: &State, job: &JobKey, record: &JobRecord) {
        if !self.quarantined.contains(job) {
            self.job_changed(state, job);
            self.launcher.update(state, job);
            return;
        }
        // The job cannot use a reserved node, so it must not keep other jobs off one.
        self.cluster.reservations.update(job, None);
        // A child that has started still counts against its parent's limits.
        if record.gate.is_none() && record.launches.is_none() {
            self.launcher.update(state, job);
        }
    }

    /// Updates the scheduler for one command's `changes`. The caller must pass every command, the plans included.
    pub fn observe(&mut self, state: &State, changes: &[Change]) {
        for change in changes {
            match change {
                Change::Job(job) => blame(job, || self.observe_change(state, change)),
                _ => self.observe_change(state, change),
            }
        }
    }

    fn observe_change(&mut self, state: &State, change: &Change) {
        if let Change::Job(job) = change {
            self.quarantined.remove(job);
            // Jobs that the old version's `away_from` rules excluded may be placeable now.
            self.wake_excluded(state, job);
        }
        if let Change::Deployment { after: Some(deployment), .. } = change
            && starts_phase(change)
        {
            self.wake_excluded(state, &deployment.job);
        }
        self.cluster.observe(state, change);
        self.launcher.observe(state, change);
        match change {
            Change::Job(job) => {
                self.job_changed(state, job);
                self.wake_excluded(state, job);
            }
            Change::Alloc { before: None, after: Some(alloc) } => self.alloc_placed(state, alloc),
            Change::Alloc { before: Some(before), after: Some(after) } => self.alloc_changed(state, before, after),
            Change::Alloc { after: None, .. } | Change::Deployment { .. } | Change::Ended(_) | Change::Violation(_) => {
            }
            Change::PrefetchesOrdered(job) => {
                self.track_prefetches(state, job);
                // A plan has found no other node to try, so the next pass can fail the deployment.
                if let Some(record) =
                    state.job(job).filter(|job| job.backlog.prefetches.iter().any(Prefetch::is_refused))
                {
                    self.queue.add_for_report(state, job, record.modified.at);
                }
            }
            Change::PrefetchReported(job) => {
                if let Some(record) = state.job(job) {
                    self.queue.add_for_report(state, job, record.modified.at);
                }
            }
            Change::Node { before, after } => self.node_changed(state, before.as_deref(), after.as_deref()),
            Change::Volume(volume) => self.wake_volume_waiters(state, &volume.name),
            Change::SchedulerConfig => {
                if self.paused {
                    self.planning_since = PlanningStart { index: state.index(), at: None };
                }
                self.paused = state.scheduler_config().paused;
                let blocked = state.jobs().filter(|(job, _)| self.blocked.contains(job));
                for (job, _) in blocked {
                    self.queue.add(state, job);
                }
            }
        }
    }

    /// The next launch or release, or else the next plan.
    pub fn next_command(&mut self, state: &State, now: Timestamp) -> Option<Command> {
        self.launcher.next(state, now, &mut self.ids).or_else(|| self.next_plan(state, now).map(Command::Plan))
    }

    /// The next plan, if any is needed. The caller must apply and observe it before calling this again.
    pub fn next_plan(&mut self, state: &State, now: Timestamp) -> Option<Plan> {
        self.process_changes(state);
        if self.paused {
            return None;
        }
        self.planning_since.at.get_or_insert(now);
        self.queue.fire_due(state, now);
        for job in &self.resume_queue.take_due(now) {
            self.queue.add(state, job);
        }
        loop {
            let rank = self.next_job()?;
            if let Some(plan) = blame(&rank.job, || self.plan(state, &rank, now)) {
                self.launcher.mark_dirty(&plan.job);
                return Some(plan);
            }
        }
    }

    /// When to ask for a plan again, even if nothing has changed by then.
    pub fn next_wake(&self) -> Option<Timestamp> {
        let planning = self.queue.next_timer().into_iter().chain(self.resume_queue.due_at()).filter(|_| !self.paused);
        planning.chain(self.launcher.next_wake()).min()
    }

    /// How many passes have been run. They are where the scheduler's time goes.
    pub fn passes(&self) -> u64 {
        self.passes
    }

    fn next_job(&mut self) -> Option<QueueRank> {
        let due = self.queue.next_due();
        let follower = self.queue.next_follower().cloned();
        follower.or_else(|| self.blocked.next_unblocked(&self.cluster, due)).or_else(|| due.cloned())
    }

    fn plan(&mut self, state: &State, rank: &QueueRank, now: Timestamp) -> Option<Plan> {
        let job = &rank.job;
        self.passes += 1;
        self.queue.remove(rank);
        self.blocked.leave(job);
        if self.quarantined.contains(job) {
            return None;
        }
        let mut ctx = JobContext::new(state, job, now)?;
        let PlanningStart { index, at } = self.planning_since;
        ctx.leader_since = at.filter(|_| ctx.deployment().is_some_and(|deployment| deployment.created.index <= index));
        let PassResult { plan, mut requeue, blocked_on } = pass(&ctx, &mut self.cluster, &mut self.ids, Pace::Rolling);
        // Batch jobs are not throttled: the capacity that they free would sit idle meanwhile.
        if !ctx.record.job().kind.is_batch() {
            requeue.throttle(now, ctx.allocs.values().map(Vec::len).sum());
        }
        self.queue.set_requeue(job, requeue);
        if !blocked_on.is_empty() {
            self.volume_waiters.add(job, ctx.record.job());
        }
        self.blocked.join(&QueueRank::of(job, ctx.record), blocked_on);
        if plan.as_ref().is_some_and(|plan| plan.backlog.is_none() || requeue.at.is_some_and(|at| at <= now)) {
            self.queue.add(state, job);
        }
        plan
    }

    fn track_prefetches(&mut self, state: &State, job: &JobKey) {
        if state.job(job).is_some_and(|record| !record.backlog.prefetches.is_empty()) {
            self.prefetching.insert(job.clone());
        } else {
            self.prefetching.remove(job);
        }
    }

    fn job_changed(&mut self, state: &State, job: &JobKey) {
        self.track_prefetches(state, job);
        self.blocked.leave(job);
        self.queue.add(state, job);
        let record = state.job(job);
        if record.is_some_and(|record| {
            record.job().kind.is_system() && !record.current.stopped && !record.current.is_parent()
        }) {
            self.system_jobs.insert(job.clone());
        } else {
            self.system_jobs.remove(job);
        }
        if record.is_none() {
            self.volume_waiters.remove(job);
            self.queue.set_requeue(job, RequeuePolicy::default());
            self.note_departure(job);
        }
    }

    fn alloc_placed(&mut self, state: &State, alloc: &Alloc) {
        if !self.cluster.peers.is_empty() {
            self.pending.arrived.insert(alloc.job.clone());
        }
        self.recheck_reservation_of(state, alloc.node);
    }

    /// Most changes are reports that an allocation has started or succeeded, so those must be cheap.
    fn alloc_changed(&mut self, state: &State, before: &Alloc, after: &Alloc) {
        let left = before.is_live() && !after.is_live();
        let ended = after.has_ended() && before.progress.status != after.progress.status;
        // An in-place update may lower the priority, which can unblock a job that preempts.
        let parked = after.is_parked() && before.parking != after.parking;
        if (left || parked || before.revision != after.revision) && !self.blocked.is_empty() {
            self.pending.freed.extend(self.cluster.slot(after.node));
        }
        // An in-place update may drop an `away_from` rule.
        if left || ended || before.revision != after.revision {
            self.note_departure(&after.job);
        }
        let job = &after.job;
        let confirmed = before.unconfirmed && !after.unconfirmed;
        if ended || confirmed {
            self.wake_volume_waiters_of(state, after);
        }
        self.queue.note_report(job, after.modified.at);
        if after.is_resumable() && !before.is_resumable() {
            return self.resume_queue.add(job, after.modified.at);
        }
        if self.needs_pass(state, before, after, left || ended) {
            self.queue.add_for_report(state, job, after.modified.at);
        }
    }

    /// Whether an allocation's change can alter its own job's plan. `has_gone` says whether it has stopped or ended.
    fn needs_pass(&self, state: &State, before: &Alloc, after: &Alloc, has_gone: bool) -> bool {
        let job = &after.job;
        let start_blocker_changed = before.progress.blocker != after.progress.blocker;
        let is_newly_blocked = start_blocker_changed && after.progress.blocker.is_some();
        let always_matters = is_newly_blocked
            || before.unconfirmed != after.unconfirmed
            || before.progress.restart_turn != after.progress.restart_turn;
        if always_matters || self.queue.awaits_reports(job) {
            return true;
        }
        let no_longer_resumable = before.is_resumable() && !after.is_resumable();
        let changes_backlog = has_gone || start_blocker_changed || no_longer_resumable;
        if changes_backlog && self.blocked.contains(job) {
            return true;
        }
        // A system job under a `distinct_*` limit may now be able to use another node.
        has_gone && state.job(job).is_some_and(|record| record.unplanned || record.job().kind == JobKind::System)
    }

    fn node_changed(&mut self, state: &State, before: Option<&Node>, after: Option<&Node>) {
        let Some(id) = before.or(after).map(Node::id) else { return };
        self.pending.changed.extend(self.cluster.slot(id));
        let is_last = |alloc: &Alloc| alloc.next.is_none() && !alloc.has_succeeded();
        let has_data = |alloc: &Alloc| alloc.unconfirmed || state.claim_held_by(alloc.id).is_some();
        let of_concern = state.allocs_on_node(id).filter(|alloc| alloc.is_live() || is_last(alloc) || has_data(alloc));
        for alloc in of_concern {
            self.queue.add(state, &alloc.job);
        }
        let prefetches_there = |record: &JobRecord| record.backlog.prefetches.iter().any(|each| each.node == id);
        for job in self.prefetching.iter().filter(|job| state.job(job).is_some_and(|record| prefetches_there(record))) {
            self.queue.add(state, job);
        }
        // How long an unconfirmed writer keeps other jobs off its volumes depends on its node's status.
        for alloc in state.allocs_on_node(id).filter(|alloc| alloc.unconfirmed) {
            self.wake_volume_waiters_of(state, alloc);
        }
        self.recheck_reservation_of(state, id);
    }

    /// The local volumes of the nodes that are drained with `-move-volumes`.
    fn volumes_on_draining_nodes(&self, state: &State) -> Vec<VolumeId> {
        let draining = self.cluster.drains.iter().filter(|(_, drain)| drain.spec.move_volumes);
        let nodes = draining.filter_map(|(&id, _)| state.node(id));
        let local = nodes.flat_map(|node| {
            node.info.volumes.iter().filter(|(_, volume)| volume.sharing.is_none()).map(move |entry| (node, entry))
        });
        local.map(|(node, (name, host_volume))| host_volume.id(node.id(), name)).collect()
    }

    /// Wakes the jobs that wait for a volume which `alloc` writes to.
    fn wake_volume_waiters_of(&mut self, state: &State, alloc: &Alloc) {
        for volume in alloc.volumes.iter().filter(|used| used.writes).filter_map(|used| state.volume(used.volume)) {
            self.wake_volume_waiters(state, &volume.name);
        }
    }

    fn wake_volume_waiters(&mut self, state: &State, volume: &str) {
        for job in self.volume_waiters.take(volume) {
            self.queue.add(state, &job);
        }
    }

    fn note_departure(&mut self, job: &JobKey) {
        if !self.cluster.peers.is_empty() {
            self.pending.departed.insert(job.clone());
        }
    }

    /// If `node` is reserved, queues the job that reserved it, to check that the reservation is still useful.
    fn recheck_reservation_of(&mut self, state: &State, node: NodeId) {
        if let Some((holder, _)) = self.cluster.reservations.active().filter(|&(_, reserved)| reserved == node) {
            self.queue.add(state, &holder.job);
        }
    }

    fn process_changes(&mut self, state: &State) {
        let PendingChanges { mut freed, changed, arrived, departed } = take(&mut self.pending);
        let reservation = self.cluster.reservations.active().map(|(holder, node)| (holder.clone(), node));
        if reservation != self.reservation {
            freed.extend(self.reservation.take().and_then(|(_, node)| self.cluster.slot(node)));
            // An inactive reservation is not kept up to date, so check the one that has just become active.
            for (holder, _) in reservation.iter() {
                self.queue.add(state, &holder.job);
            }
            self.reservation = reservation;
        }
        if !freed.is_empty() || !changed.is_empty() {
            self.blocked.offer(&self.cluster, &freed, &changed);
            // Any of these nodes may be a target for a draining node's volumes.
            for volume in self.volumes_on_draining_nodes(state) {
                for claim in state.claims_on(volume) {
                    self.queue.add(state, &claim.owner.job);
                }
            }
        }
        if !changed.is_empty() {
            for job in &self.system_jobs {
                self.queue.add(state, job);
            }
        }
        for job in arrived.union(&departed) {
            self.wake_peers(state, job, departed.contains(job), arrived.contains(job));
        }
    }

    /// Queues the jobs whose peer rules depend on where `job` runs.
    fn wake_peers(&mut self, state: &State, job: &JobKey, departed: bool, arrived: bool) {
        let peers = &self.cluster.peers;
        for follower in peers.beside.naming(job) {
            if arrived { self.queue.add_follower(state, follower) } else { self.queue.add(state, follower) }
        }
        for other in peers.earlier.naming(job) {
            self.queue.add(state, other);
        }
        for (replaced, _) in peers.replaces.links_of(job).iter().flat_map(|link| named(state, job, &link.peer)) {
            self.queue.add(state, replaced);
        }
        // An arrival unblocks no `away_from` job, but it leaves a system job one node fewer to run on.
        let has_work_left = |other: &JobKey| self.blocked.contains(other) || self.queue.awaits_reports(other);
        let may_be_unblocked = |other: &JobKey| departed && has_work_left(other);
        let is_affected = |other: &&JobKey| self.system_jobs.contains(*other) || may_be_unblocked(other);
        if departed || !self.system_jobs.is_empty() {
            let others = peers.away_from.naming(job).into_iter().chain(peers.excluded_jobs(state, job));
            let others: Vec<_> = others.filter(is_affected).collect();
            for other in others {
                self.queue.add(state, other);
            }
        }
    }

    /// Queues the blocked jobs and system jobs that the `away_from` rules of `job` name.
    fn wake_excluded(&mut self, state: &State, job: &JobKey) {
        let is_affected = |other: &&JobKey| self.system_jobs.contains(*other) || self.blocked.contains(other);
        for other in self.cluster.peers.excluded_jobs(state, job).filter(is_affected) {
            self.queue.add(state, other);
        }
    }
}
