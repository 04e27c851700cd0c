//! Host volumes, their claims, and their files.

mod access;
mod claims;
mod create;
mod data;
mod delete;
mod records;

use std::time::Duration;

use axum::http::StatusCode;
use drover_model::acl::Capability::*;
use drover_model::acl::Resource::Node;
use drover_state::{State, Table};
use tokio::time::timeout;

use super::{ANYTHING, DELETE, GET, PUT};
use crate::auth::Rule::*;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::query::Changed;
use crate::route::{Route, read, view, write};

/// How long an answer waits for the node's new description to be stored.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// Nodes count too, because a volume is ready only while its node is up.
const VOLUMES: Changed = |cx| cx.state.modified(Table::Volumes).max(cx.state.modified(Table::Nodes));

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        view("/v1/volumes", Namespaces(HostVolumeRead), VOLUMES, records::list),
        view("/v1/volumes/claims", Namespaces(HostVolumeRead), VOLUMES, claims::list),
        write(DELETE, "/v1/volumes/claim/{id}", Namespace(HostVolumeWrite), claims::delete),
        write(PUT, "/v1/volume/host/create", NamespaceInBody(HostVolumeCreate), create::create),
        write(PUT, "/v1/volume/host/register", Both(&NamespaceInBody(HostVolumeRegister), &On(Node, Write)), create::register),
        read(GET, "/v1/volume/host/{id}/move", Namespace(HostVolumeRead), data::read_move),
        write(PUT, "/v1/volume/host/{id}/move", Namespace(HostVolumeWrite), data::start_move),
        write(DELETE, "/v1/volume/host/{id}/move", Namespace(HostVolumeWrite), data::cancel_move),
        write(GET, "/v1/volume/host/{id}/export", Namespace(HostVolumeWrite), data::export),
        write(PUT, "/v1/volume/host/{id}/import", Namespace(HostVolumeWrite), data::import),
        view("/v1/volume/host/{id}", Namespace(HostVolumeRead), ANYTHING, records::read),
        write(DELETE, "/v1/volume/host/{id}", Namespace(HostVolumeDelete), delete::delete),
        write(DELETE, "/v1/volume/host/{id}/delete", Namespace(HostVolumeDelete), delete::delete),
    ]
}

/// The first state that passes `test`. A node changes a volume first, and then describes it to the servers.
async fn wait_until_stored(cx: &Context, test: impl Fn(&State) -> bool) -> Result<State> {
    let mut states = cx.server.watch();
    let state = timeout(STORE_TIMEOUT, states.wait_for(|state| test(&state.with_volume_records()))).await;
    state.ok().and_then(|state| Some(state.ok()?.with_volume_records().into_owned())).ok_or_else(|| {
        Error::new(StatusCode::GATEWAY_TIMEOUT, "the node has done it, but has not told the servers yet")
    })
}
