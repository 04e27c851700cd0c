//! `secret` blocks. Each is fetched once, except that a dynamic Vault secret is kept alive, and replaced when it must be.

use std::convert::Infallible;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_driver::runtime::sleep_or_forever;
use drover_model::input::{Input, InputAnswer, MissingInput};
use drover_model::job::{ChangeMode, Secret, Task, Texts};
use drover_protocol::secret::{digest, random};
use drover_storage::FileAccess;
use drover_vault::Secret as VaultSecret;
use futures_util::FutureExt;
use futures_util::future::select_all;
use serde_json::{Value, json};

use super::credentials::{self, CredentialError, MissingReporter, RETRY_MAX, read_file, read_token, write_file};
use crate::allocation::Allocation;
use crate::env::TaskRef;
use crate::hook::{TaskContext, TaskHook};
use crate::inputs::{InputWatcher, Subscription};

/// The values, for the next agent.
const RECORD_FILE: &str = "secrets/.blocks.v1.json";
/// The digest of that record, in a directory that a container cannot change.
const DIGEST_FILE: &str = "private/blocks.v1.digest";
const VAULT_PROVIDER: &str = "vault";

pub(crate) struct SecretsHook {
    pub inputs: Arc<InputWatcher>,
}

pub(crate) struct WatchedSecret {
    block: Secret,
    input: Input,
    subscription: Subscription,
}

impl TaskHook for SecretsHook {
    /// The blocks that may turn out to be dynamic.
    type State = Vec<WatchedSecret>;
    type Error = CredentialError;

    fn applies(&self, _: &Allocation, task: &Task) -> bool {
        !task.secrets.is_empty()
    }

    /// The values are read back, not fetched again, since their store may have changed.
    async fn restore(&self, task: &TaskRef) {
        if let Some(values) = recorded_values(task).await {
            task.add(|additions| additions.secrets = Some(Arc::new(values)));
        }
    }

    async fn start(&self, context: &TaskContext) -> Result<Self::State, CredentialError> {
        self.restore(&context.task).await;
        let has_values = context.task.additions().secrets.is_some();
        let needed = context.env.task.secrets.iter().filter(|block| !has_values || block.provider == VAULT_PROVIDER);
        let mut watched = needed.map(|block| self.watch(context, block)).collect::<Result<Vec<_>, _>>()?;
        if !has_values {
            let values = wait_for_values(context, &mut watched).await?;
            expose(context, values).await;
            watched.retain(|secret| secret.block.provider == VAULT_PROVIDER);
        }
        Ok(watched)
    }

    /// A secret's lease is renewed for as long as it is watched.
    async fn reconcile(&self, context: &TaskContext, mut watched: Self::State) -> Result<Infallible, CredentialError> {
        loop {
            let is_static =
                |answer: &InputAnswer| matches!(answer, InputAnswer::Found(found) if !VaultSecret(found).is_dynamic());
            watched.retain(|secret| !secret.subscription.answer().is_some_and(|answer| is_static(&answer)));
            apply_replacements(context, &watched).await;
            any_change(&mut watched).await;
        }
    }
}

impl SecretsHook {
    fn watch(&self, context: &TaskContext, block: &Secret) -> Result<WatchedSecret, CredentialError> {
        let path = context.env.scope()?.fill_strict(&block.path);
        let path = path.map_err(|cause| CredentialError::SecretPath { name: block.name.clone(), cause })?;
        let path = path.expose().trim_matches('/').into();
        let input = if block.provider == VAULT_PROVIDER {
            Input::Secret { path, data: Vec::new() }
        } else {
            let namespace = block.setting("namespace").unwrap_or(&context.task.alloc.job.namespace);
            Input::Variable { namespace: namespace.into(), path }
        };
        Ok(WatchedSecret { block: block.clone(), subscription: self.inputs.subscribe(&input, &context.task), input })
    }
}

async fn wait_for_values(context: &TaskContext, watched: &mut [WatchedSecret]) -> Result<Texts, CredentialError> {
    let mut reporter = MissingReporter::new(context, true);
    // A batch task's wait has a limit, which is checked with each report.
    let report_every = context.task.alloc.job.kind.is_batch().then_some(RETRY_MAX);
    loop {
        match values_or_missing(watched) {
            Some(Ok(values)) => return Ok(values),
            Some(Err(missing)) => reporter.report(missing).await?,
            None => {}
        }
        tokio::select! {
            () = any_change(watched) => {}
            () = sleep_or_forever(report_every) => {}
        }
    }
}

/// `None` until every store has answered.
fn values_or_missing(watched: &[WatchedSecret]) -> Option<Result<Texts, Vec<MissingInput>>> {
    let mut values = Texts::new();
    let mut missing = Vec::new();
    for WatchedSecret { block, input, subscription } in watched {
        let input = input.clone();
        match &*subscription.answer()? {
            InputAnswer::Found(found) => values.extend(items(block, found)),
            InputAnswer::Absent => missing.push(MissingInput::Absent(input)),
            InputAnswer::Denied(why) => missing.push(MissingInput::Denied { input, why: why.clone() }),
            InputAnswer::Unreachable(why) => missing.push(MissingInput::Unreachable { input, why: why.clone() }),
        }
    }
    Some(if missing.is_empty() { Ok(values) } else { Err(missing) })
}

/// Gives the task the dynamic secrets that differ from those which it has, and applies its `change_mode`.
async fn apply_replacements(context: &TaskContext, watched: &[WatchedSecret]) {
    let mut values = context.task.additions().secrets.as_deref().cloned().unwrap_or_default();
    let mut replaced = None;
    for WatchedSecret { block, subscription, .. } in watched {
        let answer = subscription.answer();
        let Some(InputAnswer::Found(found)) = answer.as_deref() else { continue };
        if !VaultSecret(found).is_dynamic() {
            continue;
        }
        for (name, value) in items(block, found) {
            if values.insert(name, value.clone()) != Some(value) {
                replaced = Some((block, VaultSecret(found).grace_period(context.task.alloc.now()).unwrap_or_default()));
            }
        }
    }
    let Some((block, grace)) = replaced else { return };
    expose(context, values).await;
    let why = format!("its secret {:?} could not be renewed, and has been replaced", block.name);
    // Only a restart can give a process other variables.
    if context.env.task.vault.as_ref().is_some_and(|vault| vault.change_mode == ChangeMode::Restart) {
        credentials::report_change(context, ChangeMode::Restart, None, why, grace).await;
    } else {
        credentials::report_event(context, format!("It needs a restart, because {why}")).await;
    }
}

async fn recorded_values(task: &TaskRef) -> Option<Texts> {
    let recorded_digest = read_token(task, DIGEST_FILE).await?;
    let record = read_file(task, RECORD_FILE).await?;
    let (_salt, values): (String, Texts) = serde_json::from_slice(&record).ok()?;
    (recorded_digest == digest_of(&record)).then_some(values)
}

async fn expose(context: &TaskContext, values: Texts) {
    // The salt keeps the digest, which is on the disk, from confirming a guess at a secret.
    let record = json!((URL_SAFE_NO_PAD.encode(random::<16>()), &values)).to_string();
    // Without the record the next agent fetches the values again, so a failure here need not fail the task.
    if write_file(context, RECORD_FILE, &record, FileAccess::AGENT_ONLY).await.is_ok() {
        write_file(context, DIGEST_FILE, &digest_of(record.as_bytes()), FileAccess::AGENT_ONLY).await.ok();
    }
    context.task.add(|additions| additions.secrets = Some(Arc::new(values)));
}

async fn any_change(watched: &mut [WatchedSecret]) {
    if watched.is_empty() {
        return std::future::pending().await;
    }
    select_all(watched.iter_mut().map(|secret| secret.subscription.changed().boxed())).await;
}

fn digest_of(record: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(digest(record).0)
}

/// A block's values, under the names that `${...}` knows them by.
fn items(block: &Secret, found: &Value) -> Texts {
    let items = match &*block.provider {
        VAULT_PROVIDER if block.setting("engine") == Some("kv_v1") || VaultSecret(found).is_dynamic() => &found["data"],
        VAULT_PROVIDER => &found["data"]["data"],
        _ => &found["Items"],
    };
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let items = items.as_object().into_iter().flatten();
    items.map(|(key, value)| (format!("secret.{}.{key}", block.name), text(value))).collect()
}
