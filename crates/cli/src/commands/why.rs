//! `drover why`.

use clap::Args;
use drover_client::Client;
use drover_command::ports::{self, SilentPort};
use drover_command::{Context, DONE, NOT_RUNNING, Outcome, explain, find};
use drover_model::alloc::progress::AllocStatus;
use drover_model::alloc::service::UnhealthyReason;
use drover_model::reason;
use drover_wire::alloc::DesiredStatus;
use drover_wire::job::WhyQuery;
use serde::Serialize;

use super::alloc;

const SILENT_PORTS_SHOWN_MAX: usize = 10;

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    why: &'a reason::Why,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    silent_ports: &'a [SilentPort],
}

#[derive(Args)]
pub(crate) struct Why {
    /// A job, or an allocation's id
    name: String,
    /// Also say how this node stands
    #[arg(long)]
    node: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Why {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let (client, job, alloc) = match find::maybe_job(&client, &self.name)? {
            Some(job) => (job.client, job.id, None),
            None => {
                let alloc = find::maybe_alloc(&client, &self.name)?.ok_or_else(|| find::no_job(&client, &self.name))?;
                (client.in_namespace(&alloc.namespace), alloc.job_id.to_string(), Some(alloc))
            }
        };
        let node = find::node_id(&client, self.node.as_deref())?;
        let mut why = client.job(&job).why().with(WhyQuery { node }).send()?;
        let mut is_healthy = why.is_healthy();
        let silent_ports = ports::silent_of_job(&client, &why, alloc.as_ref().map(|alloc| alloc.id));
        if let Some(alloc) = alloc {
            why.groups.retain(|group| group.name == alloc.task_group);
            is_healthy = matches!(alloc.client_status, AllocStatus::Running | AllocStatus::Complete)
                && alloc.desired_status == DesiredStatus::Run;
            if !self.json {
                cx.out.line(format_args!("{}\n", alloc::summary(&client, alloc.id)?))?;
            }
        }
        refresh_checks(&client, &mut why);
        if self.json {
            cx.out.json(&Report { why: &why, silent_ports: &silent_ports })?;
        } else {
            explain::show(cx, &client, &why)?;
            for port in silent_ports.iter().take(SILENT_PORTS_SHOWN_MAX) {
                cx.out.line(format_args!("\n{port}."))?;
            }
            if let Some(more @ 1..) = silent_ports.len().checked_sub(SILENT_PORTS_SHOWN_MAX) {
                cx.out.line(format_args!("\nThere are {more} more such ports, which `-json` lists."))?;
            }
        }
        if is_healthy && silent_ports.is_empty() { DONE } else { Ok(NOT_RUNNING.into()) }
    }
}

/// Asks nodes for their checks' latest output, since the servers know only that with which a check began to fail.
fn refresh_checks(client: &Client, why: &mut reason::Why) {
    let unhealthy =
        why.groups.iter_mut().flat_map(|group| &mut group.allocs).filter(|alloc| !alloc.unhealthy_reasons.is_empty());
    for alloc in unhealthy.take(explain::FAILURES_SHOWN_MAX) {
        let mut latest =
            alloc::latest_checks(client, alloc.alloc).and_then(|checks| checks.decode()).unwrap_or_default();
        for reason in &mut alloc.unhealthy_reasons {
            if let UnhealthyReason::Check { check, .. } = reason
                && let Some(latest) = latest.remove(&check.id).filter(|latest| latest.health == check.health)
            {
                check.output = latest.output;
            }
        }
    }
}
