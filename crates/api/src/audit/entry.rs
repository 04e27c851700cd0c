//! One line of the audit trail, in Nomad's shape. It takes from a request only what cannot be a secret.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use axum::http::{StatusCode, header};
use drover_model::acl::{Permissions, Token};
use drover_model::{AccessorId, Timestamp};
use drover_protocol::secret::digest;
use drover_state::{AccessCommand, Command, State};
use serde::Serialize;

use super::files::Source;
use crate::caller::Caller;
use crate::request::Request;
use crate::views::Time;

/// The parameters that say what is changed or how, and hold nothing else.
const PARAMETERS: [&str; 9] = ["action", "address", "cas", "full", "id", "node", "node_id", "purge", "task"];
/// Of any text that the caller chose.
const TEXT_BYTES_MAX: usize = 512;

fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(TEXT_BYTES_MAX)].to_owned()
}

#[derive(Serialize)]
pub(super) struct Line<'a> {
    pub created_at: Time,
    pub event_type: &'static str,
    pub payload: &'a Entry,
}

#[derive(Serialize)]
pub(super) struct Entry {
    /// The same at both stages.
    id: String,
    pub stage: &'static str,
    r#type: &'static str,
    timestamp: Time,
    version: u32,
    auth: Auth,
    pub request: Asked,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<Answered>,
    /// `None` without a valid token.
    #[serde(skip)]
    pub source: Option<Source>,
}

#[derive(Default, Serialize)]
struct Auth {
    accessor_id: String,
    name: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    policies: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Asked {
    pub operation: String,
    pub endpoint: String,
    namespace: Namespace,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    parameters: BTreeMap<&'static str, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<String>,
    request_meta: Origin,
    node_meta: Agent,
}

#[derive(Serialize)]
struct Namespace {
    id: String,
}

#[derive(Serialize)]
struct Origin {
    remote_address: Option<SocketAddr>,
    user_agent: String,
}

#[derive(Serialize)]
struct Agent {
    name: String,
}

#[derive(Serialize)]
pub(super) struct Answered {
    pub status_code: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Of the change, as in its events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u64>,
}

impl Answered {
    /// Only a refusal is quoted. The text of another error may repeat a part of the body.
    pub(super) fn new(status: StatusCode, message: Option<&str>, index: Option<u64>) -> Self {
        let error = match status {
            StatusCode::FORBIDDEN => message.map(clipped),
            _ if status.as_u16() >= 400 => status.canonical_reason().map(str::to_owned),
            _ => None,
        };
        Self { status_code: status.as_u16(), error, index }
    }
}

/// What a command is about, where its request's path may not say.
pub(crate) struct Object {
    namespace: Option<String>,
    name: String,
}

impl Object {
    /// A volume is made by its node, and by no command.
    pub(crate) fn volume(namespace: &str, name: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), name: format!("volume {name}") }
    }

    pub(crate) fn of(command: &Command) -> Option<Self> {
        let named = |kind, name: &dyn std::fmt::Display| Some(Self { namespace: None, name: format!("{kind} {name}") });
        match command {
            Command::RegisterJob { job, .. }
            | Command::StoreJob { job, .. }
            | Command::Deployment(drover_state::DeploymentCommand::Resubmit { job, .. }) => {
                Some(Self { namespace: Some(job.namespace.clone()), name: format!("job {}", job.id) })
            }
            Command::Session(drover_state::SessionCommand::Grant { pass, .. }) => named("token", &pass.token),
            Command::PutPool(pool) => named("node pool", &pool.name),
            Command::Access(AccessCommand::PutNamespace(namespace)) => named("namespace", &namespace.name),
            Command::Access(AccessCommand::PutRole(role)) => named("role", &role.name),
            Command::Access(AccessCommand::CreateToken(token)) => named("token", &token.accessor),
            _ => None,
        }
    }
}

impl Entry {
    /// A client has no `state`, and so knows no token.
    pub(super) fn new(request: &Request, state: Option<&State>, agent: &str, now: Timestamp) -> Self {
        // Somebody may give a token's secret where its accessor is asked for.
        let is_secret =
            |text: &str| state.is_some_and(|state| state.token_with_secret(&digest(text.as_bytes())).is_some());
        let parts = request.head.uri.path().split('/');
        let parts: Vec<_> =
            parts.map(|part| if part.len() > 30 && is_secret(part) { "(secret)" } else { part }).collect();
        let parameters = PARAMETERS.iter().filter_map(|&name| Some((name, clipped(request.text(name)?))));
        // A command's arguments are where passwords go, and so is a `NAME=VALUE` before it.
        let words = request.text("command").and_then(|text| serde_json::from_str::<Vec<String>>(text).ok());
        let program = words.and_then(|words| {
            Some(("program", clipped(words.first()?.split(|c: char| c == '=' || c.is_whitespace()).next()?)))
        });
        let user_agent = request.head.headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
        let caller = state.and_then(|state| Caller::of(state, request, now).ok()).unwrap_or_default();
        let source = match (&caller.token, &caller.workload) {
            _ if caller.is_management => Some(Source::Operator),
            (Some(token), _) => Some(Source::Token(token.accessor)),
            (None, workload) => workload.as_ref().map(|workload| Source::Tasks(workload.job.namespace.clone())),
        };
        Self {
            source,
            id: AccessorId::from_bits(u128::from_le_bytes(drover_protocol::secret::random())).to_string(),
            stage: "",
            r#type: "audit",
            timestamp: Time(now),
            version: 1,
            auth: Auth::of(request, state, &caller),
            request: Asked {
                operation: request.head.method.to_string(),
                endpoint: clipped(&parts.join("/")),
                namespace: Namespace { id: clipped(request.namespace()) },
                parameters: parameters.chain(program).collect(),
                object: None,
                request_meta: Origin {
                    remote_address: request.provenance.remote,
                    user_agent: clipped(user_agent.unwrap_or_default()),
                },
                node_meta: Agent { name: agent.to_owned() },
            },
            response: None,
        }
    }

    pub(super) fn name(&mut self, Object { namespace, name }: &Object) {
        self.request.object = Some(name.clone());
        if let Some(namespace) = namespace {
            self.request.namespace.id = namespace.clone();
        }
    }
}

impl Auth {
    fn of(request: &Request, state: Option<&State>, caller: &Caller) -> Self {
        let nobody =
            |accessor: &str, name: &str| Self { accessor_id: accessor.into(), name: name.into(), ..Self::default() };
        if request.secret().is_none() && caller.token.is_none() {
            return nobody("anonymous", "Anonymous Token");
        }
        // One that has expired identifies nobody, but is still worth naming.
        let token = caller.token.as_ref().or_else(|| state?.token_with_secret(&digest(request.secret()?)));
        match (token.map(|token| &token.value), caller.in_words()) {
            (Some(Token { accessor, name, powers, .. }), _) => Self {
                accessor_id: accessor.to_string(),
                name: name.clone(),
                policies: match powers {
                    Permissions::Management => Vec::new(),
                    Permissions::Client { .. } => caller.policies.iter().map(|policy| policy.name.clone()).collect(),
                },
            },
            (None, Some(task)) => nobody("workload", &task),
            (None, None) => nobody("unknown", "a token that is not known"),
        }
    }
}
