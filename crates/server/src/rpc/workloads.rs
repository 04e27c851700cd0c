//! Signs workload identities for the tasks and services of a node's own allocations.

use std::sync::Arc;
use std::time::Duration;

use drover_model::claims::{CLAIM_NAMES, fill_claim};
use drover_model::consul::{DefaultIdentities, SERVICE_IDENTITY_PREFIX};
use drover_model::job::interpolate::{Inputs, Scope};
use drover_model::job::{Group, Identity, Nanos, Task, Texts};
use drover_model::node::NodeInfo;
use drover_model::variable::Workload;
use drover_model::{AllocId, Facts, Job, NodeId};
use drover_protocol::handshake::Refusal;
use drover_protocol::root_key::{Claims, OWN_AUDIENCE, unix_seconds};
use drover_state::State;

use crate::Server;

pub(crate) const NO_SUCH_TASK: &str = "the servers have no such task on this node";

/// The settings for workload identities.
#[derive(Debug, Clone, Default)]
pub struct Workloads {
    /// Whether ACLs are off. Anybody may then read any variable, and so may any task.
    pub open: bool,
    pub region: String,
    pub issuer: Option<String>,
    /// The audience for a task with a `vault` block and no Vault identity of its own.
    pub vault_audience: Vec<String>,
    pub vault_ttl: Duration,
    /// The `extra_claims` of every identity for Vault, with their `${...}` as written.
    pub vault_claims: Texts,
    pub consul: Option<Arc<DefaultIdentities>>,
}

impl Server {
    /// The URL at which others find the keys of workload identities.
    pub fn issuer(&self) -> Option<&str> {
        self.config.workloads.issuer.as_deref()
    }
}

pub(crate) fn own_workload(state: &State, node: NodeId, alloc: AllocId, task: &str) -> Option<Workload> {
    state.alloc(alloc).filter(|alloc| alloc.node == node).and_then(|_| state.workload(alloc, task))
}

/// Signs only an identity that the job declares, and takes none of its claims from the node.
pub(crate) async fn sign(
    server: &Server,
    node: NodeId,
    alloc: AllocId,
    task: &str,
    name: &str,
) -> Result<String, Refusal> {
    let claims =
        claims(server, &server.fsm.state(), node, alloc, task, name).map_err(|why| Refusal::Unable(why.to_string()))?;
    Ok(server.open_root_key(&server.active_root_key().await?)?.sign(&claims))
}

#[derive(Debug, thiserror::Error)]
enum Unsigned {
    #[error("{NO_SUCH_TASK}")]
    NotDeclared,
    #[error("the name of a service with an identity can use only meta, the node's facts and the names of its job")]
    UnknownName,
}

fn claims(
    server: &Server,
    state: &State,
    node: NodeId,
    id: AllocId,
    task: &str,
    name: &str,
) -> Result<Claims, Unsigned> {
    let alloc =
        state.alloc(id).filter(|alloc| alloc.node == node && !alloc.has_ended()).ok_or(Unsigned::NotDeclared)?;
    let version = state.version(alloc.revision).ok_or(Unsigned::NotDeclared)?;
    let group = version.job.group(&alloc.group).ok_or(Unsigned::NotDeclared)?;
    let job = version.origin.as_ref().map_or(&alloc.job, |origin| &origin.root);
    let settings = &server.config.workloads;
    let now = server.now();
    let common = |subject: &str, identity: &Identity| Claims {
        iss: settings.issuer.clone(),
        sub: format!("{}:{}:{}:{}:{subject}:{name}", settings.region, job.namespace, job.id, group.name),
        aud: identity.audience.clone(),
        jti: format!("{:032x}", server.random_bits()),
        iat: unix_seconds(now),
        nbf: unix_seconds(now),
        exp: identity.ttl.map(|ttl| unix_seconds(now + ttl.0)),
        nomad_namespace: job.namespace.to_string(),
        nomad_job_id: job.id.to_string(),
        nomad_allocation_id: id,
        ..Claims::default()
    };
    let spec = group.task(task);
    if let Some((spec, identity)) = spec.and_then(|spec| Some((spec, settings.task_identity(group, spec, name)?))) {
        let vault = spec.vault.as_ref().filter(|_| name == Identity::FOR_VAULT);
        let mut extra_claims = Texts::new();
        if name == Identity::FOR_VAULT {
            let info = &state.node(node).ok_or(Unsigned::NotDeclared)?.info;
            let values: [&str; CLAIM_NAMES.len()] = [
                &settings.region,
                &job.namespace,
                &job.id,
                &version.job.node_pool,
                &group.name,
                &id.to_string(),
                task,
                &node.to_string(),
                &info.datacenter,
                &info.pool,
                &info.class,
                vault.map_or("default", |vault| &vault.cluster),
                vault.and_then(|vault| vault.namespace.as_deref()).unwrap_or_default(),
                vault.and_then(|vault| vault.role.as_deref()).unwrap_or_default(),
            ];
            let filled = |(key, written): (&String, &String)| Some((key.clone(), fill_claim(written, &values).ok()?));
            extra_claims.extend(settings.vault_claims.iter().filter_map(filled));
        }
        return Ok(Claims {
            extra_claims,
            nomad_task: task.into(),
            vault_role: vault.and_then(|vault| vault.role.clone()),
            vault_namespace: vault.and_then(|vault| vault.namespace.clone()),
            ..common(task, &identity)
        });
    }
    let written = name.strip_prefix(SERVICE_IDENTITY_PREFIX).ok_or(Unsigned::NotDeclared)?;
    let services = spec.map_or(&group.services, |spec| &spec.services);
    let named =
        services.iter().filter(|service| service.name_in(&version.job, group, spec.map(|spec| &*spec.name)) == written);
    let identity = { named }.find_map(|service| settings.consul().of_service(service)).ok_or(Unsigned::NotDeclared)?;
    let node = state.node(node).ok_or(Unsigned::NotDeclared)?;
    let service =
        service_name(written, &version.job, group, spec, alloc.index, &node.info).ok_or(Unsigned::UnknownName)?;
    Ok(Claims { nomad_service: Some(service.clone()), ..common(&service, identity) })
}

impl Workloads {
    fn consul(&self) -> &DefaultIdentities {
        self.consul.as_deref().unwrap_or(DefaultIdentities::NONE)
    }

    fn task_identity(&self, group: &Group, task: &Task, name: &str) -> Option<Identity> {
        match (name, task.all_identities().find(|identity| identity.name() == name)) {
            (Identity::DEFAULT, Some(own)) => {
                let others = own.audience.iter().filter(|audience| *audience != OWN_AUDIENCE).cloned();
                Some(Identity {
                    audience: [OWN_AUDIENCE.to_owned()].into_iter().chain(others).collect(),
                    ..own.clone()
                })
            }
            (_, Some(own)) => Some(own.clone()),
            (Identity::FOR_CONSUL, None) => self.consul().of_task(group, task).cloned(),
            (Identity::FOR_VAULT, None) if task.vault.is_some() => Some(Identity {
                audience: self.vault_audience.clone(),
                ttl: Some(Nanos(self.vault_ttl)),
                ..Identity::default()
            }),
            (_, None) => None,
        }
    }
}

/// Interpolates a service's name from the servers' own data, since no claim may depend on what a node says.
fn service_name(
    written: &str,
    job: &Job,
    group: &Group,
    task: Option<&Task>,
    index: u32,
    node: &NodeInfo,
) -> Option<String> {
    let no_task = Task::default();
    let task = task.unwrap_or(&no_task);
    let given = [
        ("NOMAD_ALLOC_INDEX", &index.to_string()),
        ("NOMAD_DC", &node.datacenter),
        ("NOMAD_GROUP_NAME", &group.name),
        ("NOMAD_JOB_ID", &job.id),
        ("NOMAD_JOB_NAME", &job.name),
        ("NOMAD_NAMESPACE", &job.namespace),
        ("NOMAD_REGION", &node.region),
        ("NOMAD_TASK_NAME", &task.name),
    ];
    let inputs = Inputs {
        node: &Facts::new(node),
        inherited: &Texts::new(),
        given: &given.into_iter().map(|(name, value)| (name.to_owned(), value.clone())).collect(),
        meta: &job.meta_of(group, task),
        env: &Texts::new(),
    };
    Some(Scope::resolve(inputs).ok()?.fill_strict(written).ok()?.into_exposed())
}
