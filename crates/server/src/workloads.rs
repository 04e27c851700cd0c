//! The identities of tasks, which a node may have for its own allocations.

use std::time::Duration;

use drover_model::job::{Identity, Nanos};
use drover_model::variable::Workload;
use drover_model::{AllocId, NodeId};
use drover_protocol::handshake::Refusal;
use drover_protocol::root_key::{Claims, OWN_AUDIENCE, unix_seconds};
use drover_state::State;

use crate::Server;

pub(crate) const NOT_ITS_OWN: &str = "the servers have no such task on this node";

/// What the settings say about tasks' identities.
#[derive(Debug, Clone, Default)]
pub struct Workloads {
    /// Whether tokens are off. Anybody may read any variable then, and so may any task.
    pub open: bool,
    pub region: String,
    pub issuer: Option<String>,
    /// For a task with a `vault` block and no identity of its own for it.
    pub vault_audience: Vec<String>,
    pub vault_ttl: Duration,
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
    let claims = claims(server, &server.machine.state(), node, alloc, task, name);
    let claims = claims.ok_or_else(|| Refusal::Unable(NOT_ITS_OWN.into()))?;
    Ok(server.open_root_key(&server.active_root_key().await?)?.sign(&claims))
}

fn claims(server: &Server, state: &State, node: NodeId, alloc: AllocId, task: &str, name: &str) -> Option<Claims> {
    let Workload { job, group, .. } = own_workload(state, node, alloc, task)?;
    let spec = state.version(state.alloc(alloc)?.revision)?.job.group(&group)?.task(task)?;
    let (settings, now) = (&server.config.workloads, server.now());
    let vault = spec.vault.as_ref().filter(|_| name == Identity::FOR_VAULT);
    let (aud, ttl) = match spec.all_identities().find(|identity| identity.name() == name) {
        Some(identity) if name == Identity::DEFAULT => {
            let others = identity.audience.iter().filter(|audience| *audience != OWN_AUDIENCE).cloned();
            ([OWN_AUDIENCE.to_owned()].into_iter().chain(others).collect(), identity.ttl)
        }
        Some(identity) => (identity.audience.clone(), identity.ttl),
        None => vault.map(|_| (settings.vault_audience.clone(), Some(Nanos(settings.vault_ttl))))?,
    };
    Some(Claims {
        iss: settings.issuer.clone(),
        sub: format!("{}:{}:{}:{group}:{task}:{name}", settings.region, job.namespace, job.id),
        aud,
        jti: format!("{:032x}", server.random_bits()),
        iat: unix_seconds(now),
        nbf: unix_seconds(now),
        exp: ttl.map(|ttl| unix_seconds(now + ttl.0)),
        nomad_namespace: job.namespace.to_string(),
        nomad_job_id: job.id.to_string(),
        nomad_allocation_id: alloc,
        nomad_task: task.into(),
        vault_role: vault.and_then(|vault| vault.role.clone()),
        vault_namespace: vault.and_then(|vault| vault.namespace.clone()),
    })
}
