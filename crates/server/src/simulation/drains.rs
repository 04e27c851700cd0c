//! Drains under faults, and what must hold of them at every step.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::alloc::progress::AllocStatus;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::JobKind;
use drover_model::node::Node;
use drover_model::node::drain::{DrainDeadline, DrainSpec, DrainStage};
use drover_model::{EvalId, NodeId};
use drover_state::{Command, DrainAction, DrainCommand, State};

use super::checker::JobSpec;
use super::world::{SKEW_MAX, World};

/// Drains in this rack get no deadline, so every allocation that leaves it has been migrated.
const NO_DEADLINE_RACK: &str = "r0";

fn has_no_deadline(node: &Node) -> bool {
    node.info.meta["rack"] == NO_DEADLINE_RACK
}

pub(super) fn command(node: NodeId, order: DrainAction) -> Command {
    Command::Drain(DrainCommand { node, action: order, accessor: None, meta: BTreeMap::new() })
}

pub(super) fn start(node: NodeId, deadline: DrainDeadline) -> Command {
    command(node, DrainAction::Start(DrainSpec { deadline, ignore_system: false, move_volumes: false }))
}

pub(super) fn cancel(node: NodeId) -> Command {
    command(node, DrainAction::Cancel { make_eligible: true })
}

/// Drains a node, or lets one that was drained take work again.
pub(super) fn random_command(state: &State, random: &mut fastrand::Rng) -> Option<Command> {
    let node = random.choice(state.nodes(..).collect::<Vec<_>>())?;
    let deadline = any_deadline(node, random);
    Some(if node.eligible { start(node.id(), deadline) } else { cancel(node.id()) })
}

pub(super) fn any_deadline(node: &Node, random: &mut fastrand::Rng) -> DrainDeadline {
    let deadline = random.choice([DrainDeadline::Now, DrainDeadline::After(Duration::from_secs(3))]);
    deadline.filter(|_| !has_no_deadline(node)).unwrap_or(DrainDeadline::Never)
}

/// Checks that no service is stopped without a placed replacement, and that no more are down than `migrate` allows.
pub(super) fn check(state: &State) {
    let was_moved = |alloc: &&Alloc| {
        alloc.stop == Some(StopCause::Drained)
            && state.version(alloc.revision).is_some_and(|version| version.job.kind == JobKind::Service)
            && state.node(alloc.node).is_some_and(|node| has_no_deadline(node))
    };
    for (key, record) in state.jobs() {
        let mut down = 0;
        for moved in state.allocs_of_job(key).map(|alloc| &**alloc).filter(was_moved) {
            let next = moved.next.unwrap_or_else(|| panic!("a drain stopped {} with no replacement", moved.name()));
            let is_starting = |next: &Alloc| next.is_live() && next.progress.status == AllocStatus::Pending;
            down += u32::from(moved.has_started() && state.alloc(next).is_some_and(|next| is_starting(next)));
        }
        assert!(down <= record.job().groups[0].migrate.max_parallel, "drains have {down} copies of {key} down at once");
    }
}

impl World {
    /// Lets every node take work again.
    pub(super) fn end_drains(&mut self) {
        // Servers that have only just started have not read their logs yet.
        let state = self.ask_leader(|server| async move { server.read().await });
        for node in state.nodes(..) {
            self.write(&cancel(node.id()));
        }
    }
}

#[test]
fn a_drain_keeps_its_pace_and_its_deadline_through_changes_of_leader() {
    let mut world = World::cluster(3, 3, 4);
    let tied = JobSpec { rack: Some("r1"), distinct: true, ..JobSpec::service("tied", 2) };
    for (eval, order) in (1..).zip([JobSpec::service("web", 8), tied]) {
        let eval = EvalId::from_bits(eval);
        world.write(&Command::RegisterJob { job: order.job(), source: None, expected: None, eval });
    }
    world.settle();
    let state = world.state();
    let (without_deadline, others): (Vec<_>, Vec<_>) = state.nodes(..).partition(|node| has_no_deadline(node));
    let running = |world: &World, job: &str| {
        let runs = |alloc: &Alloc| *alloc.job.id == *job && alloc.is_live() && alloc.has_started();
        world.state().allocs(..).filter(|alloc| runs(alloc)).count()
    };
    let is_complete = |world: &World, node: &Node| {
        world
            .state()
            .node(node.id())
            .and_then(|node| node.drain.clone())
            .is_some_and(|drain| drain.stage == DrainStage::Complete)
    };
    let change_leader = |world: &mut World| {
        let leader = world.leader().unwrap();
        world.kill(leader);
        world.until("another leads", |world| world.leader().is_some());
        world.boot(leader);
    };

    for node in &without_deadline {
        world.write(&start(node.id(), DrainDeadline::Never));
    }
    change_leader(&mut world);
    world.until("the rack is empty", |world| {
        assert!(running(world, "web") >= 7);
        without_deadline.iter().all(|node| is_complete(world, node))
    });

    let asked = world.now;
    world.write(&start(others[0].id(), DrainDeadline::After(Duration::from_secs(20))));
    change_leader(&mut world);
    world.until("the deadline stops the copy that has nowhere to go", |world| running(world, "tied") < 2);
    assert!(world.now - asked >= Duration::from_secs(20) - SKEW_MAX);
    world.until("the drain ends", |world| is_complete(world, others[0]));
    world.end_drains();
    world.settle();
}
