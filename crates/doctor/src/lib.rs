//! `drover doctor`: what is wrong with this machine or with the cluster, and how to repair it. It changes nothing.
//!
//! | Module | Job |
//! |---|---|
//! | `finding` | The result of one check |
//! | `cluster` | The checks that ask the API |
//! | `ports` | Whether published ports answer |
//! | `certificates` | Whether a certificate is in date |
//!
//! The checks of the machine need the agent's code, so the caller passes them in.

mod certificates;
mod cluster;
mod finding;
mod ports;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use drover_command::{Context, DONE, Format, Outcome, word};
use drover_terminal::{BAD, BOLD, DIM, GOOD, PLAIN, WARN, counted};
use serde::Serialize;

pub use self::certificates::{check_certificate, first_in_pem};
pub use self::finding::{Check, Finding, Level};

/// The exit code when a fault is found.
const FAULT_FOUND: u8 = 2;

#[derive(Args)]
pub struct Doctor {
    /// The agent's settings, as `drover agent` takes them [default: /etc/drover.d, if that is there]
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Report {
    machine: Vec<Finding>,
    cluster: Vec<Finding>,
}

impl Doctor {
    /// `check_machine` is given the paths of `-config`.
    pub fn run(self, cx: &Context, check_machine: fn(&[PathBuf]) -> Vec<Finding>) -> Outcome {
        let client = cx.client()?;
        let report = Report { machine: check_machine(&self.config), cluster: cluster::check(&cx.connection, &client) };
        let count =
            |level| report.machine.iter().chain(&report.cluster).filter(|finding| finding.level == level).count();
        let faults = count(Level::Fault);
        if self.format.is_set() {
            self.format.print(cx, &report)?;
        } else {
            cx.out.styled(BOLD, "This machine")?;
            print(cx, &report.machine)?;
            cx.out.heading(format_args!("The cluster at {}", client.address()))?;
            print(cx, &report.cluster)?;
            let warnings = counted(count(Level::Warning), "warning", "warnings");
            cx.out.heading(format_args!("{}, {warnings}.", counted(faults, "fault", "faults")))?;
        }
        if faults == 0 { DONE } else { Ok(FAULT_FOUND.into()) }
    }
}

fn print(cx: &Context, findings: &[Finding]) -> Result<()> {
    for Finding { check, level, found, remedy } in findings {
        let style = match level {
            Level::Ok => GOOD,
            Level::Note => DIM,
            Level::Warning => WARN,
            Level::Fault => BAD,
        };
        let mut lines = found.lines().chain(remedy.iter().flat_map(|remedy| remedy.lines()));
        let first = lines.next().unwrap_or_default();
        cx.out.labelled(style, &format!("{:8}", word(level)), format_args!("{check:13}{first}"))?;
        for line in lines {
            cx.out.labelled(PLAIN, &" ".repeat(21), line)?;
        }
    }
    Ok(())
}
