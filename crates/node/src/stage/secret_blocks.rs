//! Fetches a task's `secret` blocks. Each is fetched once, unless Vault has made it for the task: that is kept alive,
//! and replaced when it must be.

use std::convert::Infallible;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::input::{Input, InputAnswer, MissingInput};
use drover_model::job::{ChangeMode, Secret, Texts};
use drover_protocol::secret::{digest, random};
use futures_util::FutureExt;
use futures_util::future::select_all;
use serde_json::{Value, json};

use super::credentials::{AGENTS_OWN, Credentials, RETRY_MAX};
use super::hand::Brief;
use crate::inputs::{Subscription, is_dynamic, patience};
use crate::site;

/// What the blocks came to, for the next agent.
const RECORD: &str = "secrets/.blocks.v1.json";
/// The digest of that record, where a container cannot change it too.
const SEAL: &str = "private/blocks.v1.digest";
const VAULT: &str = "vault";

pub(super) struct Followed<'a> {
    block: &'a Secret,
    input: Input,
    watch: Subscription,
}

impl<'a> Credentials<'a> {
    /// Takes up the items from an earlier agent, since their store may have changed.
    pub(super) async fn recall_secrets(&self) -> Option<()> {
        self.setup.task.secrets.first()?;
        let (seal, record) = (self.read(SEAL).await?, self.read_bytes(RECORD).await?);
        let (_salt, values): (String, Texts) = serde_json::from_slice(&record).ok()?;
        (seal == seal_of(&record)).then(|| self.held.send_modify(|held| held.secrets = Some(Arc::new(values))))
    }

    /// Waits until every block has its items, and returns those that may need keeping.
    pub(super) async fn fetch_secrets(&self) -> Result<Vec<Followed<'a>>, String> {
        let (Brief { site, asker, .. }, blocks) = (self.brief, &self.setup.task.secrets);
        let has_all = blocks.is_empty() || self.held.borrow().secrets.is_some();
        let follow = |block| {
            self.input_of(block).map(|input| Followed { block, watch: Subscription::new(site, &input, asker), input })
        };
        let wanted = blocks.iter().filter(|block| !has_all || block.provider == VAULT);
        let (mut all, mut told) = (wanted.map(follow).collect::<Result<Vec<_>, _>>()?, None);
        if has_all {
            return Ok(all);
        }
        loop {
            if let Some(answers) = all.iter().map(|it| it.watch.answer()).collect::<Option<Vec<_>>>() {
                let (mut values, mut missing) = (Texts::new(), Vec::new());
                for (Followed { block, input, .. }, answer) in all.iter().zip(answers) {
                    let input = input.clone();
                    match InputAnswer::clone(&answer) {
                        InputAnswer::Found(found) => values.extend(items(block, &found)),
                        InputAnswer::Absent => missing.push(MissingInput::Absent(input)),
                        InputAnswer::Denied(why) => missing.push(MissingInput::Denied { input, why }),
                        InputAnswer::Unreachable(why) => missing.push(MissingInput::Unreachable { input, why }),
                    }
                }
                if missing.is_empty() {
                    self.give_secrets(values).await;
                    all.retain(|it| it.block.provider == VAULT);
                    return Ok(all);
                }
                self.lack(missing, &mut told, true).await?;
            }
            tokio::select! {
                () = any_change(&mut all) => {}
                () = site::sleep(self.setup.work.job.kind.is_batch().then_some(RETRY_MAX)) => {}
            }
        }
    }

    /// A secret's lease is renewed for as long as it is watched.
    pub(super) async fn keep_secrets(&self, mut all: Vec<Followed<'_>>) -> Result<Infallible, String> {
        loop {
            let mut values = self.held.borrow().secrets.as_deref().cloned().unwrap_or_default();
            let mut replaced = None;
            all.retain(|Followed { block, watch, .. }| match watch.answer().as_deref() {
                Some(InputAnswer::Found(found)) if is_dynamic(found) => {
                    for (name, value) in items(block, found) {
                        if values.insert(name, value.clone()) != Some(value) {
                            replaced = Some((*block, patience(found, site::now()).unwrap_or_default()));
                        }
                    }
                    true
                }
                Some(InputAnswer::Found(_)) => false,
                _ => true,
            });
            if let Some((block, patience)) = replaced {
                self.give_secrets(values).await;
                let why = format!("its secret {:?} could not be renewed, and has been replaced", block.name);
                // No signal can give a process other variables.
                match self.setup.task.vault.as_ref().map(|vault| vault.change_mode) {
                    Some(ChangeMode::Restart) => self.announce(ChangeMode::Restart, None, why, patience).await,
                    _ => self.note(format!("It needs a restart, because {why}")).await,
                }
            }
            any_change(&mut all).await;
        }
    }

    async fn give_secrets(&self, values: Texts) {
        // The salt keeps the seal, which is on the disk, from confirming a guess at a secret.
        let record = json!((URL_SAFE_NO_PAD.encode(random::<16>()), &values)).to_string();
        // Without the record the next agent fetches them again, which is no reason to fail the task.
        if self.write_as(AGENTS_OWN, RECORD, &record).await.is_ok() {
            self.write_as(AGENTS_OWN, SEAL, &seal_of(record.as_bytes())).await.ok();
        }
        self.held.send_modify(|held| held.secrets = Some(Arc::new(values)));
    }

    fn input_of(&self, block: &Secret) -> Result<Input, String> {
        let path = self.setup.scope()?.fill_strict(&block.path);
        let path = path.map_err(|error| format!("secret {:?}: {error}", block.name))?.expose().trim_matches('/').into();
        let namespace = block.setting("namespace").unwrap_or(&self.setup.work.job.namespace);
        Ok(match &*block.provider {
            VAULT => Input::Secret { path, data: Vec::new() },
            _ => Input::Variable { namespace: namespace.into(), path },
        })
    }
}

async fn any_change(all: &mut [Followed<'_>]) {
    if all.is_empty() {
        return std::future::pending().await;
    }
    select_all(all.iter_mut().map(|it| it.watch.changed().boxed())).await;
}

fn seal_of(record: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(digest(record).0)
}

fn items(block: &Secret, found: &Value) -> Texts {
    let items = match &*block.provider {
        VAULT if block.setting("engine") == Some("kv_v1") || is_dynamic(found) => &found["data"],
        VAULT => &found["data"]["data"],
        _ => &found["Items"],
    };
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let items = items.as_object().into_iter().flatten();
    items.map(|(key, value)| (format!("secret.{}.{key}", block.name), text(value))).collect()
}
