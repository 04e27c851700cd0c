//! `drover job`.

mod diff;
mod disk;
mod file;
mod history;
mod plan;
mod run;
mod status;
mod stop;

use std::path::PathBuf;

use clap::{Args, Subcommand};

pub(super) use file::{Checks, JobFile, Reading};
pub(super) use history::Inspect;
pub(super) use plan::Plan;
pub(super) use run::Run;
pub(super) use status::{Status, print_list};
pub(super) use stop::Stop;

use super::{Context, Outcome, create_file};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a job file to start from
    Init(Init),
    /// Check a job file, without an agent
    Validate(Validate),
    /// Show what submitting a job would change. Exits 1 if it would start or stop anything, 255 on an error
    Plan(Plan),
    /// Submit a job, and wait until it runs. Exits 2 if any of it cannot be placed
    Run(Run),
    /// List the jobs, or show one
    Status(Status),
    /// List a job's allocations
    Allocs(status::Allocs),
    /// Print a job as it is stored
    Inspect(Inspect),
    /// List a job's versions
    History(history::History),
    /// Stop jobs
    Stop(Stop),
}

impl Command {
    pub(super) fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Init(command) => command.run(cx),
            Self::Validate(command) => command.run(cx),
            Self::Plan(command) => command.run(cx),
            Self::Run(command) => command.run(cx),
            Self::Status(command) => command.run(cx),
            Self::Allocs(command) => command.run(cx),
            Self::Inspect(command) => command.run(cx),
            Self::History(command) => command.run(cx),
            Self::Stop(command) => command.run(cx),
        }
    }
}

#[derive(Args)]
pub(super) struct Init {
    #[arg(default_value = "example.nomad.hcl")]
    file: PathBuf,
    /// Leave the comments out
    #[arg(long)]
    short: bool,
}

impl Init {
    pub(super) fn run(self, cx: &Context) -> Outcome {
        let lines = include_str!("starter.nomad.hcl").split_inclusive('\n');
        create_file(
            &self.file,
            &lines.filter(|line| !(self.short && line.trim_start().starts_with('#'))).collect::<String>(),
        )?;
        cx.done(format_args!("Wrote {0}. Try it with `drover up {0}`.", self.file.display()))
    }
}

#[derive(Args)]
pub(super) struct Validate {
    /// The job file, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Validate {
    pub(super) fn run(self, cx: &Context) -> Outcome {
        let file = JobFile::read(cx, &self.file, &self.reading, Checks::All)?;
        cx.done(format_args!("The job {} is valid.", file.job.id))
    }
}
