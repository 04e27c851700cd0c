//! How units stand on their machines: one row for each unit and machine.

use axum::http::StatusCode;
use axum::response::Response;
use drover_model::alloc::Alloc;
use drover_model::job::UnitStatus;
use drover_state::JobRecord;
use serde_json::{Value, json};

use super::{machine_id, page, sparse, units};
use crate::context::Context;
use crate::error::{Error, Result};

type Row<'a> = (&'a Alloc, &'a UnitStatus);

/// In the order of their machines.
fn rows<'a>(cx: &'a Context, record: &JobRecord) -> Vec<Row<'a>> {
    let key = record.job().key();
    let present = cx.state.allocs_of_job(&key).filter(|alloc| !alloc.has_ended());
    let mut rows: Vec<_> = present.filter_map(|alloc| Some((&**alloc, alloc.progress.unit()?))).collect();
    rows.sort_by_key(|(alloc, _)| alloc.node);
    rows
}

fn show(cx: &Context, (alloc, status): Row<'_>) -> Value {
    let unit = cx.state.version(alloc.revision).and_then(|version| version.job.unit.as_ref());
    sparse(json!({
        "name": alloc.job.id,
        "hash": unit.map(|unit| drover_unit::hash(&unit.options)),
        "machineID": machine_id(alloc.node),
        "systemdLoadState": status.load,
        "systemdActiveState": status.active,
        "systemdSubState": status.sub,
    }))
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    let units: Vec<_> = match cx.text("unitName") {
        Some(name) => units::find(cx, name).into_iter().collect(),
        None => units::all(cx).collect(),
    };
    let is_wanted = |(alloc, _): &Row<'_>| cx.text("machineID").is_none_or(|id| id == machine_id(alloc.node));
    let rows = units.into_iter().flat_map(|(record, _)| rows(cx, record)).filter(is_wanted);
    // A space sorts before every character of a name.
    page(cx, "states", rows.map(|row| (format!("{} {}", row.0.job.id, row.0.node), row)), |row| show(cx, row))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let first = units::find(cx, &cx.subject).and_then(|(record, _)| rows(cx, record).first().copied());
    cx.json(show(cx, first.ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "unit state does not exist"))?))
}
