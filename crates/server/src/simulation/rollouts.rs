//! Rollouts under faults, and what must hold of them at every step.

use drover_model::alloc::progress::AllocStatus;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::{AllocHealth, DeploymentPhase};
use drover_model::{DeploymentId, EvalId, JobKey};
use drover_state::{Command, DeploymentCommand, State};

use super::checker::JobSpec;
use super::world::World;

fn command(deployment: DeploymentId, order: drover_state::DeploymentAction, eval: EvalId) -> Command {
    Command::Deployment(DeploymentCommand::Order { deployment, order, eval })
}

/// Pauses, resumes or fails a rollout that is under way.
pub(super) fn random_command(state: &State, random: &mut fastrand::Rng, eval: EvalId) -> Option<Command> {
    use drover_state::DeploymentAction::{Fail, Pause, Resume};
    let deployment =
        random.choice(state.deployments(..).filter(|deployment| deployment.is_active()).collect::<Vec<_>>())?;
    Some(command(deployment.id, random.choice([Pause, Resume, Resume, Fail])?, eval))
}

/// Checks that rollouts take no more healthy allocations down than `update` allows.
///
/// An allocation that is down because of a fault does not count: its node's loss ended its predecessor, not an update.
pub(super) fn check_pace(state: &State) {
    for (key, record) in state.jobs() {
        let live = || state.allocs_of_job(key).filter(|alloc| alloc.is_live() && alloc.next.is_none());
        let starting = live().filter(|alloc| !alloc.is_canary() && alloc.progress.status == AllocStatus::Pending);
        let down = starting.filter(|alloc| took_over_from_a_healthy_one(state, alloc)).count();
        let limit = record.job().groups[0].update.max_parallel as usize;
        assert!(down <= limit, "rollouts have {down} copies of {key} down at once");
    }
}

/// Checks that only canaries run an unpromoted version.
pub(super) fn check_canaries(state: &State) {
    for (key, record) in state.jobs() {
        let live = || state.allocs_of_job(key).filter(|alloc| alloc.is_live() && alloc.next.is_none());
        let deployment = state.deployment_for(record.current.revision());
        if let Some(deployment) =
            deployment.filter(|deployment| deployment.groups.values().any(|group| group.is_canarying()))
        {
            let mut new = live().filter(|alloc| alloc.revision == deployment.revision);
            assert!(new.all(|alloc| alloc.is_canary()), "{key} serves a version that is not promoted");
        }
    }
}

fn took_over_from_a_healthy_one(state: &State, alloc: &Alloc) -> bool {
    let earlier = std::iter::successors(Some(alloc), |alloc| Some(state.alloc(alloc.previous?)?)).skip(1);
    let mut replaced = earlier.take_while(|alloc| alloc.stop == Some(StopCause::Updated));
    replaced.any(|alloc| alloc.health() == Some(AllocHealth::Healthy))
}

impl World {
    fn release(&mut self, order: &JobSpec) {
        let eval = EvalId::from_bits(self.random.u128(..));
        self.write(&self.state().submission(order.job(), None, None, false, eval));
    }

    /// Resumes each rollout that is paused, tries again each that has failed, and sees them all succeed.
    pub(super) fn finish_rollouts(&mut self) {
        self.until("the servers agree", |world| {
            let latest = world.state().index();
            world.leader().is_some() && world.servers().all(|(_, server)| server.fsm.state().index() == latest)
        });
        let state = self.state();
        for (_, record) in state.jobs() {
            let eval = EvalId::from_bits(self.random.u128(..));
            match state.deployment_for(record.current.revision()).map(|deployment| (deployment.id, &deployment.phase)) {
                Some((id, DeploymentPhase::Paused)) => {
                    self.write(&command(id, drover_state::DeploymentAction::Resume, eval))
                }
                Some((_, DeploymentPhase::Failed(_))) => {
                    self.write(&state.submission(record.job().clone(), None, None, false, eval))
                }
                _ => {}
            }
        }
        self.settle();
        self.until("every rollout has succeeded", |world| {
            let state = world.state();
            let mut current = state.jobs().filter_map(|(_, record)| state.deployment_for(record.current.revision()));
            current.all(|deployment| deployment.phase == DeploymentPhase::Successful)
        });
    }
}

#[test]
fn a_rollout_keeps_its_pace_through_a_change_of_leader_at_every_step() {
    let mut world = World::cluster(5, 3, 4);
    let web = |release| JobSpec { release, canaries: 1, ..JobSpec::service("web", 7) };
    world.release(&web(0));
    world.finish_rollouts();
    world.release(&web(1));
    let rollout = |world: &World| world.state().latest_deployment(&JobKey::new("default", "web")).cloned().unwrap();
    let holds = |world: &World| {
        let running = world.node_states().map(|node_state| node_state.lock().running().count()).sum::<usize>();
        assert!(running >= 7 - 2, "only {running} copies run");
    };
    let mut changes = 0;
    while rollout(&world).version == 0 || rollout(&world).is_active() {
        let leader = world.leader().unwrap();
        let before = rollout(&world);
        world.kill(leader);
        world.until("another leads, and takes a step", |world| {
            holds(world);
            world.leader().is_some() && rollout(world).modified > before.modified
        });
        world.boot(leader);
        changes += 1;
    }
    let ended = rollout(&world);
    assert!(changes >= 3, "it took only {changes} leaders");
    assert_eq!((ended.version, ended.status(), ended.groups["g"].placed), (1, "successful", 7));
}
