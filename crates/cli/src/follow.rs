//! Waiting for what a command has asked for to come about.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use drover_model::reason::{AllocCondition, Obstacle, Unplaced, Why};
use ureq::http::StatusCode;

use super::client::{Client, Refusal, path};
use super::output::{BAD, Detail, GOOD, WARY, counted};
use super::records::{Alloc, Eval, Job, Summary};
use super::{Context, DONE, NOT_RUNNING, Outcome, why};

/// The longest wait before looking again at what no blocking query announces.
pub const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// A node that cannot start a copy is often about to. After this long, that is the command's result.
pub const HOLD_PATIENCE: Duration = Duration::from_secs(5);
/// How many placements are listed one by one.
const LISTED_MAX: usize = 10;

pub struct Follower<'a> {
    pub cx: &'a Context,
    /// In the job's namespace.
    pub client: &'a Client,
    pub detail: Detail,
}

impl Follower<'_> {
    /// Follows an evaluation to its end, and shows what it placed. False if it left anything unplaced.
    pub fn placement(&self, id: &str) -> Result<bool> {
        let mut index = 0;
        let eval = loop {
            let before = index;
            let eval: Eval = self.client.get(path!("/v1/evaluation/{}", id)).changed(&mut index, LOOK_AGAIN)?;
            if eval.status != "pending" {
                break eval;
            }
            if index == before
                && let Ok(why) = why::ask(self.client, &eval.job_id)
                && why.obstacle == Some(Obstacle::SchedulerPaused)
            {
                self.cx.out.line(why)?;
                return Ok(false);
            }
        };
        self.list_placed(id)?;
        if !eval.unplaced.is_empty() {
            show_unplaced(self.cx, &eval.unplaced)?;
            let job = &eval.job_id;
            self.cx.out.line(format_args!(
                "\nThe rest starts by itself once a node fits. `drover why {job}` shows where it stands."
            ))?;
        }
        Ok(eval.unplaced.is_empty())
    }

    /// As `placement`, for a command that has nothing more to wait for.
    pub fn evaluation(&self, id: &str) -> Outcome {
        if id.is_empty() || self.placement(id)? { DONE } else { Ok(NOT_RUNNING.into()) }
    }

    fn list_placed(&self, eval: &str) -> Result<()> {
        let request = self.client.get(path!("/v1/evaluation/{}/allocations", eval)).query("task_states", false);
        let mut allocs: Vec<Alloc> =
            request.maybe("per_page", (!self.detail.verbose).then_some(LISTED_MAX + 1)).read()?;
        allocs.retain(|alloc| alloc.desired_status == "run");
        allocs.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        for (index, Alloc { name, id, node_name, .. }) in allocs.iter().enumerate() {
            if index == LISTED_MAX && !self.detail.verbose {
                return self.cx.out.line("  and more");
            }
            self.cx.out.line(format_args!("  {name} ({}) is placed on {node_name}.", self.detail.id(id)))?;
        }
        Ok(())
    }

    /// Follows the rollout that `eval` has led to. Then it waits for any group that has no part in that to run the job's
    /// newest version, for as long as each step comes within `patience`.
    pub fn until_running(&self, job: &str, eval: &str, patience: Duration) -> Outcome {
        let code = self.rollout_of(eval)?;
        if code != ExitCode::SUCCESS {
            return Ok(code);
        }
        let (mut index, mut best, mut since) = (0, 0, Instant::now());
        let (mut told, mut told_at) = (0, Instant::now());
        let mut held_since = None;
        let mut told_of_restarts = false;
        loop {
            self.client.get(path!("/v1/job/{}/summary", job)).changed::<Summary>(&mut index, LOOK_AGAIN)?;
            let why = why::ask(self.client, job)?;
            if why.all_running() {
                let copies: u32 = why.groups.iter().map(|group| group.running).sum();
                self.cx.out.styled(GOOD, format_args!("{job} is running: {}.", counted(copies, "copy", "copies")))?;
                return DONE;
            }
            let (ready, wanted) = progress(&why);
            if ready > best {
                (best, since) = (ready, Instant::now());
            }
            if ready != told && told_at.elapsed() >= LOOK_AGAIN {
                self.cx.out.line(format_args!("  {ready} of {wanted} are running this version."))?;
                (told, told_at) = (ready, Instant::now());
            }
            held_since = any_copy(&why, |copy| matches!(copy, AllocCondition::Held(_) | AllocCondition::Parked(_)))
                .then(|| held_since.unwrap_or_else(Instant::now));
            let held_too_long = held_since.is_some_and(|since| since.elapsed() > HOLD_PATIENCE);
            if let Some(code) = verdict(&why, held_too_long, since.elapsed() > patience) {
                why::show(self.cx, self.client, &why)?;
                return Ok(code.into());
            }
            if !told_of_restarts && any_copy(&why, |copy| matches!(copy, AllocCondition::Restarting(_))) {
                told_of_restarts = true;
                why::show(self.cx, self.client, &why)?;
                self.cx.out.line("\nWaiting for the restart. Ctrl-C stops the waiting, and not the job.")?;
            }
        }
    }

    /// Gives batch work a moment to start. If it waits for the inputs of its templates then, that is explained.
    pub fn stays_parked(&self, job: &str) -> Result<bool> {
        let (mut index, began) = (0, Instant::now());
        loop {
            self.client.get(path!("/v1/job/{}/summary", job)).changed::<Summary>(&mut index, LOOK_AGAIN)?;
            let why = why::ask(self.client, job)?;
            let is_parked = any_copy(&why, |copy| matches!(copy, AllocCondition::Parked(_)));
            let is_settled = !is_parked && !any_copy(&why, |copy| *copy == AllocCondition::Starting);
            if is_settled || began.elapsed() > HOLD_PATIENCE {
                if is_parked {
                    why::show(self.cx, self.client, &why)?;
                }
                return Ok(is_parked);
            }
        }
    }

    /// Waits until batch work has ended.
    pub fn until_finished(&self, id: &str) -> Outcome {
        let mut index = 0;
        let job = loop {
            let job: Job = self.client.get(path!("/v1/job/{}", id)).changed(&mut index, 10 * LOOK_AGAIN)?;
            if job.status == "dead" {
                break job;
            }
        };
        if report_end(self.cx, self.client, &job)? { DONE } else { Ok(ExitCode::FAILURE) }
    }
}

/// A token may be allowed to ask for what it may not read. Its holder must not take that for a refusal, and ask again.
pub fn cannot_follow(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Refusal>() {
        Some(refusal) if refusal.status == StatusCode::FORBIDDEN => {
            error.context("that is done, but this token cannot follow it, so give -detach next time")
        }
        _ => error,
    }
}

/// Says how a dead job ended, and why if it did not succeed. True if it succeeded.
pub fn report_end(cx: &Context, client: &Client, job: &Job) -> Result<bool> {
    let succeeded = job.outcome == Some(drover_model::launch::Outcome::Succeeded);
    if succeeded {
        cx.out.styled(GOOD, format_args!("{} succeeded.", job.id))?;
    } else {
        why::show(cx, client, &why::ask(client, &job.id)?)?;
        cx.out.styled(BAD, format_args!("\n{} did not succeed: {}.", job.id, job.standing()))?;
    }
    Ok(succeeded)
}

pub fn show_unplaced(cx: &Context, unplaced: &[Unplaced]) -> Result<()> {
    for each in unplaced {
        let copies = counted(each.copies, "copy", "copies");
        cx.out.styled(WARY, format_args!("\n{copies} of the group {} cannot be placed.", each.group))?;
        cx.out.line(each.to_string().trim_end())?;
    }
    Ok(())
}

pub fn any_copy(why: &Why, test: fn(&AllocCondition) -> bool) -> bool {
    why.groups.iter().flat_map(|group| &group.copies).any(|copy| test(&copy.standing))
}

/// How many copies run the newest version, and how many should.
fn progress(why: &Why) -> (u32, u32) {
    let ready = why.groups.iter().map(|group| group.running.saturating_sub(group.outdated)).sum();
    (ready, why.groups.iter().map(|group| group.wanted).sum())
}

/// The exit code, if there is no point in waiting longer for a job that is not all running.
fn verdict(why: &Why, held_too_long: bool, out_of_time: bool) -> Option<u8> {
    let failed = any_copy(why, |copy| matches!(copy, AllocCondition::Failed { .. }));
    let unplaced = why.groups.iter().any(|group| group.unplaced.is_some());
    match why.obstacle {
        Some(Obstacle::Stopped | Obstacle::Inactive | Obstacle::NoSuchJob) => Some(1),
        _ if failed || out_of_time => Some(1),
        Some(Obstacle::SchedulerPaused | Obstacle::After(_) | Obstacle::Queued(_) | Obstacle::Parent(_)) => {
            Some(NOT_RUNNING)
        }
        None => (unplaced || held_too_long).then_some(NOT_RUNNING),
    }
}
