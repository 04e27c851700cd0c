//! Waiting for what a command has asked for to come about.

mod batch;
mod deployment;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use drover_client::{Client, StatusCode};
use drover_command::explain::{any_alloc, has_unplaced};
use drover_command::{Context, DONE, Detail, NOT_RUNNING, Outcome, api_error, explain};
use drover_model::EvalId;
use drover_model::eval::EvalStatus;
use drover_model::reason::{AllocCondition, GroupWhy, Obstacle, Unplaced, Why};
use drover_terminal::{GOOD, WARN, counted};
use drover_wire::alloc::{AllocListQuery, AllocStub, DesiredStatus};

pub(crate) use self::deployment::Until;

/// The longest wait before polling for what no blocking query announces.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A node that cannot start an allocation is often about to. After this long, that is the command's result.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(5);
/// How many placements are listed one by one.
const LISTED_MAX: usize = 10;

pub(crate) struct Follower<'a> {
    pub(crate) cx: &'a Context,
    /// In the job's namespace.
    pub(crate) client: &'a Client,
    pub(crate) detail: Detail,
}

impl Follower<'_> {
    /// Follows an evaluation to its end, and shows what it placed. Returns whether it placed everything.
    pub(crate) fn placement(&self, id: EvalId) -> Result<bool> {
        let mut index = 0;
        let eval = loop {
            let before = index;
            let eval = self.client.eval(id).get().next_change(&mut index, POLL_INTERVAL)?;
            if eval.status != EvalStatus::Pending {
                break eval;
            }
            if index == before
                && let Ok(why) = self.client.job(&eval.job_id).why().send()
                && explain::unless_faulty(&why)?.obstacle == Some(Obstacle::SchedulerPaused)
            {
                self.cx.out.line(why)?;
                return Ok(false);
            }
        };
        self.list_placed(id)?;
        let unplaced = &eval.failures.unplaced;
        if !unplaced.is_empty() {
            show_unplaced(self.cx, unplaced)?;
            let job = &eval.job_id;
            self.cx.out.line(format_args!(
                "\nThe rest starts by itself once a node fits. `drover why {job}` shows where it stands."
            ))?;
        }
        Ok(unplaced.is_empty())
    }

    /// Like [`Self::placement`], for a command that has nothing more to wait for.
    pub(crate) fn evaluation(&self, id: EvalId) -> Outcome {
        if self.placement(id)? { DONE } else { Ok(NOT_RUNNING.into()) }
    }

    fn why(&self, job: &str) -> Result<Why> {
        let why = self.client.job(job).why().send()?;
        explain::unless_faulty(&why)?;
        Ok(why)
    }

    /// Asks again once the job's summary has changed, or after a while.
    fn next_why(&self, job: &str, index: &mut u64) -> Result<Why> {
        self.client.job(job).summary().next_change(index, POLL_INTERVAL)?;
        self.why(job)
    }

    fn list_placed(&self, eval: EvalId) -> Result<()> {
        let query = self.client.eval(eval).allocs().with(AllocListQuery { task_states: Some(false), resources: false });
        let mut allocs = if self.detail.verbose { query } else { query.per_page(LISTED_MAX + 1) }.send()?;
        allocs.retain(|alloc| alloc.desired_status == DesiredStatus::Run);
        allocs.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        for (index, AllocStub { name, id, node_name, .. }) in allocs.iter().enumerate() {
            if index == LISTED_MAX && !self.detail.verbose {
                return self.cx.out.line("  and more");
            }
            self.cx.out.line(format_args!("  {name} ({}) is placed on {node_name}.", self.detail.id(id)))?;
        }
        Ok(())
    }

    /// Follows the deployment that `eval` has led to. Then waits for any group that has no part in it to run the job's
    /// newest version, for as long as each step comes within `progress_deadline`.
    pub(crate) fn until_running(&self, job: &str, eval: EvalId, progress_deadline: Duration) -> Outcome {
        let code = self.deployment_of(eval)?;
        if code != ExitCode::SUCCESS {
            return Ok(code);
        }
        let mut index = 0;
        let mut most_ready = 0;
        let mut progressed_at = Instant::now();
        let mut reported = 0;
        let mut reported_at = Instant::now();
        let mut blocked = Streak::default();
        let mut has_shown_restart = false;
        loop {
            let why = self.next_why(job, &mut index)?;
            let is_degraded = why.groups.iter().any(GroupWhy::is_degraded);
            if why.all_running() && !is_degraded && why.groups.iter().all(|group| group.registering == 0) {
                let count: u32 = why.groups.iter().map(|group| group.running).sum();
                self.cx.out.styled(GOOD, format_args!("{job} is running: {}.", counted(count, "copy", "copies")))?;
                return DONE;
            }
            let ready: u32 = why.groups.iter().map(|group| group.running.saturating_sub(group.outdated)).sum();
            if ready > most_ready {
                most_ready = ready;
                progressed_at = Instant::now();
            }
            if ready != reported && reported_at.elapsed() >= POLL_INTERVAL {
                let wanted: u32 = why.groups.iter().map(|group| group.wanted).sum();
                self.cx.out.line(format_args!("  {ready} of {wanted} are running this version."))?;
                reported = ready;
                reported_at = Instant::now();
            }
            let is_stuck = blocked.has_lasted(is_degraded || any_alloc(&why, is_blocked));
            if let Some(code) = exit_code(&why, is_stuck, progressed_at.elapsed() > progress_deadline) {
                explain::show(self.cx, self.client, &why)?;
                return Ok(code.into());
            }
            if !has_shown_restart && any_alloc(&why, |condition| matches!(condition, AllocCondition::Restarting(_))) {
                has_shown_restart = true;
                explain::show(self.cx, self.client, &why)?;
                self.cx.out.line("\nWaiting for the restart. Ctrl-C stops the waiting, and not the job.")?;
            }
        }
    }
}

/// Since when a condition has been true at every poll.
#[derive(Default)]
struct Streak(Option<Instant>);

impl Streak {
    /// Records a poll, and returns whether the condition has been true for [`BLOCKED_TIMEOUT`].
    fn has_lasted(&mut self, is_true: bool) -> bool {
        self.0 = is_true.then(|| self.0.unwrap_or_else(Instant::now));
        self.0.is_some_and(|since| since.elapsed() > BLOCKED_TIMEOUT)
    }
}

/// Whether an allocation is placed, and its node cannot start it yet.
fn is_blocked(condition: &AllocCondition) -> bool {
    matches!(condition, AllocCondition::StartBlocked(_) | AllocCondition::Parked(_))
}

/// A token may be allowed a write and not the reads that follow it. Say so, or its holder would repeat the write.
pub(crate) fn cannot_follow(error: anyhow::Error) -> anyhow::Error {
    match api_error(&error).and_then(drover_client::Error::status) {
        Some(StatusCode::FORBIDDEN) => {
            error.context("that is done, but this token cannot follow it, so give -detach next time")
        }
        _ => error,
    }
}

pub(crate) fn show_unplaced(cx: &Context, unplaced: &[Unplaced]) -> Result<()> {
    for group in unplaced {
        let count = counted(group.count, "copy", "copies");
        cx.out.styled(WARN, format_args!("\n{count} of the group {} cannot be placed.", group.group))?;
        cx.out.line(group.to_string().trim_end())?;
    }
    Ok(())
}

/// The exit code, if there is no point in waiting longer for a job that does not run as it should.
fn exit_code(why: &Why, is_stuck: bool, is_past_deadline: bool) -> Option<u8> {
    let has_failed = any_alloc(why, |condition| matches!(condition, AllocCondition::Failed { .. }));
    match why.obstacle {
        Some(Obstacle::Stopped | Obstacle::Inactive | Obstacle::NoSuchJob) => Some(1),
        _ if has_failed || is_past_deadline => Some(1),
        Some(Obstacle::SchedulerPaused | Obstacle::After(_) | Obstacle::Queued(_) | Obstacle::Parent(_)) => {
            Some(NOT_RUNNING)
        }
        None => (has_unplaced(why) || is_stuck).then_some(NOT_RUNNING),
    }
}
