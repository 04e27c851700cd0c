//! Waiting for batch work, and for any job that others hold back.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use drover_model::reason::{DependencyState, Obstacle};

use super::client::path;
use super::follow::{Follower, HOLD_PATIENCE, LOOK_AGAIN};
use super::records::{Job, WaitsFor};
use super::{DONE, NOT_RUNNING, Outcome, why};

impl Follower<'_> {
    /// Follows batch work until it is placed or, with `wait`, until it has ended. `eval` may be empty.
    pub fn batch(&self, id: &str, eval: &str, wait: bool) -> Outcome {
        let read = || self.client.get(path!("/v1/job/{}", id)).read::<Job>();
        let is_placed = eval.is_empty() || self.placement(eval)?;
        let mut job = read()?;
        ensure!(!job.is_parent(), "{id} is periodic, so there is no end to wait for");
        if matches!(job.waits_for, Some(WaitsFor::After | WaitsFor::Turn)) {
            if let Some(code) = self.past_gates(id, wait)? {
                return Ok(code);
            }
            job = read()?;
        }
        if is_placed && matches!(job.waits_for, Some(WaitsFor::Room | WaitsFor::Node)) {
            why::show(self.cx, self.client, &why::ask(self.client, id)?)?;
        }
        let is_stuck = match job.waits_for {
            // Other batch work has the room, and will end.
            Some(WaitsFor::Room) => !wait,
            Some(WaitsFor::Node) => true,
            _ => !is_placed && (!wait || why::ask(self.client, id)?.obstacle == Some(Obstacle::SchedulerPaused)),
        };
        if is_stuck {
            return Ok(NOT_RUNNING.into());
        }
        match (job.has_templates() && self.stays_parked(id)?, wait) {
            (_, true) => self.until_finished(id),
            (true, false) => Ok(NOT_RUNNING.into()),
            (false, false) => DONE,
        }
    }

    /// Waits while `after` or `max_concurrent` holds a job back. Returns the exit code if the command is to end here.
    ///
    /// Without `wait` it gives dependencies that are on their way a moment, and a place in a queue is a good result.
    pub fn past_gates(&self, id: &str, wait: bool) -> Result<Option<ExitCode>> {
        let (mut index, began, mut told) = (0, Instant::now(), None);
        loop {
            let patience = if told == Some(WaitsFor::Turn) { 30 * LOOK_AGAIN } else { LOOK_AGAIN };
            let job: Job = self.client.get(path!("/v1/job/{}", id)).changed(&mut index, patience)?;
            match job.waits_for {
                Some(WaitsFor::Turn) if told == job.waits_for => continue,
                Some(WaitsFor::After | WaitsFor::Turn) => {}
                _ => return Ok(None),
            }
            let why = why::ask(self.client, id)?;
            let code = match &why.obstacle {
                Some(Obstacle::After(chain)) if wait => chain.has_failed().then_some(ExitCode::FAILURE),
                Some(Obstacle::After(chain)) => {
                    let is_hopeless =
                        chain.has_failed() || chain.links.iter().any(|link| link.lag == DependencyState::Missing);
                    if !is_hopeless && began.elapsed() < HOLD_PATIENCE {
                        continue;
                    }
                    Some(NOT_RUNNING.into())
                }
                Some(Obstacle::Queued(_)) => (!wait).then_some(ExitCode::SUCCESS),
                _ => continue,
            };
            if code.is_some() || std::mem::replace(&mut told, job.waits_for) != job.waits_for {
                why::show(self.cx, self.client, &why)?;
            }
            if code.is_some() {
                return Ok(code);
            }
        }
    }
}
