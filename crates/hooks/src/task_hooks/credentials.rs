//! What the hooks for identities, tokens and secrets share: their files, and their reports.

use std::io;
use std::time::Duration;

use drover_driver::FsIsolation;
use drover_fs::blocking;
use drover_model::alloc::event::TaskEventKind;
use drover_model::input::{MissingInput, MissingInputs};
use drover_model::job::interpolate;
use drover_model::job::{ChangeMode, Signal};
use drover_protocol::uplink::Uplink;
use drover_storage::{FileAccess, TaskFile};

use super::BATCH_WAIT_MAX;
use crate::changes::Changes;
use crate::env::TaskRef;
use crate::hook::{HookEvent, TaskContext};
use crate::time::Backoff;

pub(super) const RETRY_MAX: Duration = Duration::from_secs(15);
/// So many failures to sign an identity may be an election, and leave no event.
const SIGN_FAILURES_UNREPORTED: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CredentialError {
    #[error("cannot write {path:?}: {cause}")]
    Write { path: String, cause: io::Error },
    #[error("it has waited {minutes} minutes for its secrets: {0}", minutes = BATCH_WAIT_MAX.as_secs() / 60)]
    TimedOut(MissingInputs),
    #[error("this node has no Vault: its settings need `vault {{ enabled = true }}` and an `address`")]
    NoVault,
    #[error("cannot keep its Vault token: {0}")]
    VaultRecord(io::Error),
    #[error("secret {name:?}: {cause}")]
    SecretPath { name: String, cause: interpolate::Error },
    #[error(transparent)]
    Interpolation(#[from] interpolate::Error),
}

pub(super) fn backoff(context: &TaskContext) -> Backoff {
    Backoff::new(RETRY_MAX, context.task.alloc.random())
}

/// Has the servers sign one of the task's identities, and tries until they do.
pub(super) async fn sign(context: &TaskContext, uplink: &Uplink, identity: &str) -> String {
    let mut backoff = backoff(context);
    loop {
        match uplink.sign(context.task.alloc.id(), &context.task.name, identity).await {
            Ok(token) => return token,
            Err(error) if backoff.failures() == SIGN_FAILURES_UNREPORTED => {
                report_event(context, format!("The identity {identity:?} cannot be had yet: {error}")).await;
            }
            Err(_) => {}
        }
        backoff.wait().await;
    }
}

pub(super) async fn report_event(context: &TaskContext, message: String) {
    context.report(HookEvent::Task(TaskEventKind::CredentialMessage(message))).await;
}

/// Applies a `change_mode` for a new credential. `grace` is how long the task may go on with the old one.
pub(super) async fn report_change(
    context: &TaskContext,
    mode: ChangeMode,
    signal: Option<Signal>,
    why: String,
    grace: Duration,
) {
    context.report(HookEvent::Changed(Changes::new(mode, signal, why, Some(grace)))).await;
}

/// Reports what a task is missing, each time that changes.
pub(super) struct MissingReporter<'a> {
    context: &'a TaskContext,
    /// Whether the task waits for these to start. Otherwise it has older ones.
    blocks_start: bool,
    last: Option<MissingInputs>,
}

impl<'a> MissingReporter<'a> {
    pub(super) fn new(context: &'a TaskContext, is_first_credential: bool) -> Self {
        Self { context, blocks_start: is_first_credential && !context.options.is_running, last: None }
    }

    /// Fails once a batch task has waited too long.
    pub(super) async fn report(&mut self, missing: Vec<MissingInput>) -> Result<(), CredentialError> {
        let missing = MissingInputs::new(missing);
        let alloc = &self.context.task.alloc;
        let waited = alloc.now().since(self.context.waiting_since);
        if self.blocks_start && alloc.job.kind.is_batch() && waited >= BATCH_WAIT_MAX {
            return Err(CredentialError::TimedOut(missing));
        }
        if self.last.replace(missing.clone()).is_some_and(|last| last == missing) {
            return Ok(());
        }
        if self.blocks_start {
            self.context.report(HookEvent::Missing(missing)).await;
        } else {
            report_event(self.context, format!("It keeps the credentials that it has: {missing}")).await;
        }
        Ok(())
    }
}

pub(super) fn set_variable(task: &TaskRef, name: &str, value: &str) {
    task.add(|additions| drop(additions.variables.insert(name.into(), value.into())));
}

pub(super) async fn read_file(task: &TaskRef, path: &str) -> Option<Vec<u8>> {
    let file = TaskFile::new(&task.alloc.dir(), &task.name, path).ok()?;
    blocking(move || file.read()).await.ok()
}

pub(super) async fn read_token(task: &TaskRef, path: &str) -> Option<String> {
    parse_token(read_file(task, path).await?)
}

/// The task can write to a token's file, so what is read back must be fit for a header.
pub(super) fn parse_token(bytes: Vec<u8>) -> Option<String> {
    String::from_utf8(bytes).ok().filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()))
}

/// The user of an image is not known here, so its files are readable by all. Their directory keeps others out.
pub(super) async fn write_token(context: &TaskContext, path: &str, token: &str) -> Result<(), CredentialError> {
    let mode = if context.env.isolation == FsIsolation::Image { 0o644 } else { 0o600 };
    write_file(context, path, token, context.env.file_access(mode)).await
}

pub(super) async fn write_file(
    context: &TaskContext,
    path: &str,
    text: &str,
    access: FileAccess,
) -> Result<(), CredentialError> {
    let file = context.env.file(path).map_err(io::Error::other);
    let text = text.to_owned();
    let written = blocking(move || file?.write(text.as_bytes(), access)).await;
    written.map_err(|cause| CredentialError::Write { path: path.into(), cause })
}
