//! Watches what templates and `secret` blocks read: each input once, however many tasks use it.
//!
//! A kind of input has an arm in [`InputWatcher::audience`], which says who may share its watch, and one in
//! [`InputWatcher::follow`], which feeds a [`Publisher`] until the last [`Subscription`] is dropped. An answer that depends
//! on a task's identity is published to that task alone, and `variables` and `vault` share the watching underneath.

mod catalog;
mod consul;
mod file;
mod publisher;
mod variables;
mod vault;
mod vault_record;

use std::collections::HashMap;
use std::sync::Arc;

use drover_fs::blocking;
use drover_model::input::{Input, InputAnswer};
use drover_protocol::uplink::Uplink;
use drover_vault::{Secret, Session};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::publisher::Publisher;
use self::vault_record::SecretRecord;
use crate::changes::Lease;
use crate::consul::ConsulAgent;
use crate::env::TaskRef;

/// An input, and its audience.
type WatchKey = (Input, String);

pub(crate) struct InputWatcher {
    watches: Mutex<HashMap<WatchKey, Watch>>,
    uplink: Uplink,
    consul: Arc<ConsulAgent>,
    variables: variables::VariableWatches,
    vault_polls: vault::SharedPolls,
}

struct Watch {
    answer: watch::Receiver<Option<Arc<InputAnswer>>>,
    subscribers: usize,
    _following: AbortOnDropHandle<()>,
}

impl InputWatcher {
    pub(crate) fn new(uplink: Uplink, consul: Arc<ConsulAgent>) -> Self {
        Self {
            watches: Mutex::default(),
            uplink,
            consul,
            variables: Default::default(),
            vault_polls: Default::default(),
        }
    }

    pub(crate) fn subscribe(self: &Arc<Self>, input: &Input, task: &TaskRef) -> Subscription {
        let key = (input.clone(), self.audience(input, task));
        let mut watches = self.watches.lock();
        let watch = watches.entry(key.clone()).or_insert_with(|| {
            let (publisher, answer) = Publisher::new(task.alloc.random());
            let following = tokio::spawn(self.clone().follow(input.clone(), task.clone(), publisher));
            Watch { answer, subscribers: 0, _following: AbortOnDropHandle::new(following) }
        });
        watch.subscribers += 1;
        let mut answer = watch.answer.clone();
        answer.mark_unchanged();
        Subscription { watcher: self.clone(), key, task: task.clone(), answer }
    }

    /// Two tasks share the watch of an input only if this is the same for both.
    fn audience(&self, input: &Input, task: &TaskRef) -> String {
        match input {
            Input::Consul(query) => consul::audience(&self.consul, query, task),
            Input::Service { .. } | Input::Services { .. } => String::new(),
            Input::Variable { .. }
            | Input::Variables { .. }
            | Input::Secret { .. }
            | Input::Secrets { .. }
            | Input::File(_) => task.key().to_string(),
        }
    }

    /// `task` is the first of the audience. It stands for all of them, also after it has ended.
    async fn follow(self: Arc<Self>, input: Input, task: TaskRef, publisher: Publisher) {
        match &input {
            Input::Consul(query) => consul::follow(&self.consul, &self.uplink, query, &task, publisher).await,
            Input::Service { .. } | Input::Services { .. } => {
                catalog::follow(&self.uplink, &input, publisher, |json| json).await;
            }
            Input::File(path) => file::follow(path, &task, publisher).await,
            Input::Variable { .. } | Input::Variables { .. } => {
                self.variables.follow(&self.uplink, &input, &task, publisher).await;
            }
            Input::Secret { .. } | Input::Secrets { .. } => self.vault_polls.follow(&input, &task, publisher).await,
        }
    }
}

/// One task's share in a watch.
pub(crate) struct Subscription {
    watcher: Arc<InputWatcher>,
    key: WatchKey,
    task: TaskRef,
    answer: watch::Receiver<Option<Arc<InputAnswer>>>,
}

impl Subscription {
    /// `None` until the store has answered. The `Arc` stays the same for as long as the answer does.
    pub(crate) fn answer(&self) -> Option<Arc<InputAnswer>> {
        self.answer.borrow().clone()
    }

    pub(crate) async fn changed(&mut self) {
        if self.answer.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Whether the answer is a dynamic Vault secret.
    pub(crate) fn has_lease(&self) -> bool {
        let is_dynamic =
            matches!(self.answer().as_deref(), Some(InputAnswer::Found(secret)) if Secret(secret).is_dynamic());
        is_dynamic && matches!(self.key.0, Input::Secret { .. })
    }

    /// Revoking the lease has no effect if the task has come to use the secret again by then.
    pub(crate) fn into_lease(self) -> Lease {
        Lease(Box::pin(async move {
            let answer = self.answer();
            let session = blocking(move || self.end_if_last()).await;
            if let (Some(session), Some(InputAnswer::Found(secret))) = (session, answer.as_deref())
                && session.revoke(Secret(secret)).await.is_err()
            {
                tracing::warn!("a lease that a template no longer uses could not be revoked, and will lapse");
            }
        }))
    }

    /// Ends a Vault watch that nobody else subscribes to, and returns the session that its secret belongs to.
    fn end_if_last(&self) -> Option<Session> {
        let session = self.task.additions().vault?;
        // The lock keeps a new watch from reading the record of a lease that is about to end.
        let mut watches = self.watcher.watches.lock();
        watches.get(&self.key).filter(|watch| watch.subscribers == 1)?;
        SecretRecord::new(&self.task, &self.key.0, &session).remove();
        watches.remove(&self.key);
        Some(session)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut watches = self.watcher.watches.lock();
        // The key may have a newer watch by now, if this one's lease was revoked.
        let own = watches.get_mut(&self.key).filter(|watch| watch.answer.same_channel(&self.answer));
        let Some(watch) = own else { return };
        watch.subscribers -= 1;
        if watch.subscribers == 0 {
            watches.remove(&self.key);
        }
    }
}
