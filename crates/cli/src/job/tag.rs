//! `drover job tag`.

use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use crate::client::path;
use crate::{Context, Outcome, find};

#[derive(Subcommand)]
pub enum Command {
    /// Name a version, which keeps it for as long as it has that name
    Apply {
        /// The job, or the start of its name
        job: String,
        /// The tag. No two versions of a job have the same
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// A note to keep with it
        #[arg(long, default_value = "", hide_default_value = true)]
        description: String,
        /// This version, in place of the newest
        #[arg(long, value_name = "NUMBER")]
        version: Option<u64>,
    },
    /// Take a tag away
    Unset {
        /// The job, or the start of its name
        job: String,
        /// The tag
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let (Self::Apply { job, name, .. } | Self::Unset { job, name }) = &self;
        let (job, client) = find::job(&cx.client()?, job)?;
        let path = path!("/v1/job/{}/versions/{}/tag", job.id, name);
        match &self {
            Self::Apply { description, version, .. } => {
                let version = version.unwrap_or(job.version);
                client.put(path, json!({ "Version": version, "Description": description })).send()?;
                cx.done(format_args!("Version {version} of {} has the tag {name:?}.", job.id))
            }
            Self::Unset { .. } => {
                client.delete(path).send()?;
                cx.done(format_args!("{} no longer has the tag {name:?}.", job.id))
            }
        }
    }
}
