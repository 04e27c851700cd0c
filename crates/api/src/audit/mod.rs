//! The audit trail: who changed what and when, each refusal, and each command run in a task.
//!
//! A request is recorded by the agent that answers it, which for a change is the leader.

mod entry;
mod files;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use axum::http::StatusCode;
use axum::response::Response;
use drover_model::job::Glob;
use drover_settings::{Audit, AuditFilter};

use crate::Api;
use crate::error::{Error, Result};
use crate::request::Request;
use crate::route::Route;
use crate::views::Time;
pub(crate) use entry::Object;
use entry::{Answered, Entry, Line};
use files::{Files, Source};

const RECEIVED: &str = "OperationReceived";
const COMPLETE: &str = "OperationComplete";
/// What proxies record when the caller leaves before the answer. The change may still have been made.
const CALLER_LEFT: u16 = 499;

pub(crate) struct Trail {
    settings: Audit,
    path: PathBuf,
    files: Mutex<Files>,
    /// Whether requests need a token.
    tokens: bool,
    /// So that the log says once that lines are being lost, and not for each.
    is_failing: AtomicBool,
}

impl Trail {
    /// Nothing is opened until there is something to record.
    pub(crate) fn new(settings: &Audit, tokens: bool) -> Option<Self> {
        let path = settings.path.clone()?;
        let files = Mutex::new(Files::new(path.clone(), settings));
        Some(Self { settings: settings.clone(), path, files, tokens, is_failing: AtomicBool::new(false) })
    }

    fn leaves_out(&self, Entry { stage, request, .. }: &Entry) -> bool {
        let any = |patterns: &[Glob], text: &str| patterns.iter().any(|pattern| pattern.matches(text));
        self.settings.filters.iter().any(|AuditFilter { endpoints, stages, operations }| {
            any(endpoints, &request.endpoint) && any(stages, stage) && any(operations, &request.operation)
        })
    }

    fn source(&self, entry: &Entry) -> Source {
        let status = entry.response.as_ref().map(|response| response.status_code);
        match &entry.source {
            Some(source) => source.clone(),
            None if !self.tokens && status != Some(StatusCode::FORBIDDEN.as_u16()) => Source::Operator,
            None if status.is_some_and(|status| status < 400) => Source::Anonymous,
            None => Source::Refused,
        }
    }

    fn write(&self, stage: &'static str, entry: &mut Entry) -> std::io::Result<()> {
        entry.stage = stage;
        if self.leaves_out(entry) {
            return Ok(());
        }
        let now = SystemTime::now().into();
        let mut line = serde_json::to_vec(&Line { created_at: Time(now), event_type: "audit", payload: entry })?;
        line.push(b'\n');
        let source = self.source(entry);
        let written = self.files.lock().unwrap_or_else(PoisonError::into_inner).append(&source, &line, now);
        match (self.is_failing.swap(written.is_err(), Ordering::Relaxed), &written) {
            (false, Err(error)) => tracing::error!("cannot write the audit trail {}: {error}", self.path.display()),
            (true, Ok(())) => tracing::info!("the audit trail is being written again"),
            _ => {}
        }
        written
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }
}

/// A change on its way. It is recorded however its request ends.
struct Pending<'a> {
    trail: &'a Trail,
    request: &'a Request,
    entry: Entry,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let error = || Some("the caller left before the answer".into());
        self.entry.response.get_or_insert_with(|| Answered { status_code: CALLER_LEFT, error: error(), index: None });
        if let Some(object) = self.request.object.get() {
            self.entry.name(object);
        }
        self.trail.write(COMPLETE, &mut self.entry).ok();
    }
}

fn answered(result: &Result<Response>) -> Answered {
    let response = match result {
        Ok(response) => response,
        Err(error) => return Answered::new(error.status, Some(&error.message), None),
    };
    let index = response.headers().get("x-nomad-index").and_then(|index| index.to_str().ok()?.parse().ok());
    Answered::new(response.status(), response.extensions().get::<Error>().map(|error| &*error.message), index)
}

impl Api {
    /// Runs `answer`, and records the request if it is a change or is refused. Without a route it is not a change.
    pub(crate) async fn audited(
        &self,
        route: Option<&Route>,
        request: &Request,
        answer: impl Future<Output = Result<Response>>,
    ) -> Result<Response> {
        let Some(trail) = &self.0.trail else { return answer.await };
        // Made before the change, which may delete the very token that asks for it.
        let mut change = route.is_some_and(Route::changes_something).then(|| self.entry(request));
        if let Some(entry) = change.as_mut().filter(|_| trail.settings.enforced) {
            trail.write(RECEIVED, entry).map_err(|error| {
                Error::internal(format_args!("nothing was done, since the audit trail cannot be written: {error}"))
            })?;
        }
        let pending = change.map(|entry| Pending { trail, request, entry });
        let result = answer.await;
        let is_refused = result.as_ref().map_or_else(|error| error.status, Response::status) == StatusCode::FORBIDDEN;
        if let Some(mut pending) =
            pending.or_else(|| is_refused.then(|| Pending { trail, request, entry: self.entry(request) }))
        {
            pending.entry.response = Some(answered(&result));
        }
        result
    }

    fn entry(&self, request: &Request) -> Entry {
        let state = self.server().map(|server| server.watch().borrow().clone());
        Entry::new(request, state.as_deref(), &self.0.config.name, SystemTime::now().into())
    }
}
