//! `drover job tag`.

use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use drover_command::{Context, Outcome, find};
use drover_wire::job::TagRequest;

#[derive(Subcommand)]
pub(crate) enum Command {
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
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Apply { job, name, description, version } => {
                let job = find::job(&client, &job)?;
                let version = version.map_or_else(|| job.read().map(|newest| newest.version), Ok)?;
                job.api().tag(&name, &TagRequest { version: Some(version), description }).send()?;
                cx.done(format_args!("Version {version} of {} has the tag {name:?}.", job.id))
            }
            Self::Unset { job, name } => {
                let job = find::job(&client, &job)?;
                job.api().untag(&name).send()?;
                cx.done(format_args!("{} no longer has the tag {name:?}.", job.id))
            }
        }
    }
}
