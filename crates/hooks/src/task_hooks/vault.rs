//! The `vault` block: logs a task in to Vault with its identity, and keeps its token renewed.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::time::Duration;

use drover_fs::blocking;
use drover_model::input::{Input, MissingInput};
use drover_model::job::{self, Identity, Task};
use drover_protocol::uplink::Uplink;
use drover_storage::{FileAccess, TaskFile};
use drover_vault::{Login, Session, Vault};
use tokio::time::sleep;

use super::credentials::{self, CredentialError, MissingReporter, parse_token, set_variable};
use crate::allocation::Allocation;
use crate::description::NodeDescription;
use crate::env::TaskRef;
use crate::hook::{TaskContext, TaskHook};

const TOKEN_FILE: &str = "secrets/vault_token";
/// Under `disable_file`, the next agent reads the token from this file, which the task cannot reach.
const HIDDEN_TOKEN_FILE: &str = "vault_token";
/// Where format 1 has that file.
const FORMAT_1_HIDDEN_TOKEN_FILE: &str = "private/vault_token";
const FINGERPRINT_RETRY: Duration = Duration::from_secs(5);
const FINGERPRINT_EVERY: Duration = Duration::from_secs(10 * 60);

pub(crate) struct VaultHook {
    pub vault: Option<Vault>,
    pub uplink: Uplink,
}

impl TaskHook for VaultHook {
    /// `None` while Vault has yet to confirm the token of a running task.
    type State = Option<Login>;
    type Error = CredentialError;

    fn applies(&self, _: &Allocation, task: &Task) -> bool {
        task.vault.is_some()
    }

    async fn start(&self, context: &TaskContext) -> Result<Option<Login>, CredentialError> {
        let task = self.for_task(context)?;
        match task.recorded_token().await.filter(|_| context.options.is_running) {
            // The other hooks of a running task must not wait for Vault.
            Some(token) => task.expose(&task.anonymous.with_token(&token), Duration::ZERO).await.map(|()| None),
            None => task.log_in(true).await.map(Some),
        }
    }

    async fn reconcile(&self, context: &TaskContext, login: Option<Login>) -> Result<Infallible, CredentialError> {
        let task = self.for_task(context)?;
        let mut login = match login {
            Some(login) => login,
            None => task.log_in(true).await?,
        };
        while !task.block.allow_token_expiration && !login.ttl.is_zero() {
            login.keep_renewed().await;
            login = task.log_in(false).await?;
        }
        pending().await
    }

    /// Revoking the token ends its leases too.
    fn stop(&self, task: &TaskRef) {
        // The token of an allocation that ended under an earlier agent is only in its file, which is unmounted next.
        let recorded = || {
            let (block, vault) = self.block_and_vault(task.spec()?)?;
            Some(anonymous_session(vault, block).with_token(&read_recorded_token(task, block)?))
        };
        let Some(session) = task.additions().vault.or_else(recorded) else { return };
        let alloc = task.alloc.id();
        tokio::spawn(async move {
            if session.revoke_self().await.is_err_and(|error| !error.is_permanent()) {
                tracing::warn!("a Vault token of allocation {} could not be revoked, and will lapse", alloc.short());
            }
        });
    }

    /// The jobs that Nomad hands out have a constraint on `vault.version`.
    async fn fingerprint(&self, node: &NodeDescription) {
        let Some(vault) = &self.vault else { return };
        loop {
            let answer = vault.version().await;
            let pause = if answer.is_ok() { FINGERPRINT_EVERY } else { FINGERPRINT_RETRY };
            if let Ok(Some(version)) = answer {
                node.update(|info| drop(info.attributes.insert("vault.version".into(), version)));
            }
            sleep(pause).await;
        }
    }
}

impl VaultHook {
    fn for_task<'a>(&'a self, context: &'a TaskContext) -> Result<TaskLogin<'a>, CredentialError> {
        let (block, vault) = self.block_and_vault(&context.env.task).ok_or(CredentialError::NoVault)?;
        Ok(TaskLogin { context, block, vault, uplink: &self.uplink, anonymous: anonymous_session(vault, block) })
    }

    fn block_and_vault<'a>(&'a self, task: &'a Task) -> Option<(&'a job::Vault, &'a Vault)> {
        task.vault.as_ref().filter(|block| block.cluster == "default").zip(self.vault.as_ref())
    }
}

fn anonymous_session(vault: &Vault, block: &job::Vault) -> Session {
    vault.session(block.namespace.clone().or(vault.config().namespace.clone()))
}

/// The token that this agent or an earlier one has given the task. It reads a small file.
fn read_recorded_token(task: &TaskRef, block: &job::Vault) -> Option<String> {
    let dir = task.alloc.dir();
    let read_from_task_dir = |path| TaskFile::new(&dir, &task.name, path).ok()?.read().ok();
    let bytes = if block.disable_file {
        let hidden = TaskFile::in_credentials(&dir, &task.name, HIDDEN_TOKEN_FILE).read().ok();
        hidden.or_else(|| read_from_task_dir(FORMAT_1_HIDDEN_TOKEN_FILE))
    } else {
        read_from_task_dir(TOKEN_FILE)
    };
    parse_token(bytes?)
}

/// What one task logs in with.
struct TaskLogin<'a> {
    context: &'a TaskContext,
    block: &'a job::Vault,
    vault: &'a Vault,
    uplink: &'a Uplink,
    anonymous: Session,
}

impl TaskLogin<'_> {
    /// Tries until Vault accepts, and gives the task the token. A first login goes on with the token that the task has,
    /// if that is still valid.
    async fn log_in(&self, is_first: bool) -> Result<Login, CredentialError> {
        let mut recorded = if is_first { self.recorded_token().await } else { None };
        let mut backoff = credentials::backoff(self.context);
        let mut reporter = MissingReporter::new(self.context, is_first);
        loop {
            let attempt = match &recorded {
                Some(token) => self.anonymous.resume(token).await,
                None => {
                    let jwt = credentials::sign(self.context, self.uplink, Identity::FOR_VAULT).await;
                    self.anonymous.log_in(&jwt, self.block.role.as_deref()).await
                }
            };
            let error = match attempt {
                Ok(login) => return self.expose(&login.session, login.grace_period()).await.map(|()| login),
                Err(error) if error.is_permanent() && recorded.take().is_some() => continue,
                Err(error) => error,
            };
            let input = Input::Secret { path: self.vault.login_path(), data: Vec::new() };
            let why = error.to_string();
            let missing = if error.is_permanent() {
                MissingInput::Denied { input, why }
            } else {
                MissingInput::Unreachable { input, why }
            };
            reporter.report(vec![missing]).await?;
            backoff.wait().await;
        }
    }

    /// Gives the task the token. If that replaces another, the task may go on with the old one for `grace`.
    async fn expose(&self, session: &Session, grace: Duration) -> Result<(), CredentialError> {
        let task = &self.context.task;
        let is_replaced = self.recorded_token().await.is_some_and(|old| old != session.token);
        task.add(|additions| additions.vault = Some(session.clone()));
        self.record_token(&session.token).await?;
        if self.block.env {
            set_variable(task, "VAULT_TOKEN", &session.token);
            if let Some(namespace) = &session.namespace {
                set_variable(task, "VAULT_NAMESPACE", namespace);
            }
        }
        if is_replaced {
            let why = "it has a new Vault token".into();
            credentials::report_change(self.context, self.block.change_mode, self.block.change_signal, why, grace)
                .await;
        }
        Ok(())
    }

    async fn recorded_token(&self) -> Option<String> {
        let task = self.context.task.clone();
        let block = self.block.clone();
        blocking(move || read_recorded_token(&task, &block)).await
    }

    async fn record_token(&self, token: &str) -> Result<(), CredentialError> {
        if !self.block.disable_file {
            return credentials::write_token(self.context, TOKEN_FILE, token).await;
        }
        let dir = self.context.env.dir.clone();
        let task = self.context.task.name.clone();
        let token = token.to_owned();
        let record = move || {
            dir.create_credentials(&task)?;
            TaskFile::in_credentials(&dir, &task, HIDDEN_TOKEN_FILE).write(token.as_bytes(), FileAccess::AGENT_ONLY)?;
            if let Ok(old) = TaskFile::new(&dir, &task, FORMAT_1_HIDDEN_TOKEN_FILE) {
                old.remove().ok();
            }
            io::Result::Ok(())
        };
        blocking(record).await.map_err(CredentialError::VaultRecord)
    }
}
