//! `drover why`.

use anyhow::Result;
use clap::Args;
use drover_model::reason;
use drover_model::service::UnhealthyReason;

use super::client::{Client, decode, path};
use super::output::{DIM, short};
use super::{Context, DONE, NOT_RUNNING, Outcome, alloc, find};

/// How many failed tasks have their output shown, and how much of it.
const FAILURES_SHOWN_MAX: usize = 3;
const LAST_LINES: usize = 5;

#[derive(Args)]
pub struct Why {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let (namespace, job, alloc) = match find::maybe_job(&client, &self.name)? {
            Some(job) => (job.namespace, job.id, None),
            None => {
                let alloc = find::maybe_alloc(&client, &self.name)?.ok_or_else(|| find::no_job(&client, &self.name))?;
                (alloc.namespace.clone(), alloc.job_id.clone(), Some(alloc))
            }
        };
        let client = client.in_namespace(&namespace);
        let node = self.node.map(|node| find::node(&client, &node)).transpose()?.map(|node| node.id);
        let answer = client.get(path!("/v1/job/{}/why", job)).maybe("node", node).value()?;
        let mut why: reason::Why = decode(answer)?;
        let mut running = why.all_running();
        if let Some(alloc) = alloc {
            why.groups.retain(|group| *group.name == alloc.task_group);
            running = matches!(alloc.client_status.as_str(), "running" | "complete") && alloc.desired_status == "run";
            if !self.json {
                cx.out.line(format_args!("{}\n", alloc::in_brief(&client, &alloc.id)?))?;
            }
        }
        refresh_checks(&client, &mut why);
        if self.json {
            cx.out.json(&why)?
        } else {
            show(cx, &client, &why)?
        }
        if running { DONE } else { Ok(NOT_RUNNING.into()) }
    }
}

/// The servers know only the output with which a check began to fail.
fn refresh_checks(client: &Client, why: &mut reason::Why) {
    let ailing = why.groups.iter_mut().flat_map(|group| &mut group.copies).filter(|copy| !copy.ailments.is_empty());
    for copy in ailing.take(FAILURES_SHOWN_MAX) {
        let mut latest = alloc::latest_checks(client, &copy.alloc.to_string()).unwrap_or_default();
        for ailment in &mut copy.ailments {
            if let UnhealthyReason::Check { check, .. } = ailment
                && let Some(latest) = latest.remove(&check.id).filter(|it| it.health == check.health.to_string())
            {
                check.output = latest.output;
            }
        }
    }
}

pub fn ask(client: &Client, job: &str) -> Result<reason::Why> {
    client.get(path!("/v1/job/{}/why", job)).read()
}

/// The explanation, and the last words of tasks that have failed.
pub fn show(cx: &Context, client: &Client, why: &reason::Why) -> Result<()> {
    cx.out.line(why)?;
    show_last_words(cx, client, why.root().failures().map(|(copy, _)| copy))
}

/// The end of the output of the tasks that have failed among `copies`.
pub fn show_last_words<'a>(
    cx: &Context,
    client: &Client,
    copies: impl Iterator<Item = &'a reason::AllocWhy>,
) -> Result<()> {
    for (copy, failure) in copies.filter_map(|copy| Some((copy, copy.standing.failure()?))).take(FAILURES_SHOWN_MAX) {
        let (id, task) = (copy.alloc.to_string(), &failure.task);
        // The token may not cover logs, or the node may be gone. The explanation stands without them.
        let last =
            |stream| alloc::last_lines(client, &id, task, stream, LAST_LINES).ok().filter(|lines| !lines.is_empty());
        if let Some((stream, lines)) = ["stderr", "stdout"].into_iter().find_map(|stream| Some((stream, last(stream)?)))
        {
            cx.out.line(format_args!("\nThe end of {task}'s {stream} in {}:", short(&id)))?;
            cx.out.copy_lines(lines.as_slice(), DIM, "  | ")?;
        }
    }
    Ok(())
}
