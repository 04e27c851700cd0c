//! The checker's part for deployments: which version may be placed, and how many running allocations a plan may
//! replace.

use drover_model::alloc::progress::AllocStatus;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::{AllocHealth, Deployment, DeploymentPhase, GroupDeployment};
use drover_model::job::Job;
use drover_model::plan::Plan;
use drover_state::{JobRecord, State};

fn rollout<'a>(state: &'a State, record: &JobRecord, group: &str) -> Option<(&'a Deployment, &'a GroupDeployment)> {
    let deployment = state.deployment_for(record.current.revision())?;
    Some((deployment, deployment.groups.get(group)?))
}

fn is_held((deployment, rollout): &(&Deployment, &GroupDeployment)) -> bool {
    let awaits_promotion = rollout.desired_canaries > 0 && !rollout.promoted;
    awaits_promotion || matches!(deployment.phase, DeploymentPhase::Paused | DeploymentPhase::Failed(_))
}

/// The earlier version that some of a group's allocations keep running while its rollout is held.
pub(super) fn held_version<'a>(state: &'a State, record: &JobRecord, group: &str) -> Option<&'a Job> {
    let (_, rollout) = rollout(state, record, group).filter(is_held)?;
    Some(&state.version(rollout.previous_revision?).expect("the established version is kept").job)
}

pub(super) fn check_plan(before: &State, plan: &Plan, after: &State) {
    let record = before.job(&plan.job).unwrap();
    let is_system = record.job().kind.is_system();
    for new in plan.place.iter().map(|new| after.alloc(new.id).unwrap()) {
        let unpromoted =
            rollout(after, record, &new.group).filter(|(_, rollout)| rollout.desired_canaries > 0 && !rollout.promoted);
        let may_serve = new.revision != plan.revision || new.is_canary() || unpromoted.is_none();
        assert!(may_serve || is_system, "{} runs a version that is not promoted", new.name());
        assert!(
            new.revision == plan.revision
                || record.gate.is_some()
                || held_version(before, record, &new.group).is_some()
        );
    }
    for group in record.job().groups.iter().filter(|group| group.update.max_parallel > 0) {
        let is_up = |alloc: &Alloc| alloc.progress.status == AllocStatus::Running && alloc.is_live();
        let is_member =
            |alloc: &Alloc| *alloc.group == group.name && alloc.next.is_none() && (is_system || !alloc.is_canary());
        let stopped = plan.stop.iter().filter(|(_, cause)| *cause == StopCause::Updated);
        let replaced =
            stopped.map(|(id, _)| before.alloc(*id).unwrap()).filter(|alloc| is_member(alloc) && is_up(alloc)).count();
        if replaced == 0 {
            continue;
        }
        let may_go_on = rollout(after, record, &group.name).is_none_or(|(deployment, rollout)| {
            deployment.phase == DeploymentPhase::Running
                && (is_system || rollout.desired_canaries == 0 || rollout.promoted)
        });
        assert!(may_go_on, "{} replaces copies while its rollout is held", plan.job);
        let new = before
            .allocs_of_job(&plan.job)
            .filter(|alloc| is_member(alloc) && alloc.revision == plan.revision && alloc.is_live());
        let not_yet_healthy =
            new.filter(|alloc| !is_up(alloc) || alloc.health() == Some(AllocHealth::Unhealthy)).count();
        assert!(
            replaced + not_yet_healthy <= group.update.max_parallel as usize,
            "{} replaces too many at once",
            plan.job
        );
    }
}

/// Checks, once planning has settled, that only current versions roll out, and that no canary outlives its deployment.
pub(super) fn check_settled(state: &State) {
    for deployment in state.deployments(..).filter(|deployment| deployment.is_active()) {
        assert_eq!(state.job(&deployment.job).unwrap().current.revision(), deployment.revision);
    }
    for alloc in state.allocs(..).filter(|alloc| alloc.is_live() && alloc.is_canary()) {
        let is_system = state.job(&alloc.job).unwrap().job().kind.is_system();
        assert!(is_system || state.active_deployment(&alloc.job).is_some(), "{} is a stray canary", alloc.name());
    }
}
