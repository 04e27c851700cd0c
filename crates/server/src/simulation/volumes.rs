//! Jobs that keep data, what an operator does to them in a storm, and what must hold of them afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::StopCause;
use drover_model::alloc::progress::AllocStatus;
use drover_model::node::drain::{DrainDeadline, DrainSpec};
use drover_model::plan::{MoveOrder, Preemption, SchedulerConfig};
use drover_model::volume::{HostVolume, MoveStage, Sharing, VolumeStatus};
use drover_model::{EvalId, Job, JobKey, MoveId, VolumeId};
use drover_protocol::call::Call;
use drover_state::{Command, DrainAction, State, Transfer, VolumeCommand};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};
use serde_json::json;
use tokio::task::JoinHandle;

use super::data_checker::GENERATION;
use super::drains;
use super::steps::SECOND;
use super::world::World;
use crate::{Server, VolumeFiles};

const SINGLE_WRITER: Option<&str> = Some("single-node-single-writer");
const MULTI_WRITER: Option<&str> = Some("single-node-multi-writer");

/// The events that the storms must cause between them, or their checks would prove little.
pub(super) const EVENTS: [&str; 14] = [
    "a canary",
    "a move during a drain",
    "a move that failed",
    "a move that was canceled",
    "a move that was completed",
    "a preemption",
    "a slow stop",
    "a start on a disk that has moved",
    "a start on a volume that has moved",
    "a start on the same disk",
    "a start on the same volume",
    "a stop for stop_on_client_after",
    "an allocation that was given up unconfirmed",
    "an export",
];

/// What stays the same in every version of a job.
struct JobTemplate {
    name: &'static str,
    count_max: u32,
    source: Option<&'static str>,
    mode: Option<&'static str>,
    per_alloc: bool,
    sticky: bool,
    migrate: bool,
    /// Whether the job is purged after the storm, since it keeps another from running.
    blocks_others: bool,
}

const PLAIN: JobTemplate = JobTemplate {
    name: "",
    count_max: 1,
    source: None,
    mode: None,
    per_alloc: false,
    sticky: false,
    migrate: false,
    blocks_others: false,
};

const JOB_TEMPLATES: [JobTemplate; 11] = [
    JobTemplate { name: "local", count_max: 2, source: Some("local"), ..PLAIN },
    JobTemplate { name: "single", count_max: 2, source: Some("single"), mode: SINGLE_WRITER, ..PLAIN },
    JobTemplate { name: "canary", count_max: 2, source: Some("multi"), mode: MULTI_WRITER, ..PLAIN },
    JobTemplate { name: "shared", source: Some("shared"), ..PLAIN },
    JobTemplate { name: "lease", source: Some("lease"), mode: SINGLE_WRITER, ..PLAIN },
    JobTemplate { name: "rival", source: Some("lease"), mode: SINGLE_WRITER, blocks_others: true, ..PLAIN },
    JobTemplate { name: "parts", count_max: 3, source: Some("part"), per_alloc: true, ..PLAIN },
    JobTemplate { name: "sticky", count_max: 2, sticky: true, ..PLAIN },
    JobTemplate { name: "migrating", count_max: 2, sticky: true, migrate: true, ..PLAIN },
    JobTemplate { name: "both", source: Some("both"), sticky: true, ..PLAIN },
    JobTemplate { name: "urgent", count_max: 3, blocks_others: true, ..PLAIN },
];

/// The latest version of a job that was asked for.
#[derive(Default)]
struct Version {
    generation: u32,
    group: u32,
    release: u32,
    count: u32,
    /// Whether the job has `lost_after` for its disk, or else `stop_on_client_after`.
    has_disconnect: bool,
}

impl JobTemplate {
    fn key(&self) -> JobKey {
        JobKey::new("default", self.name)
    }

    fn job(&self, version: &Version) -> Arc<Job> {
        let is_urgent = self.source.is_none() && !self.sticky;
        let volumes = self.source.map(
            |source| json!({"v": {"Type": "host", "Source": source, "AccessMode": self.mode, "PerAlloc": self.per_alloc}}),
        );
        let setting = if self.sticky { "LostAfter" } else { "StopOnClientAfter" };
        let has_canary = self.mode == MULTI_WRITER;
        let task = json!({
            "Name": "t",
            "Driver": "raw_exec",
            "Config": {"command": "/bin/true", "args": [version.release.to_string()]},
            // All the others fit on one node, as they may have to.
            "Resources": {"MemoryMB": if is_urgent { 1900 } else { 100 }},
            "KillTimeout": 3_000_000_000_u64,
        });
        let group = json!({
            "Name": format!("g{}", version.group),
            "Count": version.count,
            "Volumes": volumes,
            "EphemeralDisk": {"Sticky": self.sticky, "Migrate": self.migrate},
            "Disconnect": version.has_disconnect.then(|| json!({setting: 4_000_000_000_u64})),
            "Update": {"MaxParallel": 2, "MinHealthyTime": 500_000_000, "Canary": u32::from(has_canary), "AutoPromote": has_canary},
            "Migrate": {"MinHealthyTime": 500_000_000},
            "ReschedulePolicy": {"Delay": 5_000_000_000_u64, "DelayFunction": "constant", "Unlimited": true},
            "Tasks": [task],
        });
        let job = json!({
            "ID": self.name,
            "Priority": if is_urgent { 90 } else { 50 },
            "Meta": {"rack": "", "distinct": "false", GENERATION: version.generation.to_string()},
            "TaskGroups": [group],
        });
        Arc::new(Job::from_json(&job).unwrap())
    }
}

type Request = Box<dyn FnOnce(Server) -> BoxFuture<'static, ()>>;

fn write(command: Command) -> Request {
    Box::new(|server| async move { drop(server.write(command).await) }.boxed())
}

/// Does what `volume delete` does to a stale copy.
async fn delete_old_copy(server: Server, id: VolumeId) -> Option<()> {
    let state = server.read().await.ok()?;
    let volume = state.volume(id).filter(|volume| volume.status == VolumeStatus::Stale && volume.is_node_in_sync())?;
    state.check_volume_deletion(id).ok()?;
    if volume.dynamic().is_some() {
        server.call(volume.node()?, Call::DeleteVolume { id }).await.ok()?.recv().await.ok()?;
        let withdrawn = server.until(move |state| state.nodes_offering(id).next().is_none());
        tokio::time::timeout(SECOND * 10, withdrawn).await.ok()?;
    } else {
        VolumeFiles::of(&server, &state, id).ok()?.erase().await.ok()?;
    }
    server.write(Command::Volume(VolumeCommand::Forget(id))).await.ok().map(drop)
}

/// Does what `volume export` does, with a client that hangs up at the end.
async fn export(server: Server, id: VolumeId) -> Option<()> {
    let _lock = server.lock_volume(id, Transfer::Export).await.ok()?;
    let files = VolumeFiles::of(&server, &server.fsm.state(), id).ok()?;
    files.export().await.ok()?.try_for_each(async |_| Ok(())).await.ok()
}

pub(super) struct Operator {
    versions: Vec<Version>,
    /// One request at a time for each subject, so that a job's versions reach the log in order.
    pending: BTreeMap<&'static str, JoinHandle<()>>,
}

impl Operator {
    /// Gives the nodes their volumes, and submits most of the jobs.
    pub(super) fn new(world: &mut World) -> Self {
        for (number, node_state) in world.node_states().enumerate() {
            let mut node_state = node_state.lock();
            let local = ["local", "single", "multi", "both"].map(String::from).into_iter();
            let parts = (number < 2).then(|| format!("part[{}]", number + 1));
            for name in local.chain(parts) {
                let path = node_state.root.join(&name);
                node_state.volumes.insert(name, HostVolume { path, ..HostVolume::default() });
            }
            for name in ["shared", "lease", "part[0]"] {
                let path = Path::new("/filer").join(name);
                let volume = HostVolume { path, sharing: Some(Sharing::Declared), ..HostVolume::default() };
                node_state.volumes.insert(name.into(), volume);
            }
            node_state.changed.notify_one();
        }
        let preemption = Preemption { service: true, ..SchedulerConfig::default().preemption };
        let config = SchedulerConfig { preemption, ..SchedulerConfig::default() };
        world.write(&Command::SetSchedulerConfig { config, expected: None });
        let mut versions = Vec::new();
        for kind in &JOB_TEMPLATES {
            let count = world.random.u32(1..=kind.count_max);
            let version = Version { count, has_disconnect: world.random.bool(), ..Version::default() };
            let eval = EvalId::from_bits(world.random.u128(..));
            if !kind.blocks_others {
                world.write(&Command::RegisterJob { job: kind.job(&version), source: None, expected: None, eval });
            }
            versions.push(version);
        }
        Self { versions, pending: BTreeMap::new() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending.values().all(JoinHandle::is_finished)
    }

    pub(super) fn act(&mut self, world: &mut World) {
        let Some(leader) = world.leader() else { return };
        self.pending.retain(|_, request| !request.is_finished());
        let state = world.state();
        let position = world.random.usize(..JOB_TEMPLATES.len());
        let step = world.random.u8(..24);
        let subject = match step {
            0..12 => JOB_TEMPLATES[position].name,
            12..15 => "old copies",
            _ => ["some", "other", "requests"][position % 3],
        };
        if self.pending.contains_key(subject) {
            return;
        }
        let request = match step {
            0..12 => Some(write(self.change_job(position, &state, &mut world.random))),
            12..15 => any_volume(&state, VolumeStatus::Stale, &mut world.random)
                .map(|id| Box::new(move |server| delete_old_copy(server, id).map(drop).boxed()) as Request),
            15 => any_volume(&state, VolumeStatus::Ready, &mut world.random)
                .map(|id| Box::new(move |server| export(server, id).map(drop).boxed()) as Request),
            16 => {
                Some(Box::new(|server: Server| async move { drop(server.collect_garbage().await) }.boxed()) as Request)
            }
            17 => return crash_a_task(world),
            18..20 => any_drain(&state, &mut world.random).map(write),
            _ => any_move(&state, &mut world.random).map(Command::Volume).map(write),
        };
        self.pending.extend(request.and_then(|request| Some((subject, world.spawn(leader, request)?))));
    }

    fn change_job(&mut self, position: usize, state: &State, random: &mut fastrand::Rng) -> Command {
        let kind = &JOB_TEMPLATES[position];
        let version = &mut self.versions[position];
        let eval = EvalId::from_bits(random.u128(..));
        let is_running = state.job(&kind.key()).is_some_and(|record| !record.current.stopped);
        let change = if is_running { random.u8(..if kind.blocks_others { 3 } else { 11 }) } else { random.u8(7..15) };
        tracing::warn!("change {change} is made to the job {}", kind.name);
        match change {
            0 | 1 => {
                let purge = change == 1;
                version.generation += u32::from(purge);
                return Command::StopJob { job: kind.key(), purge, skip_delays: false, eval };
            }
            2..5 => version.release += 1,
            5..7 => version.group = (version.group + 1) % 3,
            7..9 => version.count = random.u32(0..=kind.count_max),
            9 => version.has_disconnect = !version.has_disconnect,
            _ => {}
        }
        state.submission(kind.job(version), None, None, false, eval)
    }
}

fn any_volume(state: &State, status: VolumeStatus, random: &mut fastrand::Rng) -> Option<VolumeId> {
    random
        .choice(state.volumes(..).filter(|volume| volume.status == status).map(|volume| volume.id).collect::<Vec<_>>())
}

/// Drains a node or ends its drain, and leaves two nodes to take the work.
fn any_drain(state: &State, random: &mut fastrand::Rng) -> Option<Command> {
    let (eligible, drained): (Vec<_>, Vec<_>) = state.nodes(..).partition(|node| node.eligible);
    if drained.len() > random.usize(..2) {
        return Some(drains::cancel(random.choice(drained)?.id()));
    }
    let node = random.choice(eligible)?;
    let spec =
        DrainSpec { deadline: drains::any_deadline(node, random), ignore_system: false, move_volumes: random.bool() };
    Some(drains::command(node.id(), DrainAction::Start(spec)))
}

/// Moves a volume that has been used, or calls a move off.
fn any_move(state: &State, random: &mut fastrand::Rng) -> Option<VolumeCommand> {
    let under_way =
        random.choice(state.volume_moves().filter(|volume_move| volume_move.is_active()).collect::<Vec<_>>());
    if let Some(order) = under_way.filter(|_| random.u8(..3) == 0) {
        return Some(VolumeCommand::CancelMove(order.id));
    }
    let id = MoveId::from_bits(random.u128(..));
    let used = state.volumes(..).filter(|volume| state.allocs_using(volume.id).next().is_some());
    let orders = used.flat_map(|volume| state.nodes(..).map(|node| MoveOrder { id, volume: volume.id, to: node.id() }));
    let possible: Vec<_> = orders.filter(|&order| state.check_move(order).is_ok()).collect();
    random.choice(possible).map(VolumeCommand::StartMove)
}

fn crash_a_task(world: &mut World) {
    let nodes: Vec<_> = world.node_states().cloned().collect();
    let mut node_state = world.random.choice(&nodes).unwrap().lock();
    if let Some(id) = world.random.choice(node_state.running().collect::<Vec<_>>()) {
        node_state.end(id, AllocStatus::Failed);
    }
}

impl World {
    /// Waits for moves and drains to end by themselves, once the faults have stopped.
    pub(super) fn await_transfers_and_drains(&mut self) {
        for kind in JOB_TEMPLATES.iter().filter(|kind| kind.blocks_others) {
            let job = kind.key();
            self.ask_leader(move |server| {
                let eval = EvalId::from_bits(server.random_bits());
                let purge = Command::StopJob { job: job.clone(), purge: true, skip_delays: false, eval };
                let key = job.clone();
                async move {
                    match server.read().await?.job(&key) {
                        Some(_) => server.write(purge).await.map(drop),
                        None => Ok(()),
                    }
                }
            });
        }
        self.until("every node is up", |world| world.state().nodes(..).all(|node| world.state().node_is_up(node.id())));
        // Give every node time to find the leader, and the slowest task time to stop.
        self.run_for(Duration::from_secs(5));
        self.until("no volume is being moved or is locked", |world| world.state().busy_volumes().next().is_none());
        self.until("no drain waits on an empty node", |world| {
            let state = world.state();
            let mut draining = state.nodes(..).filter(|node| node.draining().is_some());
            draining.all(|node| state.allocs_on_node(node.id()).any(|alloc| alloc.is_live()))
        });
    }

    /// The events that the storm has caused, according to the data checker and the servers' history.
    pub(super) fn data_events(&self) -> BTreeMap<&'static str, u32> {
        let mut seen = self.data_checker.lock().seen.clone();
        let mut moves = BTreeMap::new();
        let mut others = BTreeSet::new();
        for state in self.checker.history.values() {
            moves.extend(state.volume_moves().map(|volume_move| (volume_move.id, volume_move.stage.clone())));
            let mut note = |what, id: String| others.insert((what, id));
            for alloc in state.allocs(..) {
                if alloc.unconfirmed {
                    note("an allocation that was given up unconfirmed", alloc.id.to_string());
                } else if matches!(alloc.stop, Some(StopCause::Preempted { .. })) {
                    note("a preemption", alloc.id.to_string());
                }
            }
            for volume in state.busy_volumes().filter(|volume| volume.status == VolumeStatus::Exporting) {
                note("an export", volume.id.to_string());
            }
            let is_drained =
                |node| state.node(node).and_then(|node| node.draining()).is_some_and(|drain| drain.spec.move_volumes);
            for order in
                state.volume_moves().filter(|volume_move| volume_move.is_active() && is_drained(volume_move.from))
            {
                note("a move during a drain", order.id.to_string());
            }
        }
        let endings = moves.into_values().map(|stage| match stage {
            MoveStage::Complete => "a move that was completed",
            MoveStage::Canceled => "a move that was canceled",
            _ => "a move that failed",
        });
        for what in endings.chain(others.into_iter().map(|(what, _)| what)) {
            *seen.entry(what).or_default() += 1;
        }
        seen
    }
}

#[test]
fn a_replacement_that_was_lost_before_it_reported_does_not_start_on_an_empty_disk() {
    let mut world = World::cluster(1, 1, 2);
    let kind = JOB_TEMPLATES.iter().find(|kind| kind.migrate).unwrap();
    let job = kind.job(&Version { count: 1, ..Version::default() });
    let submit = |eval| Command::RegisterJob { job: job.clone(), source: None, expected: None, eval };
    world.write(&submit(EvalId::from_bits(1)));
    world.finish_rollouts();
    let first = world.state().allocs(..).next().unwrap().clone();
    let other = if world.node_states().next().unwrap().lock().allocs.is_empty() { 1 } else { 2 };
    let spec = DrainSpec { deadline: DrainDeadline::Never, ignore_system: false, move_volumes: false };
    world.write(&drains::command(first.node, DrainAction::Start(spec)));
    world.until("the heir is sent to its node", |world| world.state().alloc(first.id).unwrap().has_ended());
    world.host(other).paused = true;
    world.run_for(SECOND * 5);
    world.write(&Command::StopJob { job: kind.key(), purge: false, skip_delays: false, eval: EvalId::from_bits(2) });
    world.until("it is given up", |world| world.state().allocs(..).any(|alloc| alloc.unconfirmed));
    world.host(other).paused = false;
    world.end_drains();
    world.write(&submit(EvalId::from_bits(3)));
    world.finish_rollouts();
}
