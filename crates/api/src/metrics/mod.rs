//! An agent's metrics. None is kept: each is read off the state or the machine when it is asked for.

mod cluster;
mod node;
mod sheet;

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use drover_server::Server;

use crate::caller::Scope;
use crate::error::{Error, Result};
use crate::request::Request;
use crate::{Api, Backend, load};
use sheet::Sheet;

const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(crate) async fn read(api: Api, request: Arc<Request>, scope: Scope) -> Result<Response> {
    let for_prometheus = match request.text("format") {
        None | Some("json") => false,
        Some("prometheus") => true,
        Some(other) => return Err(Error::invalid(format_args!("`format={other}`: expected json or prometheus"))),
    };
    let usage = match &api.0.config.meter {
        Some(meter) => Some(meter.0().await?),
        None => None,
    };
    let render = move || {
        let mut sheet = Sheet::new(&api.0.config.name);
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        sheet.gauge("drover.build_info", "Always 1; the label gives the release.").add(&version, 1);
        if let Some(trail) = &api.0.trail {
            sheet
                .gauge("drover.audit.failing", "Whether the last line of the audit trail was lost.")
                .add(&[], trail.is_failing());
        }
        let is_in_touch = match &api.0.backend {
            Backend::Server { server, node } => {
                of_server(&mut sheet, server);
                node.is_some_and(|node| server.watch().borrow().node_is_up(node))
            }
            Backend::Client(uplink) => uplink.is_in_touch(),
        };
        if let Some(usage) = &usage {
            node::measure(&mut sheet, usage, is_in_touch);
        }
        sheet.keep_to(&scope);
        match for_prometheus {
            true => Ok(([(header::CONTENT_TYPE, PROMETHEUS)], sheet.to_string()).into_response()),
            false => request.json(sheet.as_nomads(SystemTime::now().into())),
        }
    };
    load::READS.run(render).await
}

fn of_server(sheet: &mut Sheet, server: &Server) {
    let raft = server.raft_stats();
    let voters = server.members().iter().filter(|known| known.voter).count();
    for (name, help, value) in [
        ("drover.server.is_leader", "Whether this server leads.", u64::from(server.is_leader())),
        ("drover.server.has_leader", "Whether this server knows of a leader.", server.leader().is_some().into()),
        ("drover.server.disk_full", "Whether this server has no room for its log.", raft.disk_full.into()),
        ("drover.raft.voters", "Servers that vote.", voters as u64),
        ("drover.raft.term", "The term, which rises with each election.", raft.term),
        ("drover.raft.last_index", "The last entry in this server's log.", raft.last_log_index),
        ("drover.raft.applied_index", "The last entry that this server has applied.", raft.applied_index),
        ("drover.raft.log_bytes", "The size of this server's log.", raft.log_bytes),
    ] {
        sheet.gauge(name, help).add(&[], value as f64);
    }
    // From the leader alone, so that a sum over all servers counts everything once.
    if server.is_leader() {
        let state = server.watch().borrow().clone();
        cluster::measure(sheet, &state);
    }
}
