//! `drover job inspect` and `drover job history`.

use anyhow::{Context as _, Result};
use clap::Args;
use serde_json::{Value, json};

use super::diff::Diff;
use crate::client::{decode, path};
use crate::output::{BOLD, Detail, Facts, Format};
use crate::records::{Job, Texts, records};
use crate::{Context, DONE, Outcome, find};

records! {
    struct Submission {
        source: String,
        variable_flags: Texts,
        variables: String,
    }

    struct Tag {
        name: String,
        description: String,
    }
}

/// The versions in an answer, newest first.
fn versions(answer: &Value) -> &[Value] {
    answer["Versions"].as_array().map_or(&[], Vec::as_slice)
}

fn version<'a>(answer: &'a Value, job: &Job, number: u64) -> Result<&'a Value> {
    let found = versions(answer).iter().find(|each| each["Version"] == number);
    found.with_context(|| {
        format!("{0} has no version {number}. `drover job history {0}` lists those that are kept.", job.id)
    })
}

#[derive(Args)]
pub struct Inspect {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let Some(typed) = &self.job else {
            return self.format.print(cx, &cx.client()?.get("/v1/jobs").value()?).and(DONE);
        };
        let (job, client) = find::job(&cx.client()?, typed)?;
        let stored = match self.version {
            Some(number) => version(&client.get(path!("/v1/job/{}/versions", job.id)).value()?, &job, number)?.clone(),
            None => client.get(path!("/v1/job/{}", job.id)).value()?,
        };
        if !self.hcl {
            self.format.print(cx, &if self.format.is_set() { stored } else { json!({ "Job": stored }) })?;
            return DONE;
        }
        let submission =
            client.get(path!("/v1/job/{}/submission", job.id)).query("version", &stored["Version"]).find()?;
        let Submission { source, variable_flags, variables } =
            submission.context("that version was submitted without its file; leave out -hcl for its JSON")?;
        if self.with_vars {
            Facts::of(&variable_flags).print(cx.err)?;
            cx.err.line(variables)?;
        }
        cx.out.copy(source.as_bytes())?;
        DONE
    }
}

#[derive(Args)]
pub struct History {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let request = client.get(path!("/v1/job/{}/versions", job.id)).flag("diffs", self.patch);
        let answer =
            request.maybe("diff_version", self.diff_version).maybe("diff_tag", self.diff_tag.as_ref()).value()?;
        let only = self.version.map(|number| version(&answer, &job, number)).transpose()?;
        if self.format.is_set() {
            self.format.print(cx, only.unwrap_or(&answer["Versions"]))?;
            return DONE;
        }
        for (index, stored) in
            versions(&answer).iter().enumerate().filter(|(_, each)| only.is_none_or(|only| only == *each))
        {
            let Job { version, submit_time, stop, .. } = decode(stored.clone())?;
            let by = stored["Submitter"].as_str().map(|submitter| format!(" by {submitter}")).unwrap_or_default();
            let verb = if stop { "stopped" } else { "submitted" };
            cx.out.styled(BOLD, format_args!("Version {version}, {verb} {}{by}", self.detail.time(submit_time)))?;
            if stored["Stable"] == true {
                cx.out.line("  It is stable.")?;
            }
            if let Some(Tag { name, description }) = decode(stored["VersionTag"].clone())? {
                cx.out.line(format_args!("  Tagged {name:?}. {description}").to_string().trim_end())?;
            }
            if self.full {
                cx.out.json(stored)?;
            } else if let Some(diff) = decode::<Option<Diff>>(answer["Diffs"][index].clone())? {
                diff.print(cx.out, self.detail.verbose)?;
                cx.out.line("")?;
            }
        }
        DONE
    }
}
