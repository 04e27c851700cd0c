//! Registers allocations' services, and runs their checks.
//!
//! Each runner has its [`Services`], which keeps an `instance` for every service block whose task is running. An
//! instance has its block filled in (`resolve`), runs its checks (`probe`) and weighs their results (`gauge`). All
//! instances are in the node's [`Registry`], with which `sync` keeps Consul in step. drover's own catalog needs no
//! more than the runner's report.

mod gauge;
mod instance;
mod listing;
mod probe;
mod registry;
mod resolve;
pub(crate) mod sync;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_model::job::{NumberedService, registration_id};
use drover_model::service::{Catalog, Registration};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::allocation::Allocation;
use crate::lifecycle::{AllocLifecycle, GroupPolicy};
use crate::site::{Site, now};
use instance::Instance;
pub(crate) use registry::Registry;
pub(crate) use resolve::validate;

/// Changes of health that come this close together share a report.
const GATHER: Duration = Duration::from_millis(10);
/// How long a stop waits for catalogs that are slow or away to drop its services.
const WITHDRAWAL_MAX: Duration = Duration::from_secs(1);

/// The services of one allocation.
pub(crate) struct Services {
    site: Arc<Site>,
    /// What the roster was last made from.
    work: Option<Arc<Allocation>>,
    live: BTreeMap<u32, Live>,
    news: Arc<Notify>,
    /// Whether Consul has yet to hear of a withdrawal.
    owes_consul: bool,
}

struct Live {
    instance: Arc<Instance>,
    /// `None` for one that an earlier agent registered, and that is not yet taken up again.
    running: Option<AbortOnDropHandle<()>>,
    site: Arc<Site>,
}

impl Drop for Live {
    fn drop(&mut self) {
        self.site.services.remove(&self.instance);
    }
}

impl Services {
    /// What an earlier agent registered is in the registry from here on, so that Consul never loses it.
    pub(crate) fn new(site: Arc<Site>, work: &Allocation, life: &AllocLifecycle) -> Self {
        let mut services = Self { site, work: None, live: BTreeMap::new(), news: Arc::default(), owes_consul: false };
        for entry in &life.service_serials.entries {
            let id = registration_id(services.site.info().id, work.id(), entry.serial);
            if let Some(known) = life.registrations.iter().find(|known| known.id == id) {
                services.add(work, entry, Some(known.clone()));
            }
        }
        services
    }

    fn add(&mut self, work: &Allocation, entry: &NumberedService, known: Option<Registration>) -> &mut Live {
        let instance = Arc::new(Instance::new(self.site.info().id, work.id(), entry.clone(), known, self.news.clone()));
        self.site.services.insert(instance.clone());
        let live = Live { instance, running: None, site: self.site.clone() };
        self.live.entry(entry.serial).insert_entry(live).into_mut()
    }

    /// Resolves when [`Services::tend`] has something to do that the tasks did not cause.
    pub(crate) async fn news(&self) {
        self.news.notified().await;
        sleep(GATHER).await;
    }

    /// Brings the instances and `life` in step with each other. Returns whether any service was withdrawn.
    pub(crate) fn tend(&mut self, work: &Arc<Allocation>, life: &mut AllocLifecycle, rules: &GroupPolicy) -> bool {
        if !self.work.as_ref().is_some_and(|known| Arc::ptr_eq(known, work)) {
            let as_canary = work.placement.canary.then(|| work.group().as_canary());
            life.service_serials = Arc::new(life.service_serials.updated(as_canary.as_ref().unwrap_or(work.group())));
            self.work = Some(work.clone());
        }
        for wedged in self.live.values().filter_map(|live| live.instance.take_check_restart()) {
            life.restart_unhealthy(rules, wedged.task.as_deref(), &wedged.check, now());
        }
        let (roster, mut former) = (life.service_serials.clone(), std::mem::take(&mut self.live));
        for entry in &roster.entries {
            let task = entry.task.as_deref().or(entry.service.task.as_deref());
            let Some(started) = life.serving_since(rules, task) else { continue };
            let live = match former.remove(&entry.serial) {
                Some(live) if live.instance.entry == *entry => self.live.entry(entry.serial).or_insert(live),
                edited => self.add(work, entry, edited.as_ref().and_then(|live| live.instance.registration())),
            };
            live.instance.set_started(started);
            let run = || live.instance.clone().run(live.site.clone(), work.clone());
            live.running.get_or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(run())));
        }
        life.registrations = self.live.values().filter_map(|live| live.instance.registration()).collect();
        self.owes_consul |= former.values().any(|live| live.instance.catalog() == Some(Catalog::Consul));
        !former.is_empty()
    }

    /// Resolves once the catalogs have heard of all withdrawals, which must have been reported.
    pub(crate) async fn withdrawn(&mut self) {
        let owes_consul = std::mem::take(&mut self.owes_consul);
        let heard = async {
            if owes_consul {
                self.site.services.synced().await;
            }
            self.site.uplink.flushed().await;
        };
        timeout(WITHDRAWAL_MAX, heard).await.ok();
    }
}
