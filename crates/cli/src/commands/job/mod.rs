//! `drover job`.

mod action;
mod deployments;
mod diff;
mod dispatch;
mod file;
mod history;
mod local_files;
mod logs;
mod parent;
mod plan;
mod restart;
mod run;
mod scale;
mod start;
mod status;
mod stop;
mod tag;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use drover_command::{Context, Outcome, files};
use serde::Serialize;

pub(crate) use self::action::Action;
pub use self::file::{JobFile, JobFileFlags, Validation};
pub(crate) use self::history::Inspect;
pub(crate) use self::plan::Plan;
pub(crate) use self::run::Run;
pub(crate) use self::start::Start;
pub(crate) use self::status::{Status, print_list};
pub(crate) use self::stop::Stop;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write a job file to start from
    Init(Init),
    /// Check a job file, without an agent
    Validate(Validate),
    /// Show what submitting a job would change. Exits 1 if it would start or stop anything, 255 on an error
    Plan(Plan),
    /// Submit a job, and follow its rollout. Exits 1 if that fails, 2 if any of it cannot be placed
    Run(Run),
    /// Launch a run of a parameterized job
    Dispatch(dispatch::Dispatch),
    /// Work with periodic jobs
    #[command(subcommand)]
    Periodic(dispatch::Periodic),
    /// List the jobs, or show one
    Status(Status),
    /// List a job's allocations
    Allocs(status::Allocs),
    /// Print the output of all of a job's copies; with -f, follow them and their replacements
    Logs(logs::Logs),
    /// Print a job as it is stored
    Inspect(Inspect),
    /// List a job's versions
    History(history::History),
    /// Run a job as it was in an earlier version
    Revert(deployments::Revert),
    /// List a job's deployments
    Deployments(deployments::Deployments),
    /// Promote the canaries of a job's latest deployment
    Promote(deployments::Promote),
    /// Name a job's versions
    #[command(subcommand)]
    Tag(tag::Command),
    /// Change how many copies a group has
    Scale(scale::Scale),
    /// List the latest requests to scale a job
    ScalingEvents(scale::ScalingEvents),
    /// Restart or replace a job's allocations, a batch at a time
    Restart(restart::Restart),
    /// Run a command that an `action` block offers, and exit as it does
    Action(Action),
    /// Have a job planned again
    Eval(start::Eval),
    /// Stop jobs
    Stop(Stop),
    /// Start a job that was stopped
    Start(Start),
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Init(command) => command.run(cx),
            Self::Validate(command) => command.run(cx),
            Self::Plan(command) => command.run(cx),
            Self::Run(command) => command.run(cx),
            Self::Dispatch(command) => command.run(cx),
            Self::Periodic(command) => command.run(cx),
            Self::Status(command) => command.run(cx),
            Self::Allocs(command) => command.run(cx),
            Self::Logs(command) => command.run(cx),
            Self::Inspect(command) => command.run(cx),
            Self::History(command) => command.run(cx),
            Self::Revert(command) => command.run(cx),
            Self::Deployments(command) => command.run(cx),
            Self::Promote(command) => command.run(cx),
            Self::Tag(command) => command.run(cx),
            Self::Scale(command) => command.run(cx),
            Self::ScalingEvents(command) => command.run(cx),
            Self::Restart(command) => command.run(cx),
            Self::Action(command) => command.run(cx),
            Self::Eval(command) => command.run(cx),
            Self::Stop(command) => command.run(cx),
            Self::Start(command) => command.run(cx),
        }
    }
}

/// A job as Nomad's commands print it, which is also how a request carries it.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Wrapped<T> {
    job: T,
}

#[derive(Args)]
pub(crate) struct Init {
    #[arg(default_value = "example.nomad.hcl")]
    file: PathBuf,
    /// Leave the comments out
    #[arg(long)]
    short: bool,
}

impl Init {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let lines = include_str!("starter.nomad.hcl").split_inclusive('\n');
        let text: String = lines.filter(|line| !(self.short && line.trim_start().starts_with('#'))).collect();
        files::create_starter(&self.file, &text)?;
        cx.done(format_args!("Wrote {0}. Try it with `drover up {0}`.", self.file.display()))
    }
}

#[derive(Args)]
pub(crate) struct Validate {
    /// The job file, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    file_flags: JobFileFlags,
}

impl Validate {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let file = JobFile::read(cx, &self.file, &self.file_flags, Validation::Full)?;
        cx.done(format_args!("The job {} is valid.", file.job.id))
    }
}
