//! Following a deployment: one line that is redrawn on a terminal, and a line for each change in a pipe.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use drover_command::{DONE, NOT_RUNNING, Outcome, explain};
use drover_model::alloc::service::UnhealthyReason;
use drover_model::reason::{AllocCondition, AllocWhy, Obstacle, ReplacementBlocker, Why};
use drover_model::{DeploymentId, EvalId};
use drover_terminal::{BAD, DIM, GOOD, LiveLine, WARN};
use drover_wire::Time;
use drover_wire::deployment::{Deployment, DeploymentGroup, DeploymentStatus};

use super::{Follower, POLL_INTERVAL, Streak, is_blocked};

/// After an allocation has failed, the deployment is followed further if its deadline is this near...
const DEADLINE_NEAR: Duration = Duration::from_secs(60);
/// ...or if the allocation is rescheduled this soon.
const RESCHEDULE_SOON: Duration = Duration::from_secs(15);
/// The least time between two lines of progress in a pipe, and between two reads of a large deployment.
const REFRESH_DELAY: Duration = Duration::from_millis(100);
/// In a large cluster `why` is costly, so it is not asked again for this many times as long as it took.
const WHY_BACKOFF_FACTOR: u32 = 10;
const WHY_INTERVAL_MAX: Duration = Duration::from_secs(30);
const BAR_WIDTH: u64 = 20;

/// For how long a deployment is followed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Until {
    Ended,
    /// Until it has ended, or it is plain that the end is far off.
    Stalled,
}

/// What has been seen and shown of a deployment's problems.
#[derive(Default)]
struct Problems {
    next_check: Option<Instant>,
    blocked: Streak,
    unhealthy: Streak,
    /// The worst that has been explained.
    shown: Option<Problem>,
}

/// From the mildest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Problem {
    Unhealthy,
    Restarting,
    Failed,
}

impl Follower<'_> {
    /// Follows the deployment that a complete evaluation has led to, if it has led to one.
    pub(crate) fn deployment_of(&self, eval: EvalId) -> Outcome {
        let eval = self.client.eval(eval).get().send()?;
        if let Some(id) = eval.deployment_id {
            return self.deployment(id, Until::Stalled);
        }
        // A job that `after` has held gets its deployment later.
        let latest = self.client.job(&eval.job_id).latest_deployment().send()?;
        latest
            .filter(|latest| latest.status.is_active())
            .map_or(DONE, |latest| self.deployment(latest.id, Until::Stalled))
    }

    pub(crate) fn deployment(&self, id: DeploymentId, until: Until) -> Outcome {
        let mut index = 0;
        let mut problems = Problems::default();
        let mut line = LiveLine::new(self.cx.out);
        let mut shown_wait = String::new();
        loop {
            let is_first = index == 0;
            let deployment = self.client.deployment(id).get().next_change(&mut index, POLL_INTERVAL)?;
            if !deployment.status.is_active() {
                line.clear()?;
                return self.report_end(&deployment);
            }
            if is_first {
                let version = deployment.job_version;
                self.cx.out.line(format_args!("Rolling out version {version} (deployment {}).", self.detail.id(id)))?;
            }
            if deployment.awaits_user && shown_wait != deployment.account {
                line.clear()?;
                self.cx.out.styled(WARN, &deployment.account)?;
                self.cx.out.styled(DIM, "Ctrl-C stops the waiting, and not the rollout.")?;
                shown_wait.clone_from(&deployment.account);
            }
            if let Some(code) = self.check_for_problems(&deployment, &mut problems, &mut line, until)? {
                return Ok(code.into());
            }
            line.show(&bar(&deployment), &progress(&deployment))?;
            thread::sleep(REFRESH_DELAY);
        }
    }

    /// Explains each kind of problem once. Returns the exit code, if there is no point in waiting longer.
    fn check_for_problems(
        &self,
        deployment: &Deployment,
        problems: &mut Problems,
        line: &mut LiveLine,
        until: Until,
    ) -> Result<Option<u8>> {
        if problems.next_check.is_some_and(|at| Instant::now() < at) {
            return Ok(None);
        }
        let asked = Instant::now();
        let why = self.why(&deployment.job_id)?;
        problems.next_check =
            Some(asked + (asked.elapsed() * WHY_BACKOFF_FACTOR).clamp(POLL_INTERVAL, WHY_INTERVAL_MAX));
        if why.rollout.as_ref().is_some_and(|rollout| !rollout.is_active()) {
            return Ok(None);
        }
        let deadline = deployment.task_groups.values().filter_map(|group| group.require_progress_by).min();
        let time_left = deadline.map(|Time(at)| at.since(SystemTime::now().into()));
        let code = problems.stall_code(&why, time_left).filter(|_| until == Until::Stalled);
        let worst = problems.worst(&why);
        if code.is_some() || worst > problems.shown {
            line.clear()?;
            explain::show(self.cx, self.client, &why)?;
            problems.shown = worst;
            let id = self.detail.id(deployment.id);
            self.cx.out.line(match code {
                Some(_) => format!("\nThe rollout goes on. `drover deployment status -monitor {id}` follows it."),
                None => "\nStill waiting. Ctrl-C stops the waiting, and not the rollout.".to_owned(),
            })?;
        }
        Ok(code)
    }

    fn report_end(&self, deployment: &Deployment) -> Outcome {
        let Self { cx, client, .. } = self;
        if deployment.status == DeploymentStatus::Successful {
            cx.out.styled(GOOD, &deployment.account)?;
            return DONE;
        }
        cx.out.styled(BAD, &deployment.account)?;
        explain::show_failed_output(cx, client, deployment.at_fault.iter())?;
        if deployment.reverted_job_version.is_some() {
            let all = client.job(&deployment.job_id).deployments().send()?;
            match all.iter().find(|later| later.job_version == deployment.job_version + 1) {
                Some(revert) if revert.status_description.contains("manual") => cx.out.line(&revert.account)?,
                Some(revert) => _ = self.deployment(revert.id, Until::Stalled)?,
                None => {}
            }
        }
        Ok(ExitCode::FAILURE)
    }
}

impl Problems {
    /// The exit code if the deployment has stalled. `time_left` is that until it fails for lack of progress.
    fn stall_code(&mut self, why: &Why, time_left: Option<Duration>) -> Option<u8> {
        let is_unregistered = |alloc: &AllocWhy| {
            alloc.unhealthy_reasons.iter().any(|reason| matches!(reason, UnhealthyReason::Unlisted { .. }))
        };
        let is_stuck = self
            .blocked
            .has_lasted(new_allocs(why).any(|alloc| is_blocked(&alloc.condition) || is_unregistered(alloc)));
        let is_deadline_near = time_left.is_some_and(|left| left <= DEADLINE_NEAR);
        let stays_down = |alloc: &AllocWhy| match alloc.condition {
            AllocCondition::Failed { retry_in: Some(delay), .. } => delay > RESCHEDULE_SOON,
            _ => false,
        };
        if new_allocs(why).any(stays_down) && !is_deadline_near {
            return Some(1);
        }
        (explain::has_unplaced(why) || is_stuck || why.obstacle == Some(Obstacle::SchedulerPaused))
            .then_some(NOT_RUNNING)
    }

    /// A check is given a while to pass, since most fail while their task starts.
    fn worst(&mut self, why: &Why) -> Option<Problem> {
        let is_unhealthy = self.unhealthy.has_lasted(new_allocs(why).any(|alloc| !alloc.unhealthy_reasons.is_empty()));
        if new_allocs(why).any(|alloc| matches!(alloc.condition, AllocCondition::Failed { .. })) {
            Some(Problem::Failed)
        } else if new_allocs(why).any(|alloc| matches!(alloc.condition, AllocCondition::Restarting(_))) {
            Some(Problem::Restarting)
        } else {
            is_unhealthy.then_some(Problem::Unhealthy)
        }
    }
}

/// The allocations of the version that is being deployed.
fn new_allocs(why: &Why) -> impl Iterator<Item = &AllocWhy> {
    let is_old = |blocker| matches!(blocker, ReplacementBlocker::OutdatedAndHeld | ReplacementBlocker::OutdatedInTurn);
    why.groups
        .iter()
        .flat_map(|group| &group.allocs)
        .filter(move |alloc| !alloc.replacement_blocker.is_some_and(is_old))
}

fn progress(deployment: &Deployment) -> String {
    let of_group = |(name, group): (_, &DeploymentGroup)| {
        let has_canaries = group.desired_canaries > 0 && !group.promoted;
        let (wanted, kind) =
            if has_canaries { (group.desired_canaries, " canaries") } else { (group.desired_total, "") };
        let unhealthy = (group.unhealthy_allocs > 0).then(|| format!(", {} unhealthy", group.unhealthy_allocs));
        let placed = group.placed_allocs.min(wanted);
        let healthy = group.healthy_allocs.min(wanted);
        format!("{name}: {placed} of {wanted}{kind} placed, {healthy} healthy{}", unhealthy.unwrap_or_default())
    };
    deployment.task_groups.iter().map(of_group).collect::<Vec<_>>().join("; ")
}

/// Healthy allocations, then those whose health is not known yet, then those to come.
fn bar(deployment: &Deployment) -> String {
    let total = |count: fn(&DeploymentGroup) -> u32| -> u64 {
        deployment.task_groups.values().map(|group| u64::from(count(group).min(group.desired_total))).sum()
    };
    let cells = |count| total(count) * BAR_WIDTH / total(|group| group.desired_total).max(1);
    let healthy = cells(|group| group.healthy_allocs);
    let placed = cells(|group| group.placed_allocs);
    let cell = |nth| {
        if nth < healthy {
            '█'
        } else if nth < placed {
            '▒'
        } else {
            '·'
        }
    };
    (0..BAR_WIDTH).map(cell).collect()
}
