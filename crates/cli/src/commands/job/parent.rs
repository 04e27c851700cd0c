//! How a periodic or parameterized job is shown: when it launches next, and what became of its runs.

use std::time::SystemTime;

use anyhow::{Context as _, Result, bail};
use drover_command::describe::JobType;
use drover_command::{Context, Detail, FoundJob, describe, explain};
use drover_model::Timestamp;
use drover_model::launch::zone;
use drover_terminal::{Facts, Table, human_duration, or_empty};
use drover_wire::job::{ChildrenSummary, Job};
use drover_wire::launch::Launch;

/// A launch's time on the clocks of the job's own time zone, and how far away that is.
fn launch_time(at: Timestamp, time_zone: &str) -> String {
    let left = human_duration(at.since(SystemTime::now().into()).as_secs() + 1);
    let local = zone(time_zone).map(|zone| describe::zoned(at, zone).strftime("%FT%T%:z").to_string());
    format!("{} (in {left})", local.unwrap_or_else(|_| at.to_string()))
}

/// A sentence on what launches the next run.
pub(crate) fn next_run(job: &drover_model::Job, next: Option<Timestamp>) -> String {
    match (&job.periodic, next) {
        (Some(periodic), Some(at)) => format!("Its next launch is at {}.", launch_time(at, &periodic.time_zone)),
        _ if job.parameterized.is_some() => format!("`drover job dispatch {}` launches a run of it.", job.id),
        _ => "Its schedule is not enabled, so it launches nothing.".into(),
    }
}

/// The facts that only a parent has.
pub(crate) fn add_facts(mut facts: Facts, job: &Job) -> Facts {
    if let Some(periodic) = &job.spec.periodic {
        let crons: Vec<_> = periodic.expressions().map(String::as_str).collect();
        let next = job.state.next_launch.map(|at| launch_time(at, &periodic.time_zone));
        facts = facts
            .with("Schedule", format_args!("{} ({})", crons.join("; "), periodic.time_zone))
            .with("Overlap", if periodic.prohibit_overlap { "prohibited" } else { "allowed" })
            .with("Next launch", next.as_deref().unwrap_or("none"));
    }
    if let Some(rules) = job.spec.parameterized.as_ref().filter(|_| JobType::of(job).parameterized) {
        facts = facts
            .with("Payload", rules.payload)
            .with("Required meta", rules.meta_required.join(", "))
            .with("Optional meta", rules.meta_optional.join(", "))
            .with("At a time", rules.max_concurrent.map(|most| format!("at most {most}")).unwrap_or_default());
    }
    facts
}

/// The newest of a parent's recent launches that was not skipped.
pub(crate) fn latest_run(parent: &FoundJob) -> Result<Job> {
    let Some(id) = parent.api().launches().send()?.launches.into_iter().find_map(|launch| launch.job_id) else {
        bail!("{0} has launched no run lately: see `drover job status {0}`", parent.id);
    };
    let run = parent.client.job(&id).get().find()?;
    run.with_context(|| format!("{id}, the latest run of {}, has been collected", parent.id))
}

pub(crate) fn print_runs(cx: &Context, parent: &FoundJob, is_stopped: bool, detail: Detail) -> Result<()> {
    let ChildrenSummary { pending, running, dead } = parent.api().summary().send()?.children;
    cx.out.heading("Runs")?;
    cx.out.line(format_args!("{pending} pending, {running} running, {dead} ended."))?;

    cx.out.heading("Recent launches")?;
    let mut table = Table::new(["ID", "Due", "Status", "Took", "Cause"]);
    for Launch { job_id, time, status, start_time, end_time, cause, .. } in parent.api().launches().send()?.launches {
        let took = start_time.zip(end_time).map(|(start, end)| end.since(start).as_secs_f64().round() as u64);
        table.row([
            &job_id.as_deref().unwrap_or("-"),
            &detail.time(time),
            &status,
            &or_empty(took.map(human_duration)),
            &cause,
        ]);
    }
    table.print(cx.out, "None yet.")?;
    let why = parent.api().why().send()?;
    if !is_stopped && !why.all_running() {
        cx.out.heading("Why")?;
        explain::show(cx, &parent.client, &why)?;
    }
    Ok(())
}
