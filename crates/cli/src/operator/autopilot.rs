//! `drover operator autopilot`.

use anyhow::{Result, ensure};
use clap::Subcommand;
use ureq::http::HeaderMap;

use crate::output::{Facts, Format, Table};
use crate::records::records;
use crate::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
    /// Show how the leader finds each server, and how many may fail
    Health(Format),
}

records! {
    struct Health {
        healthy: bool,
        failure_tolerance: u32,
        servers: Vec<Server>,
    }

    struct Server {
        name: String,
        address: String,
        leader: bool,
        voter: bool,
        healthy: bool,
        last_contact: String,
        last_index: u64,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let Self::Health(format) = self;
        // An unhealthy cluster answers with the status of an error, and the same report.
        let answer = cx.client()?.get("/v1/operator/autopilot/health").exchange_with(HeaderMap::new())?;
        let is_report = answer.body().mime_type() == Some("application/json");
        let text = answer.into_body().read_to_string()?;
        ensure!(is_report, "{text}");
        format.show(cx, serde_json::from_str(&text)?, |health| print(cx, health))
    }
}

fn print(cx: &Context, Health { healthy, failure_tolerance, servers }: Health) -> Result<()> {
    Facts::default().with("Healthy", healthy).with("Failure Tolerance", failure_tolerance).print(cx.out)?;
    cx.out.heading("Servers")?;
    let mut table = Table::new(["Name", "Address", "Leader", "Voter", "Healthy", "Last Contact", "Last Index"]);
    for it in &servers {
        table.row([&it.name, &it.address, &it.leader, &it.voter, &it.healthy, &it.last_contact, &it.last_index]);
    }
    table.print(cx.out, "No servers.")
}
