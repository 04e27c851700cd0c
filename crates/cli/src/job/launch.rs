//! `drover job dispatch` and `drover job periodic force`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::{Args, Subcommand};
use drover_model::launch::PAYLOAD_BYTES_MAX;
use serde_json::{Value, json};

use crate::client::{Client, path};
use crate::follow::{Follower, cannot_follow};
use crate::output::Detail;
use crate::records::{Texts, records};
use crate::{Context, DONE, Outcome, find};

#[derive(Args)]
pub struct Dispatch {
    /// The parameterized job, or the start of its name
    job: String,
    /// The file that holds the payload, or - for standard input
    payload: Option<PathBuf>,
    /// A value for one of the job's `meta_required` or `meta_optional`
    #[arg(long, value_name = "KEY=VALUE")]
    meta: Vec<String>,
    /// Dispatch nothing if a job that was dispatched with this token is still known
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
pub enum Periodic {
    /// Launch a run now, even beside another
    Force {
        /// The periodic job, or the start of its name
        job: String,
        #[command(flatten)]
        following: Following,
    },
}

#[derive(Args)]
pub struct Following {
    /// Return as soon as the run is stored
    #[arg(long)]
    detach: bool,
    /// Wait until the run has ended, and exit 1 unless it succeeded
    #[arg(long, conflicts_with = "detach")]
    wait: bool,
    #[command(flatten)]
    detail: Detail,
}

records! {
    struct Launched {
        #[serde(rename = "DispatchedJobID")]
        job: String,
        #[serde(rename = "EvalID")]
        eval: String,
        existing: bool,
    }
}

impl Dispatch {
    pub fn run(self, cx: &Context) -> Outcome {
        let body = json!({
            "Meta": meta(&self.meta)?,
            "Payload": self.payload.as_deref().map(payload).transpose()?.map(|bytes| STANDARD.encode(bytes)),
            "IdempotencyToken": self.idempotency_token,
            "IdPrefixTemplate": self.id_prefix_template,
            "Priority": self.priority,
        });
        let (launched, client) = launch(cx, &self.job, "dispatch", &body)?;
        if let Some(token) = self.idempotency_token.filter(|_| launched.existing) {
            cx.out.line(format_args!("Job {:?} was already dispatched with the token {token:?}.", launched.job))?;
        } else {
            // Scripts find the id by these words of Nomad's.
            cx.out.line(format_args!("Dispatched Job ID = {}", launched.job))?;
        }
        self.following.follow(cx, &client, &launched)
    }
}

impl Periodic {
    pub fn run(self, cx: &Context) -> Outcome {
        let Self::Force { job, following } = self;
        let (launched, client) = launch(cx, &job, "periodic/force", &json!({}))?;
        cx.out.line(format_args!("{} is launched.", launched.job))?;
        following.follow(cx, &client, &launched)
    }
}

/// The name is tried as it is first, since a token may be allowed to launch a job and not to read it.
fn launch(cx: &Context, typed: &str, verb: &str, body: &Value) -> Result<(Launched, Client)> {
    let (client, route) = (cx.client()?, |id: &str| path!("/v1/job/{}/", id) + verb);
    let is_exact = !typed.is_empty() && client.namespace.as_deref() != Some("*");
    if is_exact && let Some(launched) = client.put(route(typed), body.clone()).find()? {
        return Ok((launched, client));
    }
    let (job, client) = find::parent(&client, typed)?;
    Ok((client.put(route(&job.id), body.clone()).read()?, client))
}

impl Following {
    fn follow(&self, cx: &Context, client: &Client, Launched { job, eval, .. }: &Launched) -> Outcome {
        if self.detach && !eval.is_empty() {
            return cx.done(format_args!("Evaluation ID     = {}", self.detail.id(eval)));
        } else if eval.is_empty() && !self.wait {
            return DONE;
        }
        Follower { cx, client, detail: self.detail }.batch(job, eval, self.wait).map_err(cannot_follow)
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

/// Byte for byte, since only the task knows what they mean.
fn payload(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, most) = (Vec::new(), PAYLOAD_BYTES_MAX as u64 + 1);
    let read = match path == "-" {
        true => std::io::stdin().take(most).read_to_end(&mut bytes),
        false => File::open(path).and_then(|file| file.take(most).read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= PAYLOAD_BYTES_MAX, "the payload is over the limit of {PAYLOAD_BYTES_MAX} bytes");
    Ok(bytes)
}
