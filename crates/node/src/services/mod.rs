//! Registers allocations' services, and runs their checks.
//!
//! Each runner has its [`AllocServices`], which keeps an `instance` for every service block whose task is running. An
//! instance fills in its block (`resolve`), runs its checks (`probe`) and tracks their results (`check_tracker`). All
//! instances are in the node's [`ServiceRegistry`], with which `consul_sync` keeps Consul in step. drover's own catalog
//! needs only the runner's report.

mod check_tracker;
mod connection;
mod consul_sync;
mod instance;
mod probe;
mod registry;
mod resolve;
mod running;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_hooks::AllocRef;
use drover_model::alloc::service::{Catalog, Registration};
use drover_model::job::{NumberedService, registration_id};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::consul_sync::{consul_attributes, sync_consul};
use self::instance::Instance;
pub(crate) use self::registry::ServiceRegistry;
pub(crate) use self::resolve::{ServiceError, validate};
use crate::lifecycle::{AllocLifecycle, GroupPolicy};

/// Changes of health that come this close together share a report.
const BATCH_WINDOW: Duration = Duration::from_millis(10);
/// How long a stop waits for catalogs that are slow or away to drop its services.
const DEREGISTER_WAIT_MAX: Duration = Duration::from_secs(1);

/// The services of one allocation.
pub(crate) struct AllocServices {
    registry: Arc<ServiceRegistry>,
    /// The version of the allocation that the serial numbers were last given for.
    numbered_for: Option<AllocRef>,
    /// By serial number.
    registered: BTreeMap<u32, Registered>,
    changed: Arc<Notify>,
    /// Whether Consul has yet to hear of a deregistration.
    awaits_consul: bool,
}

/// An instance that is in the registry until this is dropped.
struct Registered {
    instance: Arc<Instance>,
    /// `None` for an instance that an earlier agent registered, until its task is adopted.
    running: Option<AbortOnDropHandle<()>>,
    registry: Arc<ServiceRegistry>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.registry.remove(&self.instance);
    }
}

impl AllocServices {
    /// What an earlier agent registered is in the registry from here on, so that Consul never loses it.
    pub(crate) fn new(registry: Arc<ServiceRegistry>, alloc: &AllocRef, lifecycle: &AllocLifecycle) -> Self {
        let mut services = Self {
            registry,
            numbered_for: None,
            registered: BTreeMap::new(),
            changed: Arc::default(),
            awaits_consul: false,
        };
        for entry in &lifecycle.service_serials.entries {
            let id = registration_id(alloc.node().id, alloc.id(), entry.serial);
            if let Some(known) = lifecycle.registrations.iter().find(|known| known.id == id) {
                services.add(alloc, entry, Some(known.clone()));
            }
        }
        services
    }

    fn add(&mut self, alloc: &AllocRef, entry: &NumberedService, known: Option<Registration>) -> &mut Registered {
        let instance = Arc::new(Instance::new(alloc.id(), entry.clone(), known, self.changed.clone()));
        self.registry.insert(instance.clone());
        let registered = Registered { instance, running: None, registry: self.registry.clone() };
        self.registered.entry(entry.serial).insert_entry(registered).into_mut()
    }

    /// Resolves when [`Self::reconcile`] has something to do that the tasks did not cause.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
        sleep(BATCH_WINDOW).await;
    }

    /// Brings the instances and the lifecycle in step with each other. Returns whether any service was deregistered.
    pub(crate) fn reconcile(&mut self, alloc: &AllocRef, lifecycle: &mut AllocLifecycle, policy: &GroupPolicy) -> bool {
        if !self.numbered_for.as_ref().is_some_and(|known| known.is_same_version(alloc)) {
            let as_canary = alloc.placement.canary.then(|| alloc.group().as_canary());
            let group = as_canary.as_ref().unwrap_or(alloc.group());
            lifecycle.service_serials = Arc::new(lifecycle.service_serials.updated(group));
            self.numbered_for = Some(alloc.clone());
        }
        for request in self.registered.values().filter_map(|registered| registered.instance.take_restart_request()) {
            lifecycle.restart_unhealthy(policy, request.task.as_deref(), &request.check, alloc.now());
        }
        let mut previous = std::mem::take(&mut self.registered);
        for entry in &lifecycle.service_serials.entries {
            let task = entry.task.as_deref().or(entry.service.task.as_deref());
            let Some(started) = lifecycle.serving_since(policy, task) else { continue };
            let registered = match previous.remove(&entry.serial) {
                Some(same) if same.instance.entry == *entry => self.registered.entry(entry.serial).or_insert(same),
                edited => self.add(alloc, entry, edited.as_ref().and_then(|old| old.instance.registration())),
            };
            registered.instance.set_started(started);
            let run = || running::run(registered.instance.clone(), registered.registry.clone(), alloc.clone());
            registered.running.get_or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(run())));
        }
        lifecycle.registrations = self.registered.values().filter_map(|own| own.instance.registration()).collect();
        self.awaits_consul |= previous.values().any(|old| old.instance.catalog() == Some(Catalog::Consul));
        !previous.is_empty()
    }

    /// Resolves once the catalogs have heard of all deregistrations, which the runner must have reported.
    pub(crate) async fn deregistered(&mut self) {
        let awaits_consul = std::mem::take(&mut self.awaits_consul);
        let heard = async {
            if awaits_consul {
                self.registry.consul_synced().await;
            }
            self.registry.uplink.flushed().await;
        };
        timeout(DEREGISTER_WAIT_MAX, heard).await.ok();
    }
}
