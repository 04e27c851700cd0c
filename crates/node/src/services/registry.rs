//! Every service instance on the node, and the node's Consul.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use drover_model::AllocId;
use drover_model::job::Provider;
use drover_model::service::{Catalog, Registration};
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use super::instance::Instance;
use crate::consul::{BadConsul, Consul, ConsulConfig, ConsulError};

/// How long a starting node waits for Consul.
pub(super) const FIRST_ANSWER_MAX: Duration = Duration::from_secs(1);

pub(crate) struct Registry {
    instances: Mutex<BTreeMap<(AllocId, u32), Arc<Instance>>>,
    consul: Option<Consul>,
    optional: bool,
    uses_consul: OnceCell<bool>,
    told_of_fallback: Once,
    /// Counts the changes that Consul must hear of, and those that a finished round has dealt with.
    pub(super) changes: watch::Sender<u64>,
    pub(super) changes_synced: watch::Sender<u64>,
}

impl Registry {
    pub(crate) fn new(config: Option<&ConsulConfig>) -> Result<Self, BadConsul> {
        Ok(Self {
            instances: Mutex::default(),
            consul: config.map(Consul::new).transpose()?,
            optional: config.is_some_and(|config| config.optional),
            uses_consul: OnceCell::new(),
            told_of_fallback: Once::new(),
            changes: watch::Sender::default(),
            changes_synced: watch::Sender::default(),
        })
    }

    /// Whether or not it answered when the node started.
    pub(crate) fn consul_client(&self) -> Option<&Consul> {
        self.consul.as_ref()
    }

    pub(crate) fn is_known_to_use_consul(&self) -> bool {
        self.uses_consul.get() == Some(&true)
    }

    /// `None` if the node does without one. That is settled once, so that no service ever changes its catalog.
    pub(crate) async fn consul(&self) -> Option<&Consul> {
        let consul = self.consul.as_ref()?;
        let is_there = async || {
            let answer = async { timeout(FIRST_ANSWER_MAX, consul.get::<String>("/v1/status/leader")).await };
            let there = !self.optional || !matches!(answer.await, Err(_) | Ok(Err(ConsulError::Unreachable { .. })));
            if !there {
                tracing::info!("no Consul answers, so `consul` services go to drover's own catalog");
            }
            there
        };
        self.uses_consul.get_or_init(is_there).await.then_some(consul)
    }

    pub(super) async fn catalog_for(&self, provider: Provider) -> Catalog {
        if provider == Provider::Nomad {
            return Catalog::Own;
        }
        if self.consul().await.is_some() {
            return Catalog::Consul;
        }
        if self.optional {
            let tell = || tracing::warn!("no Consul answered, so services are in drover's own catalog instead");
            self.told_of_fallback.call_once(tell);
        }
        Catalog::Own
    }

    fn instances(&self) -> MutexGuard<'_, BTreeMap<(AllocId, u32), Arc<Instance>>> {
        self.instances.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn insert(&self, instance: Arc<Instance>) {
        self.instances().insert((instance.alloc, instance.entry.serial), instance);
    }

    /// Unless another has taken its place.
    pub(super) fn remove(&self, instance: &Arc<Instance>) {
        let (mut instances, key) = (self.instances(), (instance.alloc, instance.entry.serial));
        if instances.get(&key).is_some_and(|known| Arc::ptr_eq(known, instance)) {
            instances.remove(&key);
        }
        if instance.catalog() == Some(Catalog::Consul) {
            self.note_change();
        }
    }

    pub(super) fn in_consul(&self) -> Vec<Arc<Instance>> {
        self.instances().values().filter(|instance| instance.catalog() == Some(Catalog::Consul)).cloned().collect()
    }

    /// An allocation's registrations, with each check's latest output.
    pub(crate) fn latest(&self, alloc: AllocId) -> Vec<Registration> {
        self.instances().range((alloc, 0)..=(alloc, u32::MAX)).filter_map(|(_, instance)| instance.latest()).collect()
    }

    pub(super) fn note_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }

    /// Resolves once Consul has been told of every change so far, or could not be.
    pub(super) async fn synced(&self) {
        let changes = *self.changes.borrow();
        self.changes_synced.subscribe().wait_for(|&synced| synced >= changes).await.ok();
    }
}
