//! Keeps Consul in step with the registry, and the node's attributes in step with Consul.
//!
//! Each sync compares what Consul has with what it should have, so it is repaired whichever side has restarted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use drover_consul::{AgentCheck, AgentService, Consul, ConsulError, ServiceDefinition};
use drover_hooks::{ConsulAgent, NodeDescription};
use drover_model::Timestamp;
use drover_model::alloc::service::{CONSUL_SERVICES_ATTRIBUTE, Registration};
use drover_model::job::registration_prefix;
use drover_protocol::Clock;
use tokio::time::{Instant, timeout};

use super::check_tracker::CheckResult;
use super::instance::Instance;
use super::registry::ServiceRegistry;

/// The time between syncs while the node has services in Consul, and while it has none.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
/// How soon a service that Consul has refused is offered again.
const REFUSED_RETRY: Duration = Duration::from_secs(10);

type Attributes = Vec<(String, String)>;

/// What a starting node can say of Consul.
pub(crate) async fn consul_attributes(agent: &ConsulAgent) -> Attributes {
    let Some(consul) = agent.client_if_in_use().await else {
        return vec![(CONSUL_SERVICES_ATTRIBUTE.into(), "drover".into())];
    };
    timeout(ConsulAgent::FIRST_ANSWER_MAX, attributes(consul)).await.ok().and_then(Result::ok).unwrap_or_default()
}

async fn attributes(consul: &Consul) -> Result<Attributes, ConsulError> {
    let mut attributes = consul.attributes().await?;
    attributes.push((CONSUL_SERVICES_ATTRIBUTE.into(), "consul".into()));
    Ok(attributes)
}

/// Returns at once on a node that does without Consul, and otherwise never.
pub(crate) async fn sync_consul(registry: &ServiceRegistry, node: &NodeDescription, clock: Clock) {
    let Some(consul) = registry.consul.client_if_in_use().await else { return };
    let mut syncer = Syncer { node, consul, clock, sent: HashMap::new(), fingerprinted: None, outage: None };
    let mut changes = registry.changes.subscribe();
    loop {
        let seen = *changes.borrow_and_update();
        let instances = registry.in_consul();
        if let Err(error) = syncer.sync(&instances).await {
            syncer.report_outage(&error, &instances);
        } else if syncer.outage.take().is_some() {
            tracing::info!("Consul answers");
        }
        registry.changes_synced.send_replace(seen);
        timeout(if instances.is_empty() { IDLE_INTERVAL } else { BUSY_INTERVAL }, changes.changed()).await.ok();
    }
}

struct Syncer<'a> {
    node: &'a NodeDescription,
    consul: &'a Consul,
    clock: Clock,
    /// By the service's id.
    sent: HashMap<String, Sent>,
    fingerprinted: Option<Instant>,
    /// The first error since the last sync that succeeded.
    outage: Option<String>,
}

/// A registration that was sent to Consul.
struct Sent {
    definition: Arc<ServiceDefinition>,
    /// Holds the token that the service was registered with.
    client: Arc<Consul>,
    at: Instant,
    refusal: Option<ConsulError>,
    /// For each check that the node runs, the time of the probe that Consul last heard of.
    reported: Vec<Timestamp>,
}

/// What Consul's agent holds, by id.
struct AgentState {
    services: HashMap<String, AgentService>,
    checks: HashMap<String, AgentCheck>,
}

impl Sent {
    /// Whether registering again would be of no use.
    fn is_current(&self, definition: &Arc<ServiceDefinition>, client: &Arc<Consul>, is_intact: bool) -> bool {
        let is_unchanged = Arc::ptr_eq(&self.definition, definition) && Arc::ptr_eq(&self.client, client);
        let is_settled = if self.refusal.is_some() { self.at.elapsed() < REFUSED_RETRY } else { is_intact };
        is_unchanged && is_settled
    }
}

impl Syncer<'_> {
    async fn sync(&mut self, instances: &[Arc<Instance>]) -> Result<(), ConsulError> {
        if self.fingerprinted.is_none_or(|at| at.elapsed() >= IDLE_INTERVAL) {
            let attributes = attributes(self.consul).await?;
            self.node.update(|info| info.attributes.extend(attributes));
            self.fingerprinted = Some(Instant::now());
        }
        let mut agent = AgentState { services: self.consul.services().await?, checks: HashMap::new() };
        // The definition is read first, so that a registration is never older than the definition it is paired with.
        let wanted =
            instances.iter().filter_map(|instance| Some((instance, instance.definition(), instance.latest()?)));
        let wanted: Vec<_> = wanted.collect();
        self.deregister_others(&agent, wanted.iter().map(|(.., registration)| &*registration.id).collect()).await?;
        if wanted.iter().any(|(.., registration)| !registration.checks.is_empty()) {
            agent.checks = self.consul.checks().await?;
        }
        // A service that is not resolved yet, or has no token, stays in Consul as it is.
        for (instance, definition, registration) in wanted {
            match definition.zip(instance.consul()) {
                Some((definition, Ok(client))) => {
                    self.sync_service(instance, definition, client, &registration, &agent).await?;
                }
                Some((_, Err(why))) => instance.set_error(Some(&why.to_string())),
                None => {}
            }
        }
        Ok(())
    }

    /// Only ids that this node made are ever removed.
    async fn deregister_others(&mut self, agent: &AgentState, wanted: HashSet<&str>) -> Result<(), ConsulError> {
        let prefix = registration_prefix(self.node.get().id);
        let is_own = |id: &str| {
            id.strip_prefix(&prefix).is_some_and(|rest| rest.chars().all(|c| c.is_ascii_hexdigit() || c == '-'))
        };
        for id in agent.services.keys().filter(|id| is_own(id) && !wanted.contains(id.as_str())) {
            // If the service's own token is refused, the next sync tries the node's.
            let client = self.sent.get(id).map_or(self.consul, |sent| &sent.client);
            if let Some(why) = refusal(client.deregister(id).await)? {
                tracing::warn!("cannot remove the service {id}: {why}");
            }
        }
        self.sent.retain(|id, _| wanted.contains(&**id));
        Ok(())
    }

    async fn sync_service(
        &mut self,
        instance: &Instance,
        definition: Arc<ServiceDefinition>,
        client: Arc<Consul>,
        registration: &Registration,
        agent: &AgentState,
    ) -> Result<(), ConsulError> {
        let is_intact = agent.services.get(&registration.id).is_some_and(|service| definition.matches(service))
            && registration.checks.iter().all(|check| agent.checks.contains_key(&check.id));
        let current =
            self.sent.remove(&registration.id).filter(|sent| sent.is_current(&definition, &client, is_intact));
        let mut sent = match current {
            Some(sent) => sent,
            None => Sent {
                refusal: refusal(client.register(&definition, registration).await)?,
                reported: vec![Timestamp(0); registration.checks.len()],
                definition,
                client,
                at: Instant::now(),
            },
        };
        instance.set_error(sent.refusal.as_ref().map(ToString::to_string).as_deref());
        if sent.refusal.is_none() {
            self.sync_checks(instance, &mut sent, registration, agent).await?;
        }
        self.sent.insert(registration.id.clone(), sent);
        Ok(())
    }

    /// Reads the results of the checks that Consul runs, and reports those of the others.
    async fn sync_checks(
        &self,
        instance: &Instance,
        sent: &mut Sent,
        registration: &Registration,
        agent: &AgentState,
    ) -> Result<(), ConsulError> {
        for (position, check) in registration.checks.iter().enumerate() {
            if sent.definition.is_run_by_consul(position) {
                let result = |found| sent.definition.check_result(position, found, check.health, sent.at.elapsed());
                if let Some((health, output)) = agent.checks.get(&check.id).and_then(result) {
                    instance.observe(position, CheckResult { health, output }, self.clock.now());
                }
            } else if sent.reported[position] != check.probed
                && refusal(sent.client.update_check(&check.id, check.health, &check.output).await)?.is_none()
            {
                sent.reported[position] = check.probed;
            }
        }
        Ok(())
    }

    /// Checks keep their health, so an outage restarts nothing. Consul's own attributes are kept too, since restarting
    /// tasks may refer to them.
    fn report_outage(&mut self, error: &ConsulError, instances: &[Arc<Instance>]) {
        let is_new = self.outage.is_none();
        let why = self.outage.get_or_insert_with(|| error.to_string());
        // Many nodes never have a Consul, and that is not worth a warning.
        let has_never_answered = self.fingerprinted.is_none() && matches!(error, ConsulError::Unreachable { .. });
        if is_new && !has_never_answered {
            tracing::warn!("this node takes no new `consul` services: {why}");
        }
        for instance in instances {
            instance.set_error(Some(why));
        }
        self.node.update(|info| drop(info.attributes.remove(CONSUL_SERVICES_ATTRIBUTE)));
        self.fingerprinted = None;
    }
}

/// Sets a refusal apart from an outage, so that one refused service holds up no other.
fn refusal(outcome: Result<(), ConsulError>) -> Result<Option<ConsulError>, ConsulError> {
    match outcome {
        Err(refusal @ ConsulError::Refused { .. }) => Ok(Some(refusal)),
        outcome => outcome.map(|()| None),
    }
}
