//! Following a rollout: one line that is redrawn on a terminal, and a line for each change in a pipe.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use drover_model::reason::{AllocCondition, AllocWhy, Obstacle, ReplacementBlocker, Why};

use super::{Deployment, Group};
use crate::client::path;
use crate::follow::{Follower, HOLD_PATIENCE, LOOK_AGAIN};
use crate::output::{BAD, DIM, GOOD, LiveLine, WARY};
use crate::records::Eval;
use crate::{DONE, NOT_RUNNING, Outcome, why};

/// After a copy has failed, the rollout is followed further if it is decided within the first of these times, or if the
/// copy is placed again within the second.
const VERDICT_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PATIENCE: Duration = Duration::from_secs(15);
/// The least time between two lines of progress in a pipe, and two looks at a large rollout.
const PACE: Duration = Duration::from_millis(100);
/// In a large cluster `why` is costly, so it is not asked again for this many times as long as it took.
const SPARING: u32 = 10;
const LOOKS_APART_MAX: Duration = Duration::from_secs(30);
const BAR_WIDTH: u32 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    Verdict,
    /// Or until it is plain that the verdict is far off.
    Stalled,
}

/// What has been seen and said of a rollout's troubles.
#[derive(Default)]
struct Watch {
    next_look: Option<Instant>,
    held_since: Option<Instant>,
    ailing_since: Option<Instant>,
    /// The worst that has been explained.
    told: Option<Trouble>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Trouble {
    Ailing,
    Restarting,
    Failed,
}

impl Follower<'_> {
    /// Follows the deployment that a complete evaluation has led to, if it has led to one.
    pub fn rollout_of(&self, eval: &str) -> Outcome {
        let Eval { deployment_id, job_id, .. } = self.client.get(path!("/v1/evaluation/{}", eval)).read()?;
        if !deployment_id.is_empty() {
            return self.rollout(&deployment_id, Until::Stalled);
        }
        // A job that `after` has held gets its deployment later.
        let latest: Option<Deployment> = self.client.get(path!("/v1/job/{}/deployment", job_id)).read()?;
        latest.filter(Deployment::is_active).map_or(DONE, |latest| self.rollout(&latest.id, Until::Stalled))
    }

    pub fn rollout(&self, id: &str, until: Until) -> Outcome {
        let (mut index, mut watch, mut line) = (0, Watch::default(), LiveLine::new(self.cx.out));
        let (mut began, mut told_wait) = (false, String::new());
        loop {
            let request = self.client.get(path!("/v1/deployment/{}", id));
            let deployment: Deployment = request.changed(&mut index, LOOK_AGAIN)?;
            if !deployment.is_active() {
                line.clear()?;
                return self.report_verdict(&deployment);
            }
            if !std::mem::replace(&mut began, true) {
                let (version, id) = (deployment.job_version, self.detail.id(id));
                self.cx.out.line(format_args!("Rolling out version {version} (deployment {id})."))?;
            }
            if deployment.awaits_user && told_wait != deployment.account {
                line.clear()?;
                self.cx.out.styled(WARY, &deployment.account)?;
                self.cx.out.styled(DIM, "Ctrl-C stops the waiting, and not the rollout.")?;
                told_wait.clone_from(&deployment.account);
            }
            if let Some(code) = self.look_for_trouble(&deployment, &mut watch, &mut line, until)? {
                return Ok(code.into());
            }
            line.show(&bar(&deployment), &progress(&deployment))?;
            std::thread::sleep(PACE);
        }
    }

    /// Explains each kind of trouble once. Returns the exit code, if there is no point in waiting longer.
    fn look_for_trouble(
        &self,
        deployment: &Deployment,
        watch: &mut Watch,
        line: &mut LiveLine,
        until: Until,
    ) -> Result<Option<u8>> {
        if watch.next_look.is_some_and(|at| Instant::now() < at) {
            return Ok(None);
        }
        let asked = Instant::now();
        let why = why::ask(self.client, &deployment.job_id)?;
        watch.next_look = Some(asked + (asked.elapsed() * SPARING).clamp(LOOK_AGAIN, LOOKS_APART_MAX));
        if why.rollout.as_ref().is_some_and(|rollout| !rollout.is_active()) {
            return Ok(None);
        }
        let deadline = deployment.task_groups.values().filter_map(Group::deadline).min();
        let time_left = deadline.map(|at| at.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default());
        let code = watch.stall(&why, time_left).filter(|_| until == Until::Stalled);
        let trouble = watch.trouble(&why);
        if code.is_some() || trouble > watch.told {
            line.clear()?;
            why::show(self.cx, self.client, &why)?;
            watch.told = trouble;
            let id = self.detail.id(&deployment.id);
            self.cx.out.line(match code {
                Some(_) => format!("\nThe rollout goes on. `drover deployment status -monitor {id}` follows it."),
                None => "\nStill waiting. Ctrl-C stops the waiting, and not the rollout.".to_owned(),
            })?;
        }
        Ok(code)
    }

    fn report_verdict(&self, deployment: &Deployment) -> Outcome {
        let Self { cx, client, .. } = self;
        if deployment.status == "successful" {
            cx.out.styled(GOOD, &deployment.account)?;
            return DONE;
        }
        cx.out.styled(BAD, &deployment.account)?;
        why::show_last_words(cx, client, deployment.at_fault.iter())?;
        if deployment.reverted_job_version.is_some() {
            let all: Vec<Deployment> = client.get(path!("/v1/job/{}/deployments", deployment.job_id)).read()?;
            let revert = all.iter().find(|it| it.job_version == deployment.job_version + 1);
            match revert {
                Some(revert) if revert.status_description.contains("manual") => cx.out.line(&revert.account)?,
                Some(revert) => drop(self.rollout(&revert.id, Until::Stalled)?),
                None => {}
            }
        }
        Ok(ExitCode::FAILURE)
    }
}

impl Watch {
    /// `time_left` is that until the rollout fails for lack of progress.
    fn stall(&mut self, why: &Why, time_left: Option<Duration>) -> Option<u8> {
        let is_held =
            new_copies(why).any(|copy| matches!(copy.standing, AllocCondition::Held(_) | AllocCondition::Parked(_)));
        let held_too_long = lasts(&mut self.held_since, is_held);
        let verdict_is_near = time_left.is_some_and(|left| left <= VERDICT_PATIENCE);
        let stays_down = |copy: &AllocWhy| matches!(copy.standing, AllocCondition::Failed { retry_in: Some(wait), .. } if wait > RETRY_PATIENCE);
        let is_unplaced = why.groups.iter().any(|group| group.unplaced.is_some());
        if new_copies(why).any(stays_down) && !verdict_is_near {
            Some(1)
        } else {
            (is_unplaced || held_too_long || why.obstacle == Some(Obstacle::SchedulerPaused)).then_some(NOT_RUNNING)
        }
    }

    /// A check is given a while to pass, since most fail while their task starts.
    fn trouble(&mut self, why: &Why) -> Option<Trouble> {
        let is_ailing = lasts(&mut self.ailing_since, new_copies(why).any(|copy| !copy.ailments.is_empty()));
        let any = |test: fn(&AllocCondition) -> bool| new_copies(why).any(|copy| test(&copy.standing));
        if any(|standing| matches!(standing, AllocCondition::Failed { .. })) {
            Some(Trouble::Failed)
        } else if any(|standing| matches!(standing, AllocCondition::Restarting(_))) {
            Some(Trouble::Restarting)
        } else {
            is_ailing.then_some(Trouble::Ailing)
        }
    }
}

/// Whether something that `holds` has done so at every look for a while.
fn lasts(since: &mut Option<Instant>, holds: bool) -> bool {
    *since = holds.then(|| since.unwrap_or_else(Instant::now));
    since.is_some_and(|since| since.elapsed() > HOLD_PATIENCE)
}

fn new_copies(why: &Why) -> impl Iterator<Item = &AllocWhy> {
    let is_old = |outlook| matches!(outlook, ReplacementBlocker::OutdatedAndHeld | ReplacementBlocker::OutdatedInTurn);
    why.groups.iter().flat_map(|group| &group.copies).filter(move |copy| !copy.outlook.is_some_and(is_old))
}

fn progress(deployment: &Deployment) -> String {
    let of_group = |(name, group): (&String, &Group)| {
        let (wanted, kind) = match group.is_canarying() {
            true => (group.desired_canaries, " canaries"),
            false => (group.desired_total, ""),
        };
        let unhealthy = (group.unhealthy_allocs > 0).then(|| format!(", {} unhealthy", group.unhealthy_allocs));
        let (placed, healthy) = (group.placed_allocs.min(wanted), group.healthy_allocs.min(wanted));
        format!("{name}: {placed} of {wanted}{kind} placed, {healthy} healthy{}", unhealthy.unwrap_or_default())
    };
    deployment.task_groups.iter().map(of_group).collect::<Vec<_>>().join("; ")
}

/// Healthy copies, then those on trial, then those to come.
fn bar(deployment: &Deployment) -> String {
    let total = |count: fn(&Group) -> u32| -> u32 {
        deployment.task_groups.values().map(|group| count(group).min(group.desired_total)).sum()
    };
    let cells =
        |count| (u64::from(total(count)) * u64::from(BAR_WIDTH)) / u64::from(total(|it| it.desired_total).max(1));
    let (healthy, placed) = (cells(|group| group.healthy_allocs), cells(|group| group.placed_allocs));
    let cell = |nth| {
        if nth < healthy {
            '█'
        } else if nth < placed {
            '▒'
        } else {
            '·'
        }
    };
    (0..BAR_WIDTH.into()).map(cell).collect()
}
