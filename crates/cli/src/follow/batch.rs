//! Waiting for batch work, and for any job that others hold back.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use drover_command::describe::JobType;
use drover_command::explain::any_alloc;
use drover_command::{DONE, NOT_RUNNING, Outcome, explain};
use drover_model::EvalId;
use drover_model::reason::{AllocCondition, DependencyState, Obstacle};
use drover_wire::job::{JobStatus, WaitsFor};

use super::{BLOCKED_TIMEOUT, Follower, POLL_INTERVAL};

impl Follower<'_> {
    /// Follows batch work until it is placed or, with `wait`, until it has ended.
    pub(crate) fn batch(&self, id: &str, eval: Option<EvalId>, wait: bool) -> Outcome {
        let is_placed = eval.map_or(Ok(true), |eval| self.placement(eval))?;
        let query = self.client.job(id).get();
        let mut job = query.send()?;
        ensure!(!JobType::of(&job).is_parent(), "{id} is periodic, so there is no end to wait for");
        if matches!(job.state.waits_for, Some(WaitsFor::After | WaitsFor::Turn)) {
            if let Some(code) = self.until_released(id, wait)? {
                return Ok(code);
            }
            job = query.send()?;
        }
        if is_placed && matches!(job.state.waits_for, Some(WaitsFor::Capacity | WaitsFor::Node)) {
            explain::job(self.cx, self.client, id)?;
        }
        let is_stuck = match job.state.waits_for {
            // Other batch work has the capacity, and will end.
            Some(WaitsFor::Capacity) => !wait,
            Some(WaitsFor::Node) => true,
            _ if is_placed => false,
            _ => !wait || self.why(id)?.obstacle == Some(Obstacle::SchedulerPaused),
        };
        if is_stuck {
            return Ok(NOT_RUNNING.into());
        }
        let has_templates =
            job.spec.groups.iter().flat_map(|group| &group.tasks).any(|task| !task.templates.is_empty());
        match (has_templates && self.waits_for_inputs(id)?, wait) {
            (_, true) => self.until_finished(id),
            (true, false) => Ok(NOT_RUNNING.into()),
            (false, false) => DONE,
        }
    }

    /// Waits while `after` or `max_concurrent` holds a job back. Returns the exit code if the command is to end here.
    ///
    /// Without `wait`, dependencies that are on their way get a moment, and a place in a queue is a good result.
    pub(crate) fn until_released(&self, id: &str, wait: bool) -> Result<Option<ExitCode>> {
        let started = Instant::now();
        let mut index = 0;
        let mut shown = None;
        loop {
            let timeout = if shown == Some(WaitsFor::Turn) { 30 * POLL_INTERVAL } else { POLL_INTERVAL };
            let waits_for = self.client.job(id).get().next_change(&mut index, timeout)?.state.waits_for;
            match waits_for {
                Some(WaitsFor::Turn) if shown == waits_for => continue,
                Some(WaitsFor::After | WaitsFor::Turn) => {}
                _ => return Ok(None),
            }
            let why = self.why(id)?;
            let code = match &why.obstacle {
                Some(Obstacle::After(chain)) if wait => chain.has_failed().then_some(ExitCode::FAILURE),
                Some(Obstacle::After(chain)) => {
                    let is_hopeless =
                        chain.has_failed() || chain.links.iter().any(|link| link.actual == DependencyState::Missing);
                    if !is_hopeless && started.elapsed() < BLOCKED_TIMEOUT {
                        continue;
                    }
                    Some(NOT_RUNNING.into())
                }
                Some(Obstacle::Queued(_)) => (!wait).then_some(ExitCode::SUCCESS),
                _ => continue,
            };
            if code.is_some() || shown != waits_for {
                explain::show(self.cx, self.client, &why)?;
            }
            if code.is_some() {
                return Ok(code);
            }
            shown = waits_for;
        }
    }

    /// Gives batch work a moment to start. If it still waits for its templates' inputs then, explains that.
    fn waits_for_inputs(&self, job: &str) -> Result<bool> {
        let started = Instant::now();
        let mut index = 0;
        loop {
            let why = self.next_why(job, &mut index)?;
            let is_waiting = any_alloc(&why, |condition| matches!(condition, AllocCondition::Parked(_)));
            let has_started = !is_waiting && !any_alloc(&why, |condition| *condition == AllocCondition::Starting);
            if has_started || started.elapsed() > BLOCKED_TIMEOUT {
                if is_waiting {
                    explain::show(self.cx, self.client, &why)?;
                }
                return Ok(is_waiting);
            }
        }
    }

    /// Waits until batch work has ended.
    fn until_finished(&self, id: &str) -> Outcome {
        let mut index = 0;
        let state = loop {
            let state = self.client.job(id).get().next_change(&mut index, 10 * POLL_INTERVAL)?.state;
            if state.status == JobStatus::Dead {
                break state;
            }
        };
        if explain::report_end(self.cx, self.client, id, &state)? { DONE } else { Ok(ExitCode::FAILURE) }
    }
}
