//! `drover doctor`: what is wrong with this machine or with the cluster, and how to mend it. It changes nothing.

pub mod certificates;
mod cluster;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::output::{BAD, DIM, Format, GOOD, PLAIN, WARY, counted};
use super::{Context, DONE, Outcome};

/// The exit code when a fault is found.
const UNWELL: u8 = 2;
/// How many of the nodes or servers that share a trouble are named.
const NAMES_MAX: usize = 5;

#[derive(Args)]
pub struct Doctor {
    /// The agent's settings, as `drover agent` takes them [default: /etc/drover.d, if that is there]
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Something that only some jobs need is missing, or something could not be checked.
    Note,
    Warning,
    Fault,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Finding {
    check: &'static str,
    pub level: Level,
    pub found: String,
    remedy: Option<String>,
}

/// The name of a check. Nothing but good news can be made of it without a remedy.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, found: impl Display) -> Finding {
        Finding { check: self.0, level: Level::Ok, found: found.to_string(), remedy: None }
    }

    pub fn note(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Note, remedy: Some(remedy.to_string()), ..self.ok(found) }
    }

    pub fn warning(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Warning, ..self.note(found, remedy) }
    }

    pub fn fault(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Fault, ..self.note(found, remedy) }
    }
}

impl Doctor {
    pub fn run<B: crate::Build>(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let local = B::check_machine(&self.config);
        let remote = cluster::examine(&cx.connection, &client);
        let count = |level| local.iter().chain(&remote).filter(|finding| finding.level == level).count();
        let (faults, warnings) = (count(Level::Fault), count(Level::Warning));
        if self.format.is_set() {
            self.format.print(cx, &serde_json::json!({ "Machine": local, "Cluster": remote }))?;
        } else {
            cx.out.styled(super::output::BOLD, "This machine")?;
            local.iter().try_for_each(|finding| print(cx, finding))?;
            cx.out.heading(format_args!("The cluster at {}", client.url()))?;
            remote.iter().try_for_each(|finding| print(cx, finding))?;
            let (faults, warnings) = (counted(faults, "fault", "faults"), counted(warnings, "warning", "warnings"));
            cx.out.heading(format_args!("{faults}, {warnings}."))?;
        }
        if faults == 0 { DONE } else { Ok(UNWELL.into()) }
    }
}

fn print(cx: &Context, Finding { check, level, found, remedy }: &Finding) -> Result<()> {
    let (style, word) = match level {
        Level::Ok => (GOOD, "ok"),
        Level::Note => (DIM, "note"),
        Level::Warning => (WARY, "warning"),
        Level::Fault => (BAD, "fault"),
    };
    let mut lines = found.lines().chain(remedy.iter().flat_map(|remedy| remedy.lines()));
    cx.out.labelled(style, &format!("{word:8}"), format_args!("{check:13}{}", lines.next().unwrap_or_default()))?;
    lines.try_for_each(|line| cx.out.labelled(PLAIN, &" ".repeat(21), line))
}

/// The first few names, and how many more there are.
fn some_of(names: &[&str]) -> String {
    let (shown, rest) = names.split_at(names.len().min(NAMES_MAX));
    if rest.is_empty() { shown.join(", ") } else { format!("{} and {} more", shown.join(", "), rest.len()) }
}
