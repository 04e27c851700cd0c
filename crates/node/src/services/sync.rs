//! Keeps Consul in step with the registry, and the node's attributes in step with Consul.
//!
//! Each round compares what Consul has with what it should have, so it is put right whichever side has restarted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::job::registration_prefix;
use drover_model::service::{CONSUL_SERVICES_ATTRIBUTE, Health, Registration};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::instance::Instance;
use super::listing::ConsulService;
use super::registry::FIRST_ANSWER_MAX;
use crate::consul::{Consul, ConsulError};
use crate::site::Site;

/// Between rounds while the node has services in Consul, and while it has none.
const BUSY_PAUSE: Duration = Duration::from_secs(1);
const IDLE_PAUSE: Duration = Duration::from_secs(15);
/// How soon a service that Consul has refused is offered again.
const REFUSED_PAUSE: Duration = Duration::from_secs(10);

/// Each attribute, and where `/v1/agent/self` has it.
const ATTRIBUTES: [(&str, &str); 5] = [
    ("consul.version", "Version"),
    ("consul.revision", "Revision"),
    ("consul.datacenter", "Datacenter"),
    ("consul.server", "Server"),
    ("unique.consul.name", "NodeName"),
];

type Attributes = Vec<(String, String)>;

/// What a starting node can say of Consul.
pub(crate) async fn first_attributes(site: &Site) -> Attributes {
    match site.services.consul().await {
        None => vec![(CONSUL_SERVICES_ATTRIBUTE.into(), "drover".into())],
        Some(consul) => {
            timeout(FIRST_ANSWER_MAX, attributes(consul)).await.ok().and_then(Result::ok).unwrap_or_default()
        }
    }
}

async fn attributes(consul: &Consul) -> Result<Attributes, ConsulError> {
    let config = &consul.get::<Value>("/v1/agent/self").await?["Config"];
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let facts = ATTRIBUTES.iter().filter_map(|(name, key)| Some((name.to_string(), text(config.get(key)?))));
    Ok(facts.chain([(CONSUL_SERVICES_ATTRIBUTE.into(), "consul".into())]).collect())
}

/// Returns at once on a node that does without Consul, and otherwise never.
pub(crate) async fn keep(site: Arc<Site>) {
    let Some(consul) = site.services.consul().await else { return };
    let mut link = Link { site: &site, consul, sent: HashMap::new(), described: None, trouble: None };
    let mut changes = site.services.changes.subscribe();
    loop {
        let seen = *changes.borrow_and_update();
        let instances = site.services.in_consul();
        if let Err(error) = link.round(&instances).await {
            link.lose(&error, &instances);
        } else if link.trouble.take().is_some() {
            tracing::info!("Consul answers");
        }
        site.services.changes_synced.send_replace(seen);
        timeout(if instances.is_empty() { IDLE_PAUSE } else { BUSY_PAUSE }, changes.changed()).await.ok();
    }
}

struct Link<'a> {
    site: &'a Site,
    consul: &'a Consul,
    /// By the service's id.
    sent: HashMap<String, Sent>,
    described: Option<Instant>,
    /// Why the last round failed.
    trouble: Option<String>,
}

struct Sent {
    listing: Arc<ConsulService>,
    /// It has the token that the service was registered with.
    client: Arc<Consul>,
    at: Instant,
    refusal: Option<String>,
    /// For each check that we run, the probe that Consul last heard of.
    told: Vec<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FoundCheck {
    status: String,
    output: String,
}

/// What Consul has, by id.
struct Found {
    services: HashMap<String, Value>,
    checks: HashMap<String, FoundCheck>,
}

impl Link<'_> {
    async fn round(&mut self, instances: &[Arc<Instance>]) -> Result<(), ConsulError> {
        if self.described.is_none_or(|at| at.elapsed() >= IDLE_PAUSE) {
            let attributes = attributes(self.consul).await?;
            self.site.redescribe(|info| info.attributes.extend(attributes));
            self.described = Some(Instant::now());
        }
        let mut found = Found { services: self.consul.get("/v1/agent/services").await?, checks: HashMap::new() };
        // The listing is read first: a registration is never older than the listing that it is paired with.
        let wanted =
            instances.iter().filter_map(|instance| Some((instance, instance.consul_service(), instance.latest()?)));
        let wanted: Vec<_> = wanted.collect();
        self.remove_others(&found, wanted.iter().map(|(.., registration)| &*registration.id).collect()).await?;
        if wanted.iter().any(|(.., registration)| !registration.checks.is_empty()) {
            found.checks = self.consul.get("/v1/agent/checks").await?;
        }
        // One that is not filled in yet, or has no token, stays in Consul as it is.
        for (instance, listing, registration) in wanted {
            match listing.zip(instance.consul()) {
                Some((listing, Ok(client))) => self.tend(instance, listing, client, &registration, &found).await?,
                Some((_, Err(why))) => instance.set_error(Some(why)),
                None => {}
            }
        }
        Ok(())
    }

    /// Only ids that this node made are ever removed.
    async fn remove_others(&mut self, found: &Found, wanted: HashSet<&str>) -> Result<(), ConsulError> {
        let prefix = registration_prefix(self.site.info().id);
        let is_ours = |id: &str| {
            id.strip_prefix(&prefix).is_some_and(|rest| rest.chars().all(|c| c.is_ascii_hexdigit() || c == '-'))
        };
        for id in found.services.keys().filter(|id| is_ours(id) && !wanted.contains(id.as_str())) {
            // If the service's own token is refused, the next round tries the node's.
            let client = self.sent.get(id).map_or(self.consul, |sent| &sent.client);
            let refusal = put(client, &format!("/v1/agent/service/deregister/{id}"), &Value::Null).await?;
            refusal.inspect(|why| tracing::warn!("cannot remove the service {id}: {why}"));
        }
        self.sent.retain(|id, _| wanted.contains(&**id));
        Ok(())
    }

    async fn tend(
        &mut self,
        instance: &Instance,
        listing: Arc<ConsulService>,
        client: Arc<Consul>,
        registration: &Registration,
        found: &Found,
    ) -> Result<(), ConsulError> {
        let is_intact = found.services.get(&registration.id).is_some_and(|service| listing.is_shown_by(service))
            && registration.checks.iter().all(|check| found.checks.contains_key(&check.id));
        let stands = |sent: &Sent| {
            Arc::ptr_eq(&sent.listing, &listing)
                && Arc::ptr_eq(&sent.client, &client)
                && if sent.refusal.is_some() { sent.at.elapsed() < REFUSED_PAUSE } else { is_intact }
        };
        let mut sent = match self.sent.remove(&registration.id).filter(stands) {
            Some(sent) => sent,
            None => {
                let path = "/v1/agent/service/register?replace-existing-checks=true";
                let refusal = put(&client, path, &listing.request(registration)).await?;
                Sent {
                    told: vec![Timestamp(0); registration.checks.len()],
                    listing,
                    client,
                    at: Instant::now(),
                    refusal,
                }
            }
        };
        instance.set_error(sent.refusal.clone());
        for (position, check) in registration.checks.iter().enumerate().filter(|_| sent.refusal.is_none()) {
            if sent.listing.by_consul[position] {
                // It has no output until Consul has run it.
                let result = found.checks.get(&check.id).filter(|found| !found.output.is_empty());
                if let Some(FoundCheck { status, output }) = result {
                    let health = Health::from_status(status).unwrap_or(Health::Failing);
                    instance.observe(position, sent.listing.verdict(position, health, output));
                }
            } else if sent.told[position] != check.probed {
                let result = json!({"Status": check.health.status(), "Output": check.output});
                if put(&sent.client, &format!("/v1/agent/check/update/{}", check.id), &result).await?.is_none() {
                    sent.told[position] = check.probed;
                }
            }
        }
        self.sent.insert(registration.id.clone(), sent);
        Ok(())
    }

    /// Checks keep their health, so an outage restarts nothing. What Consul said of itself is kept too, since
    /// restarting tasks may refer to it.
    fn lose(&mut self, error: &ConsulError, instances: &[Arc<Instance>]) {
        let is_new = self.trouble.is_none();
        let why = self.trouble.get_or_insert_with(|| error.to_string());
        // Many nodes never have a Consul.
        let is_routine = self.described.is_none() && matches!(error, ConsulError::Unreachable { .. });
        if is_new && !is_routine {
            tracing::warn!("this node takes no new `consul` services: {why}");
        }
        instances.iter().for_each(|instance| instance.set_error(Some(why.clone())));
        self.site.redescribe(|info| drop(info.attributes.remove(CONSUL_SERVICES_ATTRIBUTE)));
        self.described = None;
    }
}

/// Returns why Consul refuses it, if it does. One refusal holds up no other service.
async fn put(consul: &Consul, path: &str, body: &Value) -> Result<Option<String>, ConsulError> {
    match consul.put(path, body).await {
        Err(refusal @ ConsulError::Refused { .. }) => Ok(Some(refusal.to_string())),
        outcome => outcome.map(|()| None),
    }
}
