//! `drover job status` and `drover job allocs`.

use anyhow::Result;
use clap::Args;
use drover_client::Client;
use drover_command::describe::JobType;
use drover_command::{Context, DONE, Detail, Format, FoundJob, Outcome, describe, explain, find};
use drover_terminal::{Facts, Table, or_empty};
use drover_wire::job::{GroupSummary, Job, JobAllocsQuery, JobStub, JobSummary};
use serde::Serialize;
use serde_json::Value;

use super::parent;
use crate::commands::{alloc, deployment, eval};

#[derive(Args)]
pub(crate) struct Status {
    /// The job, or the start of its name
    job: Option<String>,
    /// Leave out the groups, reasons and allocations
    #[arg(long)]
    short: bool,
    /// List its evaluations too
    #[arg(long)]
    evals: bool,
    /// Include allocations of an earlier job of the same name
    #[arg(long)]
    all_allocs: bool,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

/// What `-json` gives for each job: four of the agent's answers, whole.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Report {
    summary: Value,
    allocations: Value,
    latest_deployment: Value,
    evaluations: Value,
}

impl Status {
    pub(crate) fn new(job: Option<String>, detail: Detail, format: Format) -> Self {
        Self { job, short: false, evals: false, all_allocs: false, detail, format }
    }

    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self.job.as_ref().map(|typed| find::job(&client, typed)).transpose()? {
            Some(job) if self.format.is_set() => self.format.print(cx, &[self.report(&job.client, &job.id)?])?,
            Some(job) => self.print(cx, &job)?,
            None if self.format.is_set() => {
                let jobs = client.jobs().list().send()?;
                let reports = jobs.iter().map(|job| self.report(&client.in_namespace(&job.namespace), &job.id));
                self.format.print(cx, &reports.collect::<Result<Vec<_>>>()?)?;
            }
            None => print_list(cx, &client.jobs().list().send()?, self.detail)?,
        }
        DONE
    }

    fn report(&self, client: &Client, id: &str) -> Result<Report> {
        let job = client.job(id);
        Ok(Report {
            summary: job.summary().response()?.json()?,
            allocations: job
                .allocs()
                .with(JobAllocsQuery { all: self.all_allocs, ..JobAllocsQuery::default() })
                .response()?
                .json()?,
            latest_deployment: job.latest_deployment().response()?.json()?,
            evaluations: job.evals().response()?.json()?,
        })
    }

    fn print(&self, cx: &Context, found: &FoundJob) -> Result<()> {
        let job = found.read()?;
        let Job { spec, state, .. } = &job;
        let facts = Facts::default()
            .with("ID", &spec.id)
            .with("Name", if spec.name == spec.id { "" } else { &spec.name })
            .with("Namespace", &spec.namespace)
            .with("Parent", or_empty(state.parent_id.as_ref()))
            .with("Type", found.job_type)
            .with("Priority", spec.priority)
            .with("Datacenters", spec.datacenters.join(", "))
            .with("Node pool", &spec.node_pool)
            .with("Submitted", self.detail.time(state.submit_time))
            .with("Status", describe::job_status(state));
        parent::add_facts(facts, &job).print(cx.out)?;
        if self.short {
            return Ok(());
        } else if found.job_type.is_parent() {
            return parent::print_runs(cx, found, state.stop, self.detail);
        }
        let api = found.api();
        cx.out.heading("Groups")?;
        print_groups(cx, &api.summary().send()?)?;
        if let Some(latest) = api.latest_deployment().send()? {
            cx.out.heading("Latest deployment")?;
            deployment::print(cx, &latest, self.detail)?;
        }
        let why = api.why().send()?;
        let has_notes = explain::has_unplaced(&why) || why.groups.iter().any(|group| !group.data.is_empty());
        let needs_explaining = !why.is_healthy() || why.rollout.is_some() || has_notes;
        if needs_explaining && !state.stop {
            cx.out.heading("Why")?;
            explain::show(cx, &found.client, &why)?;
        }
        if self.evals || self.detail.verbose {
            cx.out.heading("Evaluations")?;
            eval::print_list(cx, &api.evals().send()?, self.detail)?;
        }
        cx.out.heading("Allocations")?;
        let query = JobAllocsQuery { all: self.all_allocs, task_states: Some(false), resources: false };
        alloc::print_list(cx, api.allocs().with(query).send()?, self.detail)
    }
}

fn print_groups(cx: &Context, summary: &JobSummary) -> Result<()> {
    let mut table = Table::new(["Group", "Queued", "Starting", "Running", "Failed", "Complete", "Lost", "Unknown"]);
    for (group, GroupSummary { queued, starting, running, failed, complete, lost, unknown }) in &summary.summary {
        table.row([group, queued, starting, running, failed, complete, lost, unknown]);
    }
    table.print(cx.out, "No groups.")
}

pub(crate) fn print_list(cx: &Context, jobs: &[JobStub], detail: Detail) -> Result<()> {
    let all_namespaces = cx.connection.namespace().is_some_and(|namespace| namespace == "*");
    let mut table = Table::new(["ID", "Namespace", "Type", "Priority", "Status", "Running", "Queued", "Submitted"]);
    for job in jobs {
        let JobSummary { summary, children, .. } = &job.job_summary;
        let running = summary.values().map(|group| group.running).sum::<u32>() + children.running;
        let queued = summary.values().map(|group| group.queued).sum::<u32>() + children.pending;
        let namespace = if all_namespaces { job.namespace.as_str() } else { "" };
        table.row([
            &job.id,
            &namespace,
            &JobType::of_stub(job),
            &job.priority,
            &describe::job_status(&job.state),
            &running,
            &queued,
            &detail.time(job.state.submit_time),
        ]);
    }
    table.print(cx.out, "No jobs.")
}

#[derive(Args)]
pub(crate) struct Allocs {
    /// The job, or the start of its name
    job: String,
    /// Include allocations of an earlier job of the same name
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Allocs {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let response =
            job.api().allocs().with(JobAllocsQuery { all: self.all, ..JobAllocsQuery::default() }).response()?;
        self.format.show(cx, &response, |allocs| alloc::print_list(cx, allocs, self.detail))
    }
}
