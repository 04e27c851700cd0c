//! `drover job inspect` and `drover job history`.

use anyhow::{Context as _, Result};
use clap::Args;
use drover_command::{Context, DONE, Detail, Format, Outcome, find};
use drover_terminal::{BOLD, Facts};
use drover_wire::job::{Job, JobSource, JobVersions, VersionTag, VersionsQuery};
use serde::Deserialize;
use serde_json::Value;

use super::{Wrapped, diff};

/// The versions as the agent gave them, newest first.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RawVersions {
    versions: Vec<Value>,
}

/// Where version `number` is among the versions of `job`.
fn position(versions: &[Job], job: &str, number: u64) -> Result<usize> {
    let found = versions.iter().position(|stored| stored.version == number);
    found.with_context(|| {
        format!("{job} has no version {number}. `drover job history {job}` lists those that are kept.")
    })
}

#[derive(Args)]
pub(crate) struct Inspect {
    /// The job, or the start of its name; without it, -json and -t take the list of jobs
    #[arg(required_unless_present = "Format")]
    job: Option<String>,
    /// This version, in place of the newest
    #[arg(long, value_name = "NUMBER")]
    version: Option<u64>,
    /// Print the file that was submitted
    #[arg(long, conflicts_with = "Format")]
    hcl: bool,
    /// Also print the variables that it was given, on standard error
    #[arg(long, requires = "hcl")]
    with_vars: bool,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let Some(typed) = &self.job else {
            return self.format.print(cx, &client.jobs().list().response()?.json()?).and(DONE);
        };
        let job = find::job(&client, typed)?;
        let (version, stored) = match self.version {
            Some(number) => {
                let response = job.api().versions().response()?;
                let position = position(&response.decode()?.versions, &job.id, number)?;
                (number, response.decode_as::<RawVersions>()?.versions.swap_remove(position))
            }
            None => {
                let response = job.api().get().response()?;
                (response.decode()?.version, response.json()?)
            }
        };
        if self.format.is_set() {
            return self.format.print(cx, &stored).and(DONE);
        } else if !self.hcl {
            return cx.out.json(&Wrapped { job: stored }).and(DONE);
        }
        let JobSource { source, variable_flags, variables, .. } = job
            .api()
            .source(version)
            .find()?
            .context("that version was submitted without its file; leave out -hcl for its JSON")?;
        if self.with_vars {
            Facts::of(&variable_flags).print(cx.err)?;
            cx.err.line(variables)?;
        }
        cx.out.copy(source.as_bytes())?;
        DONE
    }
}

#[derive(Args)]
pub(crate) struct History {
    /// The job, or the start of its name
    job: String,
    /// Show how each version differs from the one before
    #[arg(short = 'p')]
    patch: bool,
    /// Print each version in full
    #[arg(long, conflicts_with = "patch")]
    full: bool,
    /// Only this version
    #[arg(long, value_name = "NUMBER")]
    version: Option<u64>,
    /// Show how each differs from this version
    #[arg(long, value_name = "NUMBER", conflicts_with = "full")]
    diff_version: Option<u64>,
    /// Show how each differs from the version with this tag
    #[arg(long, value_name = "TAG", conflicts_with_all = ["full", "diff_version"])]
    diff_tag: Option<String>,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl History {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let query =
            VersionsQuery { diffs: self.patch, diff_version: self.diff_version, diff_tag: self.diff_tag.clone() };
        let response = job.api().versions().with(query).response()?;
        let JobVersions { versions, diffs, .. } = response.decode()?;
        let raw = response.decode_as::<RawVersions>()?.versions;
        let only = self.version.map(|number| position(&versions, &job.id, number)).transpose()?;
        match only {
            Some(position) if self.format.is_set() => return self.format.print(cx, &raw[position]).and(DONE),
            None if self.format.is_set() => return self.format.print(cx, &raw).and(DONE),
            _ => {}
        }
        for position in only.map_or(0..versions.len(), |only| only..only + 1) {
            self.print_heading(cx, &versions[position])?;
            if self.full {
                cx.out.json(&raw[position])?;
            } else if let Some(changes) = diffs.as_ref().and_then(|diffs| diffs.get(position)) {
                diff::print(cx.out, changes, self.detail.verbose)?;
                cx.out.line("")?;
            }
        }
        DONE
    }

    fn print_heading(&self, cx: &Context, job: &Job) -> Result<()> {
        let by = job.submitter.as_ref().map(|submitter| format!(" by {submitter}")).unwrap_or_default();
        let verb = if job.state.stop { "stopped" } else { "submitted" };
        cx.out.styled(
            BOLD,
            format_args!("Version {}, {verb} {}{by}", job.version, self.detail.time(job.state.submit_time)),
        )?;
        if job.stable {
            cx.out.line("  It is stable.")?;
        }
        if let Some(VersionTag { name, description, .. }) = &job.version_tag {
            cx.out.line(format!("  Tagged {name:?}. {description}").trim_end())?;
        }
        Ok(())
    }
}
