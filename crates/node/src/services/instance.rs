//! The state of one service block of one allocation, from its task's start until it is deregistered or edited.

use std::sync::Arc;

use drover_consul::{Consul, ServiceDefinition, TokenWithheld};
use drover_driver::Redactor;
use drover_hooks::LoginError;
use drover_model::alloc::service::{Catalog, Health, Registration};
use drover_model::job::NumberedService;
use drover_model::{AllocId, Timestamp};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::check_tracker::{CheckResult, CheckTracker, Thresholds};
use super::resolve::{ResolvedCheck, ResolvedService};

pub(super) struct Instance {
    pub alloc: AllocId,
    pub entry: NumberedService,
    state: Mutex<State>,
    /// Wakes the allocation's runner.
    changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// Until the block is resolved, this is what was known of it before, if anything.
    registration: Option<Registration>,
    /// One for each check, once the block is resolved.
    trackers: Vec<CheckTracker>,
    definition: Option<Arc<ServiceDefinition>>,
    redactor: Redactor,
    /// `None` until it is known which token the service has.
    consul: Option<ConsulAccess>,
    /// Whether the service is new, and Consul has neither taken nor refused it yet.
    awaits_consul: bool,
    /// When the service's task last started.
    started: Timestamp,
    restart_request: Option<RestartRequest>,
}

/// The client that may register a service, or why there is none.
pub(super) type ConsulAccess = Result<Arc<Consul>, Arc<NoConsulToken>>;

#[derive(Debug, thiserror::Error)]
pub(super) enum NoConsulToken {
    #[error(transparent)]
    Withheld(#[from] TokenWithheld),
    #[error(transparent)]
    Login(#[from] LoginError),
}

/// A check has reached the limit of its `check_restart`.
pub(super) struct RestartRequest {
    /// `None` for all tasks that run.
    pub task: Option<Arc<str>>,
    pub check: String,
}

impl Instance {
    pub(super) fn new(
        alloc: AllocId,
        entry: NumberedService,
        known: Option<Registration>,
        changed: Arc<Notify>,
    ) -> Self {
        Self { alloc, entry, state: Mutex::new(State { registration: known, ..State::default() }), changed }
    }

    /// What to report. A service that awaits Consul is left out, since a report without an error says that it is
    /// registered.
    pub(super) fn registration(&self) -> Option<Registration> {
        let state = self.state.lock();
        state.registration.clone().filter(|_| !state.awaits_consul)
    }

    pub(super) fn catalog(&self) -> Option<Catalog> {
        Some(self.state.lock().registration.as_ref()?.catalog)
    }

    /// The registration, with each check's latest output.
    pub(super) fn latest(&self) -> Option<Registration> {
        let state = self.state.lock();
        let mut registration = state.registration.clone()?;
        for (check, tracker) in registration.checks.iter_mut().zip(&state.trackers) {
            if let Some((probed, output)) = tracker.latest.clone() {
                check.probed = probed;
                check.output = output;
            }
        }
        Some(registration)
    }

    /// What Consul is to hold, once the block is resolved.
    pub(super) fn definition(&self) -> Option<Arc<ServiceDefinition>> {
        self.state.lock().definition.clone()
    }

    pub(super) fn consul(&self) -> Option<ConsulAccess> {
        self.state.lock().consul.clone()
    }

    pub(super) fn set_consul(&self, client: Result<Consul, NoConsulToken>) {
        self.state.lock().consul = Some(client.map(Arc::new).map_err(Arc::new));
    }

    pub(super) fn set_started(&self, started: Timestamp) {
        self.state.lock().started = started;
    }

    pub(super) fn take_restart_request(&self) -> Option<RestartRequest> {
        self.state.lock().restart_request.take()
    }

    /// Records why Consul does not have the service, or that it does.
    pub(super) fn set_error(&self, error: Option<&str>) {
        let mut state = self.state.lock();
        let error = error.map(|why| state.redactor.as_written(why));
        let is_first = std::mem::take(&mut state.awaits_consul);
        if let Some(registration) = state.registration.as_mut().filter(|known| is_first || known.error != error) {
            registration.error = error;
            self.changed.notify_one();
        }
    }

    /// Records a result of the check at `position`.
    pub(super) fn observe(&self, position: usize, result: CheckResult, now: Timestamp) {
        let state = &mut *self.state.lock();
        let check = state.registration.as_mut().and_then(|registration| registration.checks.get_mut(position));
        let Some((check, tracker)) = check.zip(state.trackers.get_mut(position)) else { return };
        let result = CheckResult { output: state.redactor.as_written(&result.output), ..result };
        let has_changed = tracker.record(check, result, now);
        if tracker.needs_restart(check, state.started, now) {
            let service = &self.entry.service;
            let named = service.checks[position].task.as_deref().or(service.task.as_deref());
            let task = self.entry.task.clone().or(named.map(Into::into));
            state.restart_request = Some(RestartRequest { task, check: check.name.clone() });
        }
        if has_changed || state.restart_request.is_some() {
            self.changed.notify_one();
        }
    }

    /// Takes the resolved block, and returns each check with its health. A check keeps the health that it had, unless
    /// the service has another name or address now.
    pub(super) fn apply(&self, resolved: ResolvedService) -> Vec<(ResolvedCheck, Health)> {
        let ResolvedService { mut registration, checks, definition, redactor } = resolved;
        let mut state = self.state.lock();
        let identity = |of: &Registration| (of.name.clone(), of.endpoint.address.clone(), of.endpoint.port);
        let is_for_consul = registration.catalog == Catalog::Consul && registration.error.is_none();
        state.awaits_consul = is_for_consul && state.registration.is_none();
        let before = state.registration.take().filter(|before| identity(before) == identity(&registration));
        for check in &mut registration.checks {
            if let Some(known) = before.iter().flat_map(|before| &before.checks).find(|known| known.id == check.id) {
                check.health = known.health;
                check.since = known.since;
                check.probed = known.probed;
                check.output = known.output.clone();
            }
        }
        let service = &self.entry.service;
        let trackers = service.checks.iter().zip(&checks).map(|(check, resolved)| {
            // Consul applies the thresholds itself to a check that it runs.
            let thresholds = if resolved.is_run_by_consul { Thresholds::default() } else { Thresholds::of(check) };
            CheckTracker::new(thresholds, service.restart_of(check), resolved.interval)
        });
        state.trackers = trackers.collect();
        state.redactor = redactor;
        state.definition = definition.map(Arc::new);
        let checks = checks.into_iter().zip(registration.checks.iter().map(|check| check.health)).collect();
        state.registration = Some(registration);
        self.changed.notify_one();
        checks
    }
}
