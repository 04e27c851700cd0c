//! What goes on for as long as an instance is registered: its checks, and its Consul token.

use std::sync::Arc;
use std::time::Duration;

use drover_fs::blocking;
use drover_hooks::{AllocRef, Backoff, ConsulLogin};
use drover_model::alloc::service::{Catalog, Health};
use drover_model::consul::SERVICE_IDENTITY_PREFIX;
use drover_model::job::NumberedService;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};

use super::instance::Instance;
use super::registry::ServiceRegistry;
use super::resolve::{ResolvedCheck, resolve};

/// A task seldom listens as soon as it starts. So until a check first passes, the wait between its probes starts at
/// this and doubles up to its interval.
const FIRST_PROBE_RETRY: Duration = Duration::from_millis(250);
/// The longest wait before a block is resolved again, or a login is tried again.
const RETRY_MAX: Duration = Duration::from_secs(15);

struct Running {
    instance: Arc<Instance>,
    registry: Arc<ServiceRegistry>,
    alloc: AllocRef,
}

/// Resolves the instance's block, and then runs the checks that Consul does not.
pub(super) async fn run(instance: Arc<Instance>, registry: Arc<ServiceRegistry>, alloc: AllocRef) {
    let running = Running { instance, registry, alloc };
    let mut backoff = Backoff::new(RETRY_MAX, running.alloc.random());
    // What the block lacks may yet come: a container's address while Docker is away, or a node's meta.
    let checks = loop {
        match running.resolve().await {
            Some(checks) => break checks,
            None => backoff.wait().await,
        }
    };
    let own = checks.iter().enumerate().filter(|(_, (check, _))| !check.is_run_by_consul);
    let probing = own.map(|(position, (check, health))| running.keep_probing(position, check, *health));
    // Boxed, since most services never log in.
    tokio::join!(join_all(probing), Box::pin(running.keep_consul_token()));
}

impl Running {
    fn is_in_consul(&self) -> bool {
        self.instance.catalog() == Some(Catalog::Consul)
    }

    /// `None` if the block cannot be resolved, and then the registration says why.
    async fn resolve(&self) -> Option<Vec<(ResolvedCheck, Health)>> {
        let catalog = self.registry.catalog_for(self.instance.entry.service.provider).await;
        let alloc = self.alloc.clone();
        let instance = self.instance.clone();
        let resolved = blocking(move || resolve(&alloc, &instance.entry, catalog)).await;
        let was_in_consul = self.is_in_consul();
        let is_resolved = resolved.registration.error.is_none();
        let checks = self.instance.apply(resolved);
        if was_in_consul || self.is_in_consul() {
            self.registry.request_consul_sync();
        }
        is_resolved.then_some(checks)
    }

    /// Finds the token that the service is registered with in Consul, and keeps it valid if it is the service's own.
    async fn keep_consul_token(&self) {
        let Self { instance, registry, alloc } = self;
        let configured = registry.consul.client().zip(registry.consul.config());
        let Some((client, config)) = configured.filter(|_| self.is_in_consul()) else { return };
        let set_client = |client| {
            instance.set_consul(client);
            registry.request_consul_sync();
        };
        let NumberedService { serial, task, service, .. } = &instance.entry;
        if alloc.consul_identities().of_service(service).is_none() {
            return set_client(client.for_job(alloc.is_trusted()).map_err(Into::into));
        }
        let name = service.name_in(&alloc.job, alloc.group(), task.as_deref());
        let login = ConsulLogin {
            client: client.clone(),
            auth_method: config.service_auth_method.clone(),
            uplink: registry.uplink.clone(),
            alloc: alloc.clone(),
            task: task.as_deref().unwrap_or_default().into(),
            identity: format!("{SERVICE_IDENTITY_PREFIX}{name}"),
            service: Some(*serial),
        };
        let mut backoff = Backoff::new(RETRY_MAX, alloc.random());
        loop {
            match login.token().await {
                Ok(token) => {
                    set_client(Ok(client.with_token(&token.secret)));
                    login.wait_until_stale(&token).await;
                    backoff.reset();
                }
                Err(error) => {
                    set_client(Err(error.into()));
                    backoff.wait().await;
                }
            }
        }
    }

    async fn keep_probing(&self, position: usize, check: &ResolvedCheck, health: Health) {
        let mut wait = if health == Health::Passing { check.interval } else { FIRST_PROBE_RETRY };
        loop {
            let began = Instant::now();
            // Boxed, or thousands of checks would each hold a probe's memory while they sleep.
            let result = Box::pin(check.probe.run(check.timeout)).await;
            if result.health == Health::Passing {
                wait = check.interval;
            }
            self.instance.observe(position, result, self.alloc.now());
            if self.is_in_consul() {
                self.registry.request_consul_sync();
            }
            let Some(next) = began.checked_add(wait) else { return };
            sleep_until(next).await;
            wait = wait.saturating_mul(2).min(check.interval);
        }
    }
}
