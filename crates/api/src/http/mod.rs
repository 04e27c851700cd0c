//! HTTP itself: connections, requests and answers, and the limits on them. Nothing here knows an endpoint.

pub(crate) mod answer;
pub(crate) mod connection;
mod load;
pub(crate) mod provenance;
pub(crate) mod relay;
mod request;
pub(crate) mod websocket;

use std::time::Duration;

pub(crate) use load::{AnswerBuffer, READS, WRITES, WorkerPool};
pub(crate) use provenance::Provenance;
pub(crate) use request::{AuditObject, FLEET_PREFIX, Request, fleet_path, read_body};

/// How often a quiet stream shows that it is alive, so that the proxies on its way keep it open.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(10);
