//! `drover job action`.

use anyhow::{Context as _, bail, ensure};
use clap::Args;

use crate::alloc::Attachment;
use crate::client::path;
use crate::records::{Alloc, records};
use crate::{Context, Outcome, find};

#[derive(Args)]
pub struct Action {
    /// The name of the `action` block
    action: String,
    /// The job, or the start of its name
    #[arg(long)]
    job: String,
    /// The start of an allocation's id [default: the newest that runs]
    #[arg(long, value_name = "ID")]
    alloc: Option<String>,
    /// The group, if several have such an action
    #[arg(long)]
    group: Option<String>,
    /// The task, if several have such an action
    #[arg(long)]
    task: Option<String>,
    #[command(flatten)]
    attachment: Attachment,
}

records! {
    struct Offer {
        name: String,
        task_group_name: String,
        task_name: String,
    }
}

impl Action {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let named = self.alloc.as_deref().map(|typed| find::alloc(&client, typed)).transpose()?;
        ensure!(named.as_ref().is_none_or(|alloc| alloc.job_id == job.id), "that is no allocation of {}", job.id);
        let group = named.as_ref().map(|alloc| &alloc.task_group).or(self.group.as_ref());

        let offers: Vec<Offer> = client.get(path!("/v1/job/{}/actions", job.id)).read()?;
        let fits = |offer: &&Offer| {
            offer.name == self.action
                && group.is_none_or(|group| *group == offer.task_group_name)
                && self.task.as_ref().is_none_or(|task| *task == offer.task_name)
        };
        let list = |offers: &[&Offer]| -> String {
            let line = |it: &&Offer| format!("\n  -group={} -task={} {}", it.task_group_name, it.task_name, it.name);
            offers.iter().map(line).collect()
        };
        let offer = match offers.iter().filter(fits).collect::<Vec<_>>()[..] {
            [only] => only,
            [] if offers.is_empty() => bail!("{} has no `action` block", job.id),
            [] => bail!("{} has no such action. It has:{}", job.id, list(&Vec::from_iter(&offers))),
            ref several => bail!("several tasks have that action. Choose one:{}", list(several)),
        };

        let alloc = match named {
            Some(alloc) => alloc,
            None => {
                let mut allocs: Vec<Alloc> = client.get(path!("/v1/job/{}/allocations", job.id)).read()?;
                allocs.retain(|it| it.task_group == offer.task_group_name && it.client_status == "running");
                let newest = allocs.into_iter().max_by_key(|it| (it.desired_status == "run", it.create_index));
                newest.with_context(|| format!("no copy is running. `drover why {}` says why.", job.id))?
            }
        };
        let request = client.get(path!("/v1/job/{}/action", job.id)).query("action", &offer.name);
        self.attachment.converse(cx, request.query("allocID", alloc.id).query("task", &offer.task_name))
    }
}
