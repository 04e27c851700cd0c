//! `drover job dispatch` and `drover job periodic force`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use drover_client::{Client, Optional, WriteRequest, resources};
use drover_command::{Context, DONE, Detail, Outcome, find, word};
use drover_model::job::Texts;
use drover_model::launch::{self, PAYLOAD_BYTES_MAX};
use drover_wire::Base64;
use drover_wire::launch::{DispatchRequest, LaunchReceipt};

use crate::follow::{Follower, cannot_follow};

#[derive(Args)]
pub(crate) struct Dispatch {
    /// The parameterized job, or the start of its name
    job: String,
    /// The file that holds the payload, or - for standard input
    payload: Option<PathBuf>,
    /// A value for one of the job's `meta_required` or `meta_optional`
    #[arg(long, value_name = "KEY=VALUE")]
    meta: Vec<String>,
    /// Dispatch nothing if a job has been dispatched with this token
    #[arg(long, value_name = "TOKEN")]
    idempotency_token: Option<String>,
    /// A word to put into the new job's id
    #[arg(long, value_name = "WORD")]
    id_prefix_template: Option<String>,
    /// In place of the job's own priority
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    priority: Option<u32>,
    #[command(flatten)]
    following: Following,
}

#[derive(Subcommand)]
pub(crate) enum Periodic {
    /// Launch a run now, even beside another
    Force {
        /// The periodic job, or the start of its name
        job: String,
        #[command(flatten)]
        following: Following,
    },
}

#[derive(Args)]
pub(crate) struct Following {
    /// Return as soon as the run is stored
    #[arg(long)]
    detach: bool,
    /// Wait until the run has ended, and exit 1 unless it succeeded
    #[arg(long, conflicts_with = "detach")]
    wait: bool,
    #[command(flatten)]
    detail: Detail,
}

impl Dispatch {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let request = DispatchRequest {
            job_id: None,
            meta: meta(&self.meta)?,
            payload: Base64(self.payload.as_deref().map(read_payload).transpose()?.unwrap_or_default().into()),
            idempotency_token: self.idempotency_token,
            id_prefix_template: self.id_prefix_template,
            priority: self.priority,
        };
        let (receipt, client) = launch(cx, &self.job, |job| job.dispatch(&request))?;
        let id = &receipt.dispatched_job_id;
        if let Some(token) = request.idempotency_token.filter(|_| receipt.existing) {
            cx.out.line(format_args!("Job {id:?} was already dispatched with the token {token:?}."))?;
        } else {
            // Scripts find the id by these words of Nomad's.
            cx.out.line(format_args!("Dispatched Job ID = {id}"))?;
        }
        self.following.follow(cx, &client, &receipt)
    }
}

impl Periodic {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let Self::Force { job, following } = self;
        let (receipt, client) = launch(cx, &job, |job| job.force_periodic())?;
        cx.out.line(format_args!("{} is launched.", receipt.dispatched_job_id))?;
        following.follow(cx, &client, &receipt)
    }
}

/// Tries the name as it is first, since a token may be allowed to launch a job and not to read it.
fn launch(
    cx: &Context,
    typed: &str,
    request: impl Fn(resources::Job<'_>) -> WriteRequest<LaunchReceipt>,
) -> Result<(LaunchReceipt, Client)> {
    let client = cx.client()?;
    if find::may_be_exact(&client, typed)
        && let Some(receipt) = request(client.job(typed)).send().optional()?
    {
        return Ok((receipt, client));
    }
    let job = find::parent(&client, typed)?;
    Ok((request(job.api()).send()?, job.client))
}

impl Following {
    fn follow(&self, cx: &Context, client: &Client, receipt: &LaunchReceipt) -> Outcome {
        if let Some(outcome) = receipt.collected_as {
            cx.out.line(format_args!("It has been garbage collected. Its outcome: {}.", word(outcome)))?;
            return Ok(u8::from(self.wait && outcome != launch::Outcome::Succeeded).into());
        }
        match receipt.eval_id {
            Some(eval) if self.detach => cx.done(format_args!("Evaluation ID     = {}", self.detail.id(eval))),
            None if !self.wait => DONE,
            eval => Follower { cx, client, detail: self.detail }
                .batch(&receipt.dispatched_job_id, eval, self.wait)
                .map_err(cannot_follow),
        }
    }
}

fn meta(pairs: &[String]) -> Result<Texts> {
    let mut meta = Texts::new();
    for pair in pairs {
        let (key, value) =
            pair.split_once('=').ok_or_else(|| anyhow!("-meta takes KEY=VALUE, and {pair:?} has no ="))?;
        ensure!(meta.insert(key.into(), value.into()).is_none(), "-meta gives {key:?} twice");
    }
    Ok(meta)
}

/// Reads bytes and not text, since only the task knows what they mean.
fn read_payload(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(PAYLOAD_BYTES_MAX as u64 + 1).read_to_end(&mut bytes);
    let read = if path == "-" { read(&mut io::stdin()) } else { File::open(path).and_then(|mut file| read(&mut file)) };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= PAYLOAD_BYTES_MAX, "the payload is over the limit of {PAYLOAD_BYTES_MAX} bytes");
    Ok(bytes)
}
