//! `drover alloc checks`, and the checks that other commands show.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use drover_client::{Client, Response};
use drover_command::{Context, Detail, Format, Outcome};
use drover_model::{AllocId, Timestamp};
use drover_terminal::Table;
use drover_wire::service::Check;

use super::AllocSelector;

type ById = BTreeMap<String, Check>;

#[derive(Args)]
pub(crate) struct Checks {
    /// The start of the allocation's id
    id: String,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Checks {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = AllocSelector::default().find(cx, &self.id)?;
        self.format.show(cx, &latest_checks(&client, alloc.id)?, |checks| print(cx, &checks, self.detail))
    }
}

/// The checks from the node, which has their latest output; or as it reported them, if it is away.
pub(crate) fn latest_checks(client: &Client, alloc: AllocId) -> drover_client::Result<Response<ById>> {
    let reported = client.alloc(alloc).reported_checks().response()?;
    if reported.decode()?.is_empty() {
        return Ok(reported);
    }
    Ok(client.alloc(alloc).checks().response().unwrap_or(reported))
}

pub(crate) fn print(cx: &Context, checks: &ById, detail: Detail) -> Result<()> {
    let mut table = Table::new(["Service", "Check", "Health", "When", "Output"]);
    let mut checks = Vec::from_iter(checks);
    // Ids end in a number, so the shorter ones come first.
    checks.sort_by_key(|(id, _)| id.len());
    for (_, Check { check, service, health, output, timestamp, .. }) in checks {
        let output = output.split_whitespace().collect::<Vec<_>>().join(" ");
        let time = Timestamp::from_seconds(i64::try_from(*timestamp).unwrap_or(i64::MAX));
        table.row([service, check, health, &detail.time(time), &output]);
    }
    table.print(cx.out, "No checks are running.")
}
