//! `drover alloc checks`, and the checks that other commands show.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use serde_json::Value;

use super::Choice;
use crate::client::{Client, decode, path};
use crate::output::{Detail, Format, Table};
use crate::records::records;
use crate::{Context, Outcome};

records! {
    struct Check {
        check: String,
        service: String,
        health: String,
        output: String,
        timestamp: i64,
    }
}

/// By id.
type ById = BTreeMap<String, Check>;

#[derive(Args)]
pub struct Checks {
    /// The start of the allocation's id
    id: String,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Checks {
    pub fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = Choice::default().find(cx, &self.id)?;
        self.format.show(cx, fetch(&client, &alloc.id)?, |checks| print(cx, &checks, self.detail))
    }
}

/// From the node, which has the last outputs; or as it reported them, if it is away.
fn fetch(client: &Client, alloc: &str) -> Result<Value> {
    let reported = client.get(path!("/v1/allocation/{}/checks", alloc)).value()?;
    if reported.as_object().is_none_or(serde_json::Map::is_empty) {
        return Ok(reported);
    }
    Ok(client.get(path!("/v1/client/allocation/{}/checks", alloc)).value().unwrap_or(reported))
}

pub fn latest_checks(client: &Client, alloc: &str) -> Result<ById> {
    decode(fetch(client, alloc)?)
}

pub(crate) fn print(cx: &Context, checks: &ById, detail: Detail) -> Result<()> {
    let mut table = Table::new(["Service", "Check", "Health", "When", "Output"]);
    let mut checks = Vec::from_iter(checks);
    // Ids end in a number.
    checks.sort_by_key(|(id, _)| id.len());
    for (_, Check { check, service, health, output, timestamp }) in checks {
        let output = output.split_whitespace().collect::<Vec<_>>().join(" ");
        table.row([service, check, health, &detail.time(timestamp.saturating_mul(1_000_000_000)), &output]);
    }
    table.print(cx.out, "No checks are running.")
}
