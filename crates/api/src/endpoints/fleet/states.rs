//! How units stand on their machines: one row for each unit and machine.

use axum::http::StatusCode;
use drover_model::alloc::Alloc;
use drover_model::job::UnitStatus;
use drover_state::JobRecord;
use drover_wire::fleet::{SystemdState, SystemdStatePage, UnitStateQuery};

use super::{machine_id, page, units};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::Query;

type Row<'a> = (&'a Alloc, &'a UnitStatus);

/// A unit's rows, in the order of their machines.
fn rows<'a>(cx: &'a Context, record: &JobRecord) -> Vec<Row<'a>> {
    let key = record.job().key();
    let present = cx.state.allocs_of_job(&key).filter(|alloc| !alloc.has_ended());
    let mut rows: Vec<_> = present.filter_map(|alloc| Some((&**alloc, alloc.progress.unit()?))).collect();
    rows.sort_by_key(|(alloc, _)| alloc.node);
    rows
}

fn view(cx: &Context, (alloc, status): Row<'_>) -> SystemdState {
    let unit = cx.state.version(alloc.revision).and_then(|version| version.job.unit.as_ref());
    SystemdState {
        name: alloc.job.id.to_string(),
        hash: unit.map(|unit| drover_unit::hash(&unit.options)).unwrap_or_default(),
        machine_id: machine_id(alloc.node),
        systemd_load_state: status.load.clone(),
        systemd_active_state: status.active.clone(),
        systemd_sub_state: status.sub.clone(),
    }
}

pub(super) fn list(cx: &Context, Query(query): Query<UnitStateQuery>) -> Result<Json<SystemdStatePage>> {
    let units: Vec<_> = match &query.unit_name {
        Some(name) => units::find(cx, name).into_iter().collect(),
        None => units::all(cx).collect(),
    };
    let is_wanted = |(alloc, _): &Row<'_>| query.machine_id.as_ref().is_none_or(|id| *id == machine_id(alloc.node));
    let rows = units.into_iter().flat_map(|(record, _)| rows(cx, record)).filter(is_wanted);
    // A space sorts before every character of a name.
    let positioned = rows.map(|row| (format!("{} {}", row.0.job.id, row.0.node), row));
    let (rows, next_page_token) = page("states", query.next_page_token, positioned)?;
    cx.json(SystemdStatePage { states: rows.into_iter().map(|row| view(cx, row)).collect(), next_page_token })
}

pub(super) fn read(cx: &Context) -> Result<Json<SystemdState>> {
    let first = units::find(cx, &cx.subject).and_then(|(record, _)| rows(cx, record).first().copied());
    cx.json(view(cx, first.ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "unit state does not exist"))?))
}
