//! Follows a secret in Vault, which has no blocking queries: it is read again when its lease or its time is up.
//!
//! A task gets only what its own token has read. But of all the tasks that use one secret of a KV store, only one polls
//! it, and the others read it again when that one finds a change.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Weak};

use drover_model::input::{Input, InputAnswer};
use drover_model::trust::Digest;
use drover_protocol::secret::digest;
use drover_vault::{Secret, SecretRead, Session};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::publisher::{Publisher, RETRY_MAX};
use super::vault_record::SecretRecord;
use crate::env::TaskRef;
use crate::time::Backoff;

/// Vault's namespace, and what is read in it.
type PollKey = (Option<String>, Input);

#[derive(Default)]
pub(super) struct SharedPolls(Mutex<HashMap<PollKey, Weak<SharedPoll>>>);

#[derive(Default)]
struct SharedPoll {
    /// Held by the task that polls.
    poller: tokio::sync::Mutex<()>,
    /// A digest of what the poller found last.
    latest: watch::Sender<Option<Digest>>,
}

impl SharedPolls {
    fn get(&self, session: &Session, input: &Input) -> Arc<SharedPoll> {
        let mut all = self.0.lock();
        // Dropping dead entries only when the map would grow keeps this cheap.
        if all.len() == all.capacity() {
            all.retain(|_, poll| poll.strong_count() > 0);
        }
        let known = all.entry((session.namespace.clone(), input.clone())).or_default();
        let poll = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&poll);
        poll
    }

    pub(super) async fn follow(&self, input: &Input, task: &TaskRef, mut publisher: Publisher) {
        let mut additions = task.watch_additions();
        loop {
            let Some(session) = additions.borrow().vault.clone() else {
                return publisher.publish(InputAnswer::Denied("the task has no `vault` block".into()));
            };
            let poll = self.get(&session, input);
            let record = SecretRecord::new(task, input, &session);
            let reader = Reader { task, session: &session, input, record, publisher: &mut publisher };
            // A lease ends with the token that took it, so a new token reads the secret again.
            let has_new_token = async {
                additions.wait_for(|all| all.vault.as_ref().is_none_or(|new| new.token != session.token)).await.is_ok()
            };
            tokio::select! {
                never = reader.follow(&poll) => match never {},
                has_new_token = has_new_token => if !has_new_token {
                    return;
                },
            }
        }
    }
}

/// Reads one secret with one token.
struct Reader<'a> {
    task: &'a TaskRef,
    session: &'a Session,
    input: &'a Input,
    record: SecretRecord,
    publisher: &'a mut Publisher,
}

impl Reader<'_> {
    async fn follow(mut self, poll: &SharedPoll) -> Infallible {
        let alloc = &self.task.alloc;
        if let Some((secret, age)) = self.record.load(alloc.now()).await {
            self.publisher.publish(InputAnswer::Found(secret.clone()));
            self.session.wait_until_stale(Secret(&secret), Some(age), alloc.now()).await;
        }
        let mut poller = None;
        let mut latest = poll.latest.subscribe();
        let mut was_woken = false;
        let mut while_absent = Backoff::new(RETRY_MAX, alloc.random());
        loop {
            latest.mark_unchanged();
            let (secret, pause) = match self.read().await {
                SecretRead { response: Ok(secret), is_same_for_all: true } if !Secret(&secret).is_leased() => {
                    while_absent.reset();
                    let pause = Secret(&secret).reread_after(alloc.now());
                    (Some(secret), pause)
                }
                SecretRead { response: Err(error), is_same_for_all: true } if error.is_not_found() => {
                    (None, while_absent.next_wait())
                }
                SecretRead { response, .. } => {
                    poller = None;
                    was_woken = false;
                    match response {
                        Ok(secret) => self.keep_own(secret).await,
                        Err(error) => self.publisher.fail(error.to_answer()).await,
                    }
                    continue;
                }
            };
            let found = Some(digest(json!(secret).to_string().as_bytes()));
            let due = Instant::now() + pause;
            self.publisher.publish(secret.map_or(InputAnswer::Absent, InputAnswer::Found));
            // A read that another task's result caused is not published. Otherwise two tasks whose tokens see different
            // values would make each other read for ever.
            if !was_woken {
                poll.latest.send_if_modified(|latest| std::mem::replace(latest, found) != found || poller.is_some());
            }
            let others_differ =
                async { while latest.changed().await.is_ok() && *latest.borrow_and_update() == found {} };
            let own_turn = async {
                if poller.is_none() {
                    poller = Some(poll.poller.lock().await);
                }
                sleep_until(due).await;
            };
            was_woken = tokio::select! {
                () = others_differ => true,
                () = own_turn => false,
            };
        }
    }

    async fn read(&self) -> SecretRead {
        match self.input {
            Input::Secret { path, data } => self.session.read(path, data).await,
            Input::Secrets { path } => self.session.list(path).await,
            _ => unreachable!("only Vault's inputs are followed here"),
        }
    }

    /// Publishes a secret that is this task's alone, and returns when it must be read again.
    async fn keep_own(&mut self, secret: Value) {
        let alloc = &self.task.alloc;
        self.record.save(&secret, alloc.now()).await;
        self.publisher.publish(InputAnswer::Found(secret.clone()));
        self.session.wait_until_stale(Secret(&secret), None, alloc.now()).await;
    }
}
