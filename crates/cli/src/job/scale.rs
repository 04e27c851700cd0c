//! `drover job scale` and `drover job scaling-events`.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail};
use clap::Args;
use serde_json::json;

use super::replan::Following;
use crate::client::{Client, path};
use crate::output::{Detail, Format, Table, counted};
use crate::records::records;
use crate::{Context, Outcome, find};

records! {
    struct ScaleStatus {
        #[serde(rename = "JobID")]
        job_id: String,
        task_groups: BTreeMap<String, GroupScale>,
    }

    struct GroupScale {
        events: Vec<Event>,
    }

    struct Event {
        count: Option<u32>,
        previous_count: u32,
        message: String,
        error: bool,
        #[serde(rename = "EvalID")]
        eval_id: String,
        time: i64,
    }
}

/// A job's counts, and a client in its namespace. A token that may scale a job need not be able to read it.
fn status_of(cx: &Context, typed: &str) -> Result<(serde_json::Value, Client)> {
    let client = cx.client()?;
    if !typed.is_empty()
        && client.namespace.as_deref() != Some("*")
        && let Some(status) = client.get(path!("/v1/job/{}/scale", typed)).find()?
    {
        return Ok((status, client));
    }
    let (job, client) = find::job(&client, typed)?;
    Ok((client.get(path!("/v1/job/{}/scale", job.id)).value()?, client))
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub struct Scale {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let (status, client) = status_of(cx, &self.job)?;
        let ScaleStatus { job_id: job, task_groups } = crate::client::decode(status)?;
        let groups: Vec<_> = task_groups.keys().map(String::as_str).collect();
        let group = match (self.group.as_deref(), groups.as_slice()) {
            (None, &[only]) => only,
            (None, _) => bail!("{job} has several groups. Name one before the count: {}", groups.join(", ")),
            (Some(group), _) => (groups.contains(&group).then_some(group))
                .with_context(|| format!("{job} has no group {group:?}. It has: {}", groups.join(", ")))?,
        };
        let request = json!({
            "Target": { "Group": group },
            "Count": self.count,
            "JobModifyIndex": self.check_index,
            "Message": "asked for with `drover job scale`",
        });
        let receipt = client.put(path!("/v1/job/{}/scale", job), request).read()?;
        cx.out
            .line(format_args!("The group {group} of {job} is scaled to {}.", counted(self.count, "copy", "copies")))?;
        self.following.until_running(cx, &client, &job, &receipt)
    }
}

#[derive(Args)]
pub struct ScalingEvents {
    /// The job, or the start of its name
    job: String,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl ScalingEvents {
    pub fn run(self, cx: &Context) -> Outcome {
        self.format.show(cx, status_of(cx, &self.job)?.0, |status: ScaleStatus| {
            let groups = status.task_groups.iter();
            let mut events: Vec<_> =
                groups.flat_map(|(name, it)| it.events.iter().map(move |event| (name, event))).collect();
            events.sort_by_key(|(_, event)| std::cmp::Reverse(event.time));
            let mut table = Table::new(["Group", "Count", "Before", "When", "Evaluation", "Message"]);
            for (group, Event { count, previous_count, message, error, eval_id, time }) in events {
                let count = count.map_or("-".into(), |count| count.to_string());
                let message = format!("{}{message}", if *error { "error: " } else { "" });
                table.row([
                    group,
                    &count,
                    previous_count,
                    &self.detail.time(*time),
                    &self.detail.id(eval_id),
                    &message,
                ]);
            }
            table.print(cx.out, "It has not been scaled.")
        })
    }
}
