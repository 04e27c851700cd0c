//! `drover job status` and `drover job allocs`.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::parent;
use crate::client::{Client, path};
use crate::output::{Detail, Facts, Format, Table};
use crate::records::{Counts, Eval, Job, Summary};
use crate::{Context, DONE, Outcome, alloc, deployment, eval, find, why};

#[derive(Args)]
pub struct Status {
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

impl Status {
    pub fn of(job: Option<String>, detail: Detail, format: Format) -> Self {
        Self { job, short: false, evals: false, all_allocs: false, detail, format }
    }

    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let jobs = match &self.job {
            Some(typed) => vec![find::job(&client, typed)?.0],
            None => client.get("/v1/jobs").read()?,
        };
        match jobs.as_slice() {
            _ if self.format.is_set() => {
                let each = |job: &Job| self.as_json(&client.in_namespace(&job.namespace), &job.id);
                self.format.print(cx, &jobs.iter().map(each).collect::<Result<_>>()?)?;
            }
            [job] if self.job.is_some() => self.print(cx, &client.in_namespace(&job.namespace), job)?,
            _ => print_list(cx, &jobs, self.detail)?,
        }
        DONE
    }

    fn as_json(&self, client: &Client, id: &str) -> Result<Value> {
        let part = |name| client.get(path!("/v1/job/{}/{}", id, name));
        Ok(json!({
            "Summary": part("summary").value()?,
            "Allocations": part("allocations").flag("all", self.all_allocs).value()?,
            "LatestDeployment": part("deployment").value()?,
            "Evaluations": part("evaluations").value()?,
        }))
    }

    fn print(&self, cx: &Context, client: &Client, job: &Job) -> Result<()> {
        let facts = Facts::default()
            .with("ID", &job.id)
            .with("Name", if job.name == job.id { "" } else { &job.name })
            .with("Namespace", &job.namespace)
            .with("Parent", &job.parent_id)
            .with("Type", job.role())
            .with("Priority", job.priority)
            .with("Datacenters", job.datacenters.join(", "))
            .with("Node pool", &job.node_pool)
            .with("Submitted", self.detail.time(job.submit_time))
            .with("Status", job.standing());
        parent::describe(facts, job).print(cx.out)?;
        if self.short {
            return Ok(());
        } else if job.is_parent() {
            return parent::print_runs(cx, client, job, self.detail);
        }
        let part = |name| client.get(path!("/v1/job/{}/{}", job.id, name));
        cx.out.heading("Groups")?;
        print_groups(cx, &part("summary").read()?)?;
        if let Some(latest) = part("deployment").read::<Option<deployment::Deployment>>()? {
            cx.out.heading("Latest deployment")?;
            deployment::print(cx, &latest, self.detail)?;
        }
        let why = why::ask(client, &job.id)?;
        let has_news = why.groups.iter().any(|group| group.unplaced.is_some() || !group.data.is_empty());
        if !job.stop && (!why.all_running() || why.rollout.is_some() || has_news) {
            cx.out.heading("Why")?;
            why::show(cx, client, &why)?;
        }
        if self.evals || self.detail.verbose {
            cx.out.heading("Evaluations")?;
            eval::print_list(cx, &part("evaluations").read::<Vec<Eval>>()?, self.detail)?;
        }
        cx.out.heading("Allocations")?;
        let allocs = part("allocations").flag("all", self.all_allocs).query("task_states", false).read()?;
        alloc::print_list(cx, allocs, self.detail)
    }
}

fn print_groups(cx: &Context, summary: &Summary) -> Result<()> {
    let mut table = Table::new(["Group", "Queued", "Starting", "Running", "Failed", "Complete", "Lost", "Unknown"]);
    for (group, Counts { queued, starting, running, failed, complete, lost, unknown }) in &summary.summary {
        table.row([group, queued, starting, running, failed, complete, lost, unknown]);
    }
    table.print(cx.out, "No groups.")
}

pub fn print_list(cx: &Context, jobs: &[Job], detail: Detail) -> Result<()> {
    let all_namespaces = cx.connection.namespace().is_some_and(|namespace| namespace == "*");
    let mut table = Table::new(["ID", "Namespace", "Type", "Priority", "Status", "Running", "Queued", "Submitted"]);
    for job in jobs {
        let total = |count: fn(&Counts) -> u64| job.job_summary.summary.values().map(count).sum::<u64>();
        let runs = &job.job_summary.children;
        let (running, queued) = (total(|it| it.running) + runs.running, total(|it| it.queued) + runs.pending);
        let namespace = if all_namespaces { job.namespace.as_str() } else { "" };
        table.row([
            &job.id,
            &namespace,
            &job.role(),
            &job.priority,
            &job.standing(),
            &running,
            &queued,
            &detail.time(job.submit_time),
        ]);
    }
    table.print(cx.out, "No jobs.")
}

#[derive(Args)]
pub struct Allocs {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let allocs = client.get(path!("/v1/job/{}/allocations", job.id)).flag("all", self.all).value()?;
        self.format.show(cx, allocs, |allocs| alloc::print_list(cx, allocs, self.detail))
    }
}
