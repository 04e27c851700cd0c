//! The secrets that each task holds. They are kept in memory, from its first start until its allocation ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use drover_model::AllocId;
use drover_model::job::Texts;
use tokio::sync::watch;

use crate::vault::{Session, insist};

#[derive(Clone, Default)]
pub(crate) struct TaskSecrets {
    /// For its environment.
    pub variables: Texts,
    /// By the names that `${...}` knows them by, once all are fetched.
    pub secrets: Option<Arc<Texts>>,
    pub vault: Option<Session>,
    pub consul_token: Option<String>,
}

type ByTask = BTreeMap<String, watch::Sender<TaskSecrets>>;

#[derive(Default)]
pub(crate) struct SecretStore(Mutex<BTreeMap<AllocId, ByTask>>);

impl SecretStore {
    pub(crate) fn get(&self, alloc: AllocId, task: &str) -> Option<watch::Receiver<TaskSecrets>> {
        Some(self.all().get(&alloc)?.get(task)?.subscribe())
    }

    pub(crate) fn open(&self, alloc: AllocId, task: &str) -> watch::Sender<TaskSecrets> {
        self.all().entry(alloc).or_default().entry(task.into()).or_default().clone()
    }

    /// Forgets what an allocation held, and revokes its Vault tokens with their leases.
    pub(crate) fn release(&self, alloc: AllocId) {
        let tasks = self.all().remove(&alloc).unwrap_or_default();
        for session in tasks.into_values().filter_map(|held| held.borrow().vault.clone()) {
            tokio::spawn(async move {
                if insist(|| session.revoke()).await.is_err_and(|error| !error.is_verdict()) {
                    tracing::warn!(
                        "a Vault token of allocation {} could not be revoked, and will lapse",
                        alloc.short()
                    );
                }
            });
        }
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<AllocId, ByTask>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
