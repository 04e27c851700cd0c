//! `drover job scale` and `drover job scaling-events`.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use clap::Args;
use drover_client::{Client, Optional, Response};
use drover_command::{Context, Detail, Format, Outcome, find};
use drover_model::Index;
use drover_terminal::{Table, counted};
use drover_wire::scaling::{ScaleRequest, ScaleStatus, ScaleTarget, ScalingEvent};

use super::start::Following;

/// A job's counts, and a client in its namespace. A token that may scale a job need not be able to read it.
fn status_of(cx: &Context, typed: &str) -> Result<(Response<ScaleStatus>, Client)> {
    let client = cx.client()?;
    if find::may_be_exact(&client, typed)
        && let Some(status) = client.job(typed).scale_status().response().optional()?
    {
        return Ok((status, client));
    }
    let job = find::job(&client, typed)?;
    Ok((job.api().scale_status().response()?, job.client))
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub(crate) struct Scale {
    /// The job, or the start of its name
    job: String,
    /// The group, which a job with only one may leave out
    group: Option<String>,
    /// How many copies it is to have
    count: u32,
    /// Scale only if the job's modify index is this
    #[arg(long, value_name = "INDEX", default_value = "0", hide_default_value = true)]
    check_index: u64,
    #[command(flatten)]
    following: Following,
}

impl Scale {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let (status, client) = status_of(cx, &self.job)?;
        let ScaleStatus { job_id: job, task_groups, .. } = status.decode()?;
        let groups: Vec<_> = task_groups.keys().map(String::as_str).collect();
        let group = match (self.group.as_deref(), groups.as_slice()) {
            (None, &[only]) => only,
            (None, _) => bail!("{job} has several groups. Name one before the count: {}", groups.join(", ")),
            (Some(group), _) if groups.contains(&group) => group,
            (Some(group), _) => bail!("{job} has no group {group:?}. It has: {}", groups.join(", ")),
        };
        let request = ScaleRequest {
            target: ScaleTarget { group: group.to_owned(), ..ScaleTarget::default() },
            count: Some(self.count),
            job_modify_index: Index(self.check_index),
            message: "asked for with `drover job scale`".into(),
            ..ScaleRequest::default()
        };
        let receipt = client.job(&job).scale(&request).send()?;
        let count = counted(self.count, "copy", "copies");
        cx.out.line(format_args!("The group {group} of {job} is scaled to {count}."))?;
        self.following.until_running(cx, &client, &job, &receipt)
    }
}

#[derive(Args)]
pub(crate) struct ScalingEvents {
    /// The job, or the start of its name
    job: String,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl ScalingEvents {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        self.format.show(cx, &status_of(cx, &self.job)?.0, |status| {
            let mut events = Vec::new();
            for (name, group) in &status.task_groups {
                events.extend(group.events.iter().map(|event| (name, event)));
            }
            events.sort_by_key(|(_, event)| Reverse(event.time));
            let mut table = Table::new(["Group", "Count", "Before", "When", "Evaluation", "Message"]);
            for (group, ScalingEvent { count, previous_count, message, error, eval_id, time, .. }) in events {
                let count = count.map_or("-".into(), |count| count.to_string());
                let message = format!("{}{message}", if *error { "error: " } else { "" });
                table.row([
                    group,
                    &count,
                    previous_count,
                    &self.detail.time(*time),
                    &self.detail.optional_id(*eval_id),
                    &message,
                ]);
            }
            table.print(cx.out, "It has not been scaled.")
        })
    }
}
