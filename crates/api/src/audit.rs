//! Records requests in the audit trail. An entry takes from a request only what cannot be a secret.
//!
//! A request is recorded by the agent that answers it, which for a write is the leader.

use std::fmt::Display;
use std::time::SystemTime;

use axum::http::{StatusCode, header};
use axum::response::Response;
use drover_audit::{AuditTrail, Auth, Entry, RequestRecord, ResponseRecord, Source, Stage};
use drover_model::acl::Token;
use drover_protocol::secret::{digest, random};
use drover_state::{AccessCommand, Command, DeploymentCommand, SessionCommand, State};
use uuid::Uuid;

use crate::agent::Agent;
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::http::answer::INDEX_HEADER;
use crate::http::{AuditObject, Request};

/// The parameters that say what is changed or how, and hold nothing else.
const PARAMETERS: [&str; 9] = ["action", "address", "cas", "full", "id", "node", "node_id", "purge", "task"];
/// The limit on any text that the caller chose.
const TEXT_BYTES_MAX: usize = 512;

fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(TEXT_BYTES_MAX)].to_owned()
}

/// What proxies record when the caller leaves before the answer. The write may still have been made.
const CALLER_LEFT: u16 = 499;

/// Runs `answer`, and records the request if it `writes` or is refused.
pub(crate) async fn audited(
    agent: &Agent,
    request: &Request,
    writes: bool,
    answer: impl Future<Output = Result<Response>>,
) -> Result<Response> {
    let Some(trail) = &agent.audit_trail else { return answer.await };
    let begin = || {
        let state = agent.server().map(|server| server.watch().borrow().clone());
        let caller = state.as_ref().and_then(|state| Caller::of(state, request, SystemTime::now().into()).ok());
        let caller = caller.unwrap_or_default();
        Record {
            agent,
            trail,
            request,
            entry: entry(agent, request, state.as_deref(), &caller),
            source: source(&caller),
        }
    };
    // Begin before the write, which may delete the very token that asks for it.
    let mut record = writes.then(begin);
    if let Some(record) = record.as_mut().filter(|_| trail.is_enforced()) {
        record.write(Stage::OperationReceived).map_err(|error| {
            Error::internal(format_args!("nothing was done, since the audit trail cannot be written: {error}"))
        })?;
    }
    let pending = record.map(CompleteOnDrop);
    let result = answer.await;
    let is_refused = result.as_ref().map_or_else(|error| error.status, Response::status) == StatusCode::FORBIDDEN;
    if let Some(mut pending) = pending.or_else(|| is_refused.then(|| CompleteOnDrop(begin()))) {
        pending.0.entry.response = Some(response_record(&result));
    }
    result
}

struct Record<'a> {
    agent: &'a Agent,
    trail: &'a AuditTrail,
    request: &'a Request,
    entry: Entry,
    /// `None` without a valid token.
    source: Option<Source>,
}

impl Record<'_> {
    fn write(&mut self, stage: Stage) -> std::io::Result<()> {
        self.entry.stage = stage;
        let status = self.entry.response.as_ref().map(|response| response.status_code);
        let source = match &self.source {
            Some(source) => source.clone(),
            None if !self.agent.config.tokens && status != Some(StatusCode::FORBIDDEN.as_u16()) => Source::Operator,
            None if status.is_some_and(|status| status < 400) => Source::Anonymous,
            None => Source::Refused,
        };
        self.trail.write(&source, &self.entry, &|source| is_deleted(self.agent, source))
    }
}

/// Records the end of a request however that comes, even if the caller leaves and the future is dropped.
struct CompleteOnDrop<'a>(Record<'a>);

impl Drop for CompleteOnDrop<'_> {
    fn drop(&mut self) {
        let Record { entry, request, .. } = &mut self.0;
        entry.response.get_or_insert_with(|| ResponseRecord {
            status_code: CALLER_LEFT,
            error: Some("the caller left before the answer".into()),
            index: None,
        });
        if let Some(AuditObject { namespace, name }) = request.audit_object.get() {
            entry.request.object = Some(name.clone());
            if let Some(namespace) = namespace {
                entry.request.namespace.id.clone_from(namespace);
            }
        }
        // The trail logs its own failure, and it is too late to refuse the request.
        let _ = self.0.write(Stage::OperationComplete);
    }
}

/// Whether the token or namespace behind `source` no longer exists. A client has no state, so it cannot tell.
fn is_deleted(agent: &Agent, source: &Source) -> bool {
    let Some(state) = agent.server().map(|server| server.watch().borrow().clone()) else { return false };
    match source {
        Source::Token(accessor) => state.token(*accessor).is_none(),
        Source::Tasks(namespace) => state.namespace(namespace).is_none(),
        Source::Operator | Source::Anonymous | Source::Refused => false,
    }
}

fn source(caller: &Caller) -> Option<Source> {
    match (&caller.token, &caller.workload) {
        _ if caller.is_management => Some(Source::Operator),
        (Some(token), _) => Some(Source::Token(token.accessor)),
        (None, workload) => workload.as_ref().map(|workload| Source::Tasks(workload.job.namespace.clone())),
    }
}

/// A client has no `state`, and so knows no token.
fn entry(agent: &Agent, request: &Request, state: Option<&State>, caller: &Caller) -> Entry {
    let parameters = PARAMETERS.iter().filter_map(|&name| Some((name, clipped(request.parameter(name)?))));
    let user_agent = request.head.headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
    let record = RequestRecord {
        operation: request.head.method.to_string(),
        endpoint: clipped(&path_without_secrets(request, state)),
        namespace: drover_audit::Namespace { id: clipped(request.namespace()) },
        parameters: parameters.chain(program(request).map(|program| ("program", program))).collect(),
        object: None,
        request_meta: drover_audit::RequestMeta {
            remote_address: request.provenance.remote,
            user_agent: clipped(user_agent.unwrap_or_default()),
        },
        node_meta: drover_audit::NodeMeta { name: agent.config.name.clone() },
    };
    Entry::new(Uuid::from_bytes(random()).to_string(), SystemTime::now().into(), auth(request, state, caller), record)
}

/// Somebody may give a token's secret where its accessor is asked for.
fn path_without_secrets(request: &Request, state: Option<&State>) -> String {
    let is_secret = |text: &str| {
        text.len() > 30 && state.is_some_and(|state| state.token_with_secret(&digest(text.as_bytes())).is_some())
    };
    let segments = request.head.uri.path().split('/');
    Vec::from_iter(segments.map(|segment| if is_secret(segment) { "(secret)" } else { segment })).join("/")
}

/// The first word of an `exec` command. Passwords go in the arguments, and in a `NAME=VALUE` before it.
fn program(request: &Request) -> Option<String> {
    let words: Vec<String> = serde_json::from_str(request.parameter("command")?).ok()?;
    words.first()?.split(|c: char| c == '=' || c.is_whitespace()).next().map(clipped)
}

fn auth(request: &Request, state: Option<&State>, caller: &Caller) -> Auth {
    let without_token =
        |accessor: &str, name: &str| Auth { accessor_id: accessor.into(), name: name.into(), policies: Vec::new() };
    if request.secret().is_none() && caller.token.is_none() {
        return without_token("anonymous", "Anonymous Token");
    }
    // An expired token identifies nobody, but is still worth naming.
    let token = caller.token.as_ref().or_else(|| state?.token_with_secret(&digest(request.secret()?)));
    match (token.map(|token| &token.value), caller.display_name()) {
        (Some(Token { accessor, name, .. }), _) => Auth {
            accessor_id: accessor.to_string(),
            name: name.clone(),
            policies: caller.policies.iter().map(|policy| policy.name.clone()).collect(),
        },
        (None, Some(task)) => without_token("workload", &task),
        (None, None) => without_token("unknown", "a token that is not known"),
    }
}

fn response_record(result: &Result<Response>) -> ResponseRecord {
    let (status, error, index) = match result {
        Ok(response) => (response.status(), response.extensions().get::<Error>(), response.headers().get(INDEX_HEADER)),
        Err(error) => (error.status, Some(error), None),
    };
    // Quote only a refusal: the text of another error may repeat a part of the body.
    let error = match status {
        StatusCode::FORBIDDEN => error.map(|error| clipped(&error.message)),
        _ if status.as_u16() >= 400 => status.canonical_reason().map(str::to_owned),
        _ => None,
    };
    ResponseRecord {
        status_code: status.as_u16(),
        error,
        index: index.and_then(|index| index.to_str().ok()?.parse().ok()),
    }
}

/// What `command` changes, for the commands whose request's path may not say.
pub(crate) fn object_of(command: &Command) -> Option<AuditObject> {
    let named = |kind, name: &dyn Display| Some(AuditObject { namespace: None, name: format!("{kind} {name}") });
    match command {
        Command::RegisterJob { job, .. }
        | Command::StoreJob { job, .. }
        | Command::Deployment(DeploymentCommand::Resubmit { job, .. }) => {
            Some(AuditObject { namespace: Some(job.namespace.clone()), name: format!("job {}", job.id) })
        }
        Command::Session(SessionCommand::Grant { session, .. }) => named("token", &session.token),
        Command::PutPool(pool) => named("node pool", &pool.name),
        Command::Access(AccessCommand::PutNamespace(namespace)) => named("namespace", &namespace.name),
        Command::Access(AccessCommand::PutRole(role)) => named("role", &role.name),
        Command::Access(AccessCommand::CreateToken(token)) => named("token", &token.accessor),
        _ => None,
    }
}
