//! One line of the audit trail, in Nomad's shape.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use drover_model::Timestamp;
use drover_wire::Time;
use serde::Serialize;

#[derive(Serialize)]
struct Line<'a> {
    created_at: Time,
    event_type: &'static str,
    payload: &'a Entry,
}

/// What is recorded of one request.
#[derive(Serialize)]
pub struct Entry {
    /// The same at both stages.
    id: String,
    pub stage: Stage,
    r#type: &'static str,
    timestamp: Time,
    version: u32,
    auth: Auth,
    pub request: RequestRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<ResponseRecord>,
}

impl Entry {
    /// An entry for a request that has just been received.
    pub fn new(id: String, now: Timestamp, auth: Auth, request: RequestRecord) -> Self {
        Self {
            id,
            stage: Stage::OperationReceived,
            r#type: "audit",
            timestamp: Time(now),
            version: 1,
            auth,
            request,
            response: None,
        }
    }

    pub(crate) fn to_line(&self, now: Timestamp) -> serde_json::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(&Line { created_at: Time(now), event_type: "audit", payload: self })?;
        line.push(b'\n');
        Ok(line)
    }
}

#[derive(Clone, Copy, Serialize)]
pub enum Stage {
    OperationReceived,
    OperationComplete,
}

impl Stage {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::OperationReceived => "OperationReceived",
            Self::OperationComplete => "OperationComplete",
        }
    }
}

/// Who made the request.
#[derive(Serialize)]
pub struct Auth {
    /// A token's accessor, or else `anonymous`, `workload` or `unknown`.
    pub accessor_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
}

#[derive(Serialize)]
pub struct RequestRecord {
    /// The HTTP method.
    pub operation: String,
    pub endpoint: String,
    pub namespace: Namespace,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<&'static str, String>,
    /// What the request changed, as in `job web`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
    pub request_meta: RequestMeta,
    pub node_meta: NodeMeta,
}

#[derive(Serialize)]
pub struct Namespace {
    pub id: String,
}

#[derive(Serialize)]
pub struct RequestMeta {
    pub remote_address: Option<SocketAddr>,
    pub user_agent: String,
}

/// The agent that answered.
#[derive(Serialize)]
pub struct NodeMeta {
    pub name: String,
}

#[derive(Serialize)]
pub struct ResponseRecord {
    pub status_code: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The index of the write, as in its events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u64>,
}
