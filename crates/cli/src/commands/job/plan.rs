//! `drover job plan`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Args;
use drover_command::{Context, Detail, Outcome, Switch};
use drover_model::job::{DiffKind, HealthCheck, JobDiff, Update};
use drover_terminal::{WARN, counted, or_empty};
use drover_wire::Time;
use drover_wire::alloc::AllocStub;
use drover_wire::submit::{GroupUpdates, JobPlan, PlanRequest, RegisterRequest};

use super::{JobFile, JobFileFlags, Validation, diff, parent};
use crate::follow::show_unplaced;

/// How many of the fields that force a replacement are named beside it.
const FIELDS_NAMED_MAX: usize = 4;

#[derive(Args)]
pub(crate) struct Plan {
    /// The job file, or - for standard input
    file: PathBuf,
    /// Whether to show how the job differs from the stored one [default: true]
    #[arg(long, switch())]
    diff: Option<bool>,
    /// Show what `job run -redeploy` would do
    #[arg(long)]
    redeploy: bool,
    #[command(flatten)]
    file_flags: JobFileFlags,
    #[command(flatten)]
    detail: Detail,
}

impl Plan {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let file = JobFile::read(cx, &self.file, &self.file_flags, Validation::Full)?;
        let RegisterRequest { job, submission, .. } = file.request();
        let request = PlanRequest { job, submission, diff: true, redeploy: self.redeploy, ..PlanRequest::default() };
        let plan = file.client(&cx.client()?).job(&file.job.id).plan(&request).send()?;
        let changes = plan.diff.as_ref().context("the agent's plan has no diff")?;
        if changes.kind == DiffKind::None {
            cx.out.line(format_args!("{} is the same as the stored job.", file.job.id))?;
        } else if self.diff != Some(false) {
            diff::print(cx.out, changes, self.detail.verbose)?;
        }
        cx.out.heading("What would happen")?;
        self.print_effects(cx, &file.job, &plan, changes)?;
        let flags = if self.file_flags.has_values() { " with the same variables" } else { "" };
        cx.out.line(format_args!(
            "\nTo submit it only if nobody changes the job meanwhile, run this{flags}:\n  drover job run -check-index {} {}{}",
            plan.job_modify_index.0,
            if self.redeploy { "-redeploy " } else { "" },
            self.file.display()
        ))?;
        let has_effect =
            !plan.failures.unplaced.is_empty() || plan.annotations.desired_tg_updates.values().any(starts_or_stops);
        Ok(ExitCode::from(u8::from(has_effect)))
    }

    fn print_effects(&self, cx: &Context, job: &drover_model::Job, plan: &JobPlan, changes: &JobDiff) -> Result<()> {
        let unplaced = &plan.failures.unplaced;
        if job.launches_runs() {
            let next = plan.next_periodic_launch.map(|Time(at)| at);
            cx.out.line(format_args!("  Nothing starts now. {}", parent::next_run(job, next)))?;
            if !unplaced.is_empty() {
                cx.out.styled(WARN, "  A run that was launched now would have to wait for a node.")?;
            }
        }
        for dependency in &plan.after {
            cx.out.styled(WARN, format_args!("  It would wait: {dependency}"))?;
        }
        for (name, updates) in plan.annotations.desired_tg_updates.iter().filter(|_| !job.launches_runs()) {
            let max_parallel = job.group(name).map_or(0, |group| group.update.max_parallel);
            let waiting = unplaced.iter().find(|unplaced| *unplaced.group == **name);
            let waiting = waiting.map(|unplaced| format!(" {} must wait for a node first.", unplaced.count));
            cx.out.line(format_args!("  {name}: {}{}", summarize(updates, max_parallel), or_empty(waiting)))?;
            if let Some(group) = job.group(name).filter(|_| updates.destructive_update > 0) {
                let cause = self.cause(diff::destructive_changes(changes, name));
                for note in cause.into_iter().chain(steps(updates, &group.update, job.kind.is_system())) {
                    cx.out.line(format_args!("    {note}"))?;
                }
            }
        }
        for AllocStub { name, id, .. } in &plan.annotations.preempted_allocs {
            cx.out.styled(WARN, format_args!("  {name} ({}) is stopped to make room.", self.detail.id(id)))?;
        }
        let hidden = plan.annotations.hidden_preemptions();
        if hidden > 0 {
            let copies = counted(
                hidden,
                "copy of a job that this token may not read is",
                "copies of jobs that this token may not read are",
            );
            cx.out.styled(WARN, format_args!("  {copies} stopped to make room."))?;
        }
        for note in plan.paths_left.iter().chain(&plan.missing_inputs) {
            cx.out.styled(WARN, format_args!("  {note}"))?;
        }
        show_unplaced(cx, unplaced)
    }

    /// Why allocations are replaced, given the fields that force it.
    fn cause(&self, mut fields: Vec<String>) -> Option<String> {
        let more = fields.split_off(fields.len().min(FIELDS_NAMED_MAX)).len();
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        if fields.is_empty() {
            return self.redeploy.then(|| "Forced by -redeploy.".to_owned());
        }
        Some(format!("Forced by {}{more}.", fields.join(", ")))
    }
}

/// A sentence for each stage of the deployment.
fn steps(updates: &GroupUpdates, policy: &Update, is_system: bool) -> Vec<String> {
    if policy.max_parallel == 0 {
        return Vec::new();
    }
    let mut notes = Vec::new();
    if updates.canary > 0 {
        let place = if is_system { "in place of old copies" } else { "beside the old copies" };
        let promotion = if policy.auto_promote { "by itself once healthy" } else { "with `drover job promote`" };
        notes.push(format!("First {} {place}, promoted {promotion}.", counted(updates.canary, "canary", "canaries")));
    }
    let steps = updates.destructive_update.saturating_sub(updates.canary).div_ceil(policy.max_parallel);
    if steps > 0 {
        let proof = match policy.health_check {
            HealthCheck::Checks => format!("been healthy for {}", policy.step_time(is_system)),
            HealthCheck::TaskStates => format!("run for {}", policy.step_time(is_system)),
            HealthCheck::Manual => "been marked healthy".to_owned(),
        };
        let then = if updates.canary > 0 { "Then" } else { "It takes" };
        let steps = counted(steps, "step", "steps");
        notes.push(format!("{then} {steps}. A step ends when its new copies have {proof}."));
    }
    if policy.auto_revert {
        notes.push("If it fails, the job goes back to its latest stable version.".into());
    }
    notes
}

fn starts_or_stops(updates: &GroupUpdates) -> bool {
    [updates.place, updates.stop, updates.migrate, updates.destructive_update] != [0; 4]
}

/// `max_parallel` is how many are replaced at a time, or 0 for all at once.
fn summarize(updates: &GroupUpdates, max_parallel: u32) -> String {
    let replaced = match max_parallel {
        _ if updates.destructive_update == 1 => "replaced".to_owned(),
        1 => "replaced, one at a time".to_owned(),
        2.. if max_parallel < updates.destructive_update => format!("replaced, {max_parallel} at a time"),
        _ => "replaced, all at once".to_owned(),
    };
    let steps = [
        (updates.place, "started"),
        (updates.destructive_update, &replaced),
        (updates.in_place_update, "updated in place, without a restart"),
        (updates.migrate, "moved"),
        (updates.stop, "stopped"),
        (updates.ignore, "unchanged"),
    ];
    let steps = steps.into_iter().filter(|&(count, _)| count > 0);
    let words: Vec<_> = steps.map(|(count, what)| format!("{} {what}", counted(count, "copy", "copies"))).collect();
    if words.is_empty() { "nothing is started.".to_owned() } else { words.join("; ") + "." }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_describes_the_whole_deployment_and_its_pace() {
        let rolling = GroupUpdates { destructive_update: 3, place: 1, ..GroupUpdates::default() };
        assert_eq!(summarize(&rolling, 1), "1 copy started; 3 copies replaced, one at a time.");
        assert_eq!(summarize(&rolling, 5), "1 copy started; 3 copies replaced, all at once.");
        let quiet = GroupUpdates { in_place_update: 2, ..GroupUpdates::default() };
        assert_eq!(
            (summarize(&quiet, 1).as_str(), starts_or_stops(&quiet)),
            ("2 copies updated in place, without a restart.", false)
        );
    }
}
