//! How a periodic or parameterized job is shown: when it launches next, and what became of its runs.

use anyhow::{Context as _, Result, bail};
use drover_model::Timestamp;
use drover_model::launch::zone;

use crate::client::{Client, path, unless_missing};
use crate::output::{Detail, Facts, Table, span};
use crate::records::{Children, Job, Launch, Summary, records};
use crate::{Context, why};

records! {
    struct Launches {
        launches: Vec<Launch>,
    }
}

/// On the clocks of the job's own time zone, and how far away that is.
pub(crate) fn launch_time(at: Timestamp, time_zone: &str) -> String {
    let left = span(at.since(std::time::SystemTime::now().into()).as_secs() + 1);
    let local = zone(time_zone).ok().zip(jiff::Timestamp::from_second(at.seconds()).ok());
    let local = local.map(|(zone, moment)| moment.to_zoned(zone).strftime("%FT%T%:z").to_string());
    format!("{} (in {left})", local.unwrap_or_else(|| at.to_string()))
}

/// What launches the next run, as the end of a sentence about the job.
pub(crate) fn outlook(job: &drover_model::Job, next: Option<Timestamp>) -> String {
    match (&job.periodic, next) {
        (Some(periodic), Some(at)) => format!("Its next launch is at {}.", launch_time(at, &periodic.time_zone)),
        _ if job.parameterized.is_some() => format!("`drover job dispatch {}` launches a run of it.", job.id),
        _ => "Its schedule is not enabled, so it launches nothing.".into(),
    }
}

/// The facts that only a parent has.
pub(crate) fn describe(mut facts: Facts, job: &Job) -> Facts {
    if let Some(periodic) = job.schedule() {
        let crons: Vec<_> = periodic.expressions().map(String::as_str).collect();
        let next = job.next_launch.map(|at| launch_time(at, &periodic.time_zone));
        facts = facts
            .with("Schedule", format_args!("{} ({})", crons.join("; "), periodic.time_zone))
            .with("Overlap", if periodic.prohibit_overlap { "prohibited" } else { "allowed" })
            .with("Next launch", next.as_deref().unwrap_or("none"));
    }
    if let Some(rules) = job.parameters() {
        facts = facts
            .with("Payload", rules.payload)
            .with("Required meta", rules.meta_required.join(", "))
            .with("Optional meta", rules.meta_optional.join(", "))
            .with("At a time", rules.max_concurrent.map(|most| format!("at most {most}")).unwrap_or_default());
    }
    facts
}

/// The newest of its recent launches that was not skipped.
pub(crate) fn latest_run(client: &Client, job: &Job) -> Result<Job> {
    let Launches { launches } = client.get(path!("/v1/job/{}/launches", job.id)).read()?;
    let Some(id) = launches.into_iter().find_map(|launch| launch.job) else {
        bail!("{0} has launched no run lately: see `drover job status {0}`", job.id);
    };
    let run = unless_missing(client.get(path!("/v1/job/{}", id)).read())?;
    run.with_context(|| format!("{id}, the latest run of {}, has been collected", job.id))
}

pub(crate) fn print_runs(cx: &Context, client: &Client, job: &Job, detail: Detail) -> Result<()> {
    let part = |name| client.get(path!("/v1/job/{}/{}", job.id, name));
    let Children { pending, running, dead } = part("summary").read::<Summary>()?.children;
    cx.out.heading("Runs")?;
    cx.out.line(format_args!("{pending} pending, {running} running, {dead} ended."))?;

    cx.out.heading("Recent launches")?;
    let mut table = Table::new(["ID", "Due", "Status", "Took", "Cause"]);
    for Launch { job, time, status, start_time, end_time, cause } in part("launches").read::<Launches>()?.launches {
        let took = start_time.zip(end_time).map(|(start, end)| end.since(start).as_secs_f64().round() as u64);
        let took = took.map(span).unwrap_or_default();
        table.row([&job.as_deref().unwrap_or("-"), &detail.time(time), &status, &took, &cause]);
    }
    table.print(cx.out, "None yet.")?;
    let why = why::ask(client, &job.id)?;
    if !job.stop && !why.all_running() {
        cx.out.heading("Why")?;
        why::show(cx, client, &why)?;
    }
    Ok(())
}
