//! Job files, from their text to a job or to the messages that their author sees.

mod docker;
mod hcl;
mod json;
mod mistakes;
mod run_time;
mod templates;

use drover_hcl::Colour;
use drover_jobspec::{Options, Outcome};
use drover_model::Job;

const EVERYTHING: &str = include_str!("everything.nomad.hcl");

/// A valid job with these lines added to its group and to its task.
fn with_lines(in_group: &str, in_task: &str) -> String {
    format!("job \"j\" {{\ngroup \"g\" {{\n{in_group}\ntask \"t\" {{\ndriver = \"raw_exec\"\n{in_task}\n}}\n}}\n}}\n")
}

#[track_caller]
fn job_of(outcome: Outcome) -> Job {
    let shown = outcome.render(Colour::Plain);
    outcome.job.unwrap_or_else(|| panic!("{shown}"))
}

#[track_caller]
fn read(text: &str) -> Job {
    job_of(drover_jobspec::read("job.hcl", text, &Options::default()))
}

/// What the author of a file that is refused sees.
#[track_caller]
fn refusal(name: &str, text: &str) -> String {
    let outcome = drover_jobspec::check(name, text, &Options::default());
    assert!(outcome.job.is_none(), "accepted: {text}");
    outcome.render(Colour::Plain)
}
