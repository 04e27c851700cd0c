//! `drover operator autopilot`.

use anyhow::Result;
use clap::Subcommand;
use drover_command::{Context, Format, Outcome};
use drover_terminal::{Facts, Table};
use drover_wire::operator::{AutopilotHealth, ServerHealth};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show how the leader finds each server, and how many may fail
    Health(Format),
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let Self::Health(format) = self;
        format.show(cx, &cx.client()?.operator().autopilot_health().response()?, |health| print(cx, health))
    }
}

fn print(cx: &Context, AutopilotHealth { healthy, failure_tolerance, servers, .. }: AutopilotHealth) -> Result<()> {
    Facts::default().with("Healthy", healthy).with("Failure Tolerance", failure_tolerance).print(cx.out)?;
    cx.out.heading("Servers")?;
    let mut table = Table::new(["Name", "Address", "Leader", "Voter", "Healthy", "Last Contact", "Last Index"]);
    for ServerHealth { name, address, leader, voter, healthy, last_contact, last_index, .. } in &servers {
        table.row([name, address, leader, voter, healthy, last_contact, last_index]);
    }
    table.print(cx.out, "No servers.")
}
