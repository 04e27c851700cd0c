//! One service block of one allocation, from its task's start until it is withdrawn or edited.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use drover_model::consul::SERVICE_IDENTITY_PREFIX;
use drover_model::job::NumberedService;
use drover_model::service::{Catalog, Health, Registration};
use drover_model::{AllocId, NodeId, Timestamp};
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::gauge::{CheckResult, CheckTracker, Thresholds};
use super::listing::ConsulService;
use super::resolve::{ResolvedCheck, ResolvedService, resolve};
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::consul::Consul;
use crate::consul::login::Login;
use crate::redact::Redactor;
use crate::site::{Site, now};

/// A task seldom listens as soon as it starts. So until a check first passes, the wait between its probes starts at
/// this and doubles up to its interval.
const FIRST_RETRY: Duration = Duration::from_millis(250);

/// The longest wait before a block that could not be filled in is tried again. What it lacks may yet come: a
/// container's address while Docker is away, or a node's meta.
const REFILL_PAUSE_MAX: Duration = Duration::from_secs(15);

pub(super) struct Instance {
    pub alloc: AllocId,
    pub entry: NumberedService,
    node: NodeId,
    state: Mutex<State>,
    /// Wakes the allocation's runner.
    news: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// Until its block is filled in, this is what was known of it before, if anything.
    registration: Option<Registration>,
    /// One for each check, once its block is filled in.
    trackers: Vec<CheckTracker>,
    consul_service: Option<Arc<ConsulService>>,
    redactor: Redactor,
    /// The client that may register it, or why there is none. It is `None` until that is known.
    consul: Option<Result<Arc<Consul>, String>>,
    /// When its task last started.
    started: Timestamp,
    check_restart: Option<RestartRequest>,
}

/// A check that has reached the limit of its `check_restart`.
pub(super) struct RestartRequest {
    /// `None` for all that run.
    pub task: Option<Arc<str>>,
    pub check: String,
}

impl Instance {
    pub(super) fn new(
        node: NodeId,
        alloc: AllocId,
        entry: NumberedService,
        registration: Option<Registration>,
        news: Arc<Notify>,
    ) -> Self {
        Self { alloc, entry, node, state: Mutex::new(State { registration, ..State::default() }), news }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn registration(&self) -> Option<Registration> {
        self.state().registration.clone()
    }

    pub(super) fn catalog(&self) -> Option<Catalog> {
        Some(self.state().registration.as_ref()?.catalog)
    }

    /// Its registration, with each check's latest output.
    pub(super) fn latest(&self) -> Option<Registration> {
        let state = self.state();
        let mut registration = state.registration.clone()?;
        for (check, gauge) in registration.checks.iter_mut().zip(&state.trackers) {
            if let Some(latest) = gauge.latest.clone() {
                (check.probed, check.output) = latest;
            }
        }
        Some(registration)
    }

    pub(super) fn consul_service(&self) -> Option<Arc<ConsulService>> {
        self.state().consul_service.clone()
    }

    pub(super) fn consul(&self) -> Option<Result<Arc<Consul>, String>> {
        self.state().consul.clone()
    }

    pub(super) fn set_started(&self, started: Timestamp) {
        self.state().started = started;
    }

    pub(super) fn take_check_restart(&self) -> Option<RestartRequest> {
        self.state().check_restart.take()
    }

    pub(super) fn set_error(&self, fault: Option<String>) {
        let mut state = self.state();
        let fault = fault.map(|why| state.redactor.as_written(&why));
        if let Some(registration) = state.registration.as_mut().filter(|known| known.fault != fault) {
            registration.fault = fault;
            self.news.notify_one();
        }
    }

    /// Takes in a result of the check at `position`.
    pub(super) fn observe(&self, position: usize, verdict: CheckResult) {
        let (state, now) = (&mut *self.state(), now());
        let check = state.registration.as_mut().and_then(|registration| registration.checks.get_mut(position));
        let (Some(check), Some(gauge)) = (check, state.trackers.get_mut(position)) else { return };
        let verdict = CheckResult { output: state.redactor.as_written(&verdict.output), ..verdict };
        let changed = gauge.record(check, verdict, now);
        if gauge.needs_restart(check, state.started, now) {
            let service = &self.entry.service;
            let named = service.checks[position].task.as_deref().or(service.task.as_deref());
            let task = self.entry.task.clone().or(named.map(Into::into));
            state.check_restart = Some(RestartRequest { task, check: check.name.clone() });
        }
        if changed || state.check_restart.is_some() {
            self.news.notify_one();
        }
    }

    /// Fills in its block, and then runs the checks that Consul does not.
    pub(super) async fn run(self: Arc<Self>, site: Arc<Site>, work: Arc<Allocation>) {
        let mut pause = FIRST_RETRY;
        let checks = loop {
            if let Some(checks) = self.resolve(&site, &work).await {
                break checks;
            }
            sleep(pause).await;
            pause = (pause * 2).min(REFILL_PAUSE_MAX);
        };
        let own = checks.iter().enumerate().filter(|(_, (check, _))| !check.by_consul);
        let watches = own.map(|(position, (check, health))| self.watch(&site, &work, position, check, *health));
        // Boxed, since most services never log in.
        tokio::join!(join_all(watches), Box::pin(self.authorize(&site, &work)));
    }

    /// Finds the token that it is registered with in Consul, and keeps it good if it is the service's own.
    async fn authorize(&self, site: &Site, work: &Allocation) {
        let Some(consul) = site.services.consul_client().filter(|_| self.catalog() == Some(Catalog::Consul)) else {
            return;
        };
        let settle = |client: Result<Consul, String>| {
            self.state().consul = Some(client.map(Arc::new));
            site.services.note_change();
        };
        let NumberedService { serial, task, service, .. } = &self.entry;
        if work.consul_identities().of_service(service).is_none() {
            return settle(consul.for_job(site.config.trusts(&work.job.namespace)).map_err(|why| why.to_string()));
        }
        let identity =
            format!("{SERVICE_IDENTITY_PREFIX}{}", service.name_in(&work.job, work.group(), task.as_deref()));
        let task = task.as_deref().unwrap_or_default();
        let login = Login { site, consul, alloc: self.alloc, task, identity, service: Some(*serial) };
        let mut pause = FIRST_RETRY;
        loop {
            match login.token().await {
                Ok(token) => {
                    settle(Ok(consul.with_token(&token.secret)));
                    login.outlast(&token).await;
                    pause = FIRST_RETRY;
                }
                Err(error) => {
                    settle(Err(error.to_string()));
                    sleep(pause).await;
                    pause = (pause * 2).min(REFILL_PAUSE_MAX);
                }
            }
        }
    }

    /// `None` if it cannot be, and then its registration says why.
    async fn resolve(
        self: &Arc<Self>,
        site: &Arc<Site>,
        work: &Arc<Allocation>,
    ) -> Option<Vec<(ResolvedCheck, Health)>> {
        let catalog = site.services.catalog_for(self.entry.service.provider).await;
        let (own_site, own_work, instance) = (site.clone(), work.clone(), self.clone());
        let resolved = blocking(move || resolve(&own_site, own_work, instance.node, &instance.entry, catalog)).await;
        let was_in_consul = self.catalog() == Some(Catalog::Consul);
        let is_filled = resolved.registration.fault.is_none();
        let checks = self.apply(resolved);
        if was_in_consul || self.catalog() == Some(Catalog::Consul) {
            site.services.note_change();
        }
        is_filled.then_some(checks)
    }

    /// A check keeps the health that it had, unless the service has become another. Returns each with that health.
    fn apply(
        &self,
        ResolvedService { mut registration, checks, listing, redactor }: ResolvedService,
    ) -> Vec<(ResolvedCheck, Health)> {
        let (mut state, service) = (self.state(), &self.entry.service);
        let place = |it: &Registration| (it.name.clone(), it.endpoint.address.clone(), it.endpoint.port);
        let before = state.registration.take().filter(|before| place(before) == place(&registration));
        for check in &mut registration.checks {
            if let Some(known) = before.iter().flat_map(|before| &before.checks).find(|known| known.id == check.id) {
                (check.health, check.since, check.probed) = (known.health, known.since, known.probed);
                check.output = known.output.clone();
            }
        }
        let gauges = service.checks.iter().zip(&checks).map(|(check, planned)| {
            let (passing, failing) = (check.success_before_passing, check.failures_before_critical);
            let own = Thresholds { passing, warning: check.failures_before_warning, failing };
            let thresholds = if planned.by_consul { Thresholds::default() } else { own };
            CheckTracker::new(thresholds, service.restart_of(check), planned.interval)
        });
        state.trackers = gauges.collect();
        state.redactor = redactor;
        let checks = checks.into_iter().zip(registration.checks.iter().map(|check| check.health)).collect();
        (state.registration, state.consul_service) = (Some(registration), listing.map(Arc::new));
        self.news.notify_one();
        checks
    }

    async fn watch(
        &self,
        site: &Arc<Site>,
        work: &Arc<Allocation>,
        position: usize,
        check: &ResolvedCheck,
        health: Health,
    ) {
        let mut wait = if health == Health::Passing { check.interval } else { FIRST_RETRY };
        loop {
            let began = Instant::now();
            // Boxed, since thousands of checks would each hold a probe's room while they sleep.
            let verdict = Box::pin(check.probe.run(site, work, check.timeout)).await;
            if verdict.health == Health::Passing {
                wait = check.interval;
            }
            self.observe(position, verdict);
            if self.catalog() == Some(Catalog::Consul) {
                site.services.note_change();
            }
            match began.checked_add(wait) {
                Some(next) => sleep_until(next).await,
                None => return,
            }
            wait = wait.saturating_mul(2).min(check.interval);
        }
    }
}
