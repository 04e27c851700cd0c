//! What a node may have for the tasks of its own allocations: their identities, and the variables that they may read.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::acl::Capability;
use drover_model::input::{Answer, Input};
use drover_model::job::{Identity, Nanos};
use drover_model::trust::Digest;
use drover_model::variable::{VariableKey, Workload};
use drover_model::{AllocId, NodeId};
use drover_protocol::handshake::{Caller, Refusal};
use drover_protocol::root_key::{Claims, OWN_AUDIENCE, unix_seconds};
use drover_protocol::secret::digest;
use drover_protocol::workload::{Interest, WATCHES_MAX, Watch, Word};
use drover_protocol::{Link, LinkError};
use drover_state::{State, Table};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::keyring::describe_variable;
use crate::{Server, ServerError};

const NOT_ITS_OWN: &str = "the servers have no such task on this node";
const SILENCE_MAX: Duration = Duration::from_secs(60);
const INTEREST_BYTES_MAX: usize = 64 << 10;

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

fn own_workload(state: &State, node: NodeId, alloc: AllocId, task: &str) -> Option<Workload> {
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

/// Answers a node's watches for as long as this server leads.
pub(crate) async fn serve_watches(server: &Server, caller: Caller) -> Result<(), LinkError> {
    let node = caller.key.node_id();
    let link: Link<Word, Interest> = caller.accept(()).await?;
    let (mut sender, mut receiver) = link.split();
    let (mut states, mut deposed) = (server.watch(), std::pin::pin!(server.deposed()));
    let version = |state: &State| state.modified(Table::Variables).max(state.modified(Table::Access));
    let (mut seen, mut heard) = (version(&states.borrow()), Instant::now());
    let mut watches = BTreeMap::<u64, (Watch, Option<Digest>)>::new();
    loop {
        let interest = tokio::select! {
            () = &mut deposed => return Ok(()),
            () = sleep_until(heard + SILENCE_MAX) => return Ok(()),
            interest = receiver.recv_within(INTEREST_BYTES_MAX) => Some(interest?),
            () = async { drop(states.wait_for(|state| version(state) > seen).await) } => None,
        };
        let state = server.machine.state();
        heard = if interest.is_some() { Instant::now() } else { heard };
        let due = match interest {
            None => {
                seen = version(&state);
                0..=u64::MAX
            }
            Some(Interest::Begin(id, _)) if watches.len() >= WATCHES_MAX => {
                let why = format!("this node watches the limit of {WATCHES_MAX} variables");
                sender.send(&Word::Of(id, Answer::Unreachable(why))).await?;
                continue;
            }
            Some(Interest::Begin(id, watch)) => {
                watches.insert(id, (watch, None));
                id..=id
            }
            Some(Interest::End(id)) => {
                watches.remove(&id);
                continue;
            }
            Some(Interest::Ping) => {
                sender.send(&Word::Pong).await?;
                continue;
            }
        };
        for (&id, (watch, told)) in watches.range_mut(due) {
            let mut answer = look(server, &state, node, watch);
            let print = Some(digest(json!(answer).to_string().as_bytes()));
            if std::mem::replace(told, print) != print {
                if let Err(error) = add_items(server, &state, &watch.input, &mut answer) {
                    answer = Answer::Unreachable(error.to_string());
                }
                sender.send(&Word::Of(id, answer)).await?;
            }
        }
    }
}

/// All of the answer but the items, which are decrypted only when something has changed.
pub(crate) fn look(server: &Server, state: &State, node: NodeId, watch: &Watch) -> Answer {
    let Some(workload) = own_workload(state, node, watch.alloc, &watch.task) else {
        return Answer::Denied(NOT_ITS_OWN.into());
    };
    let may = |capability, key: &_| server.config.workloads.open || state.workload_may(&workload, capability, key);
    match &watch.input {
        Input::Variable { namespace, path } => match VariableKey::new(namespace, path) {
            key if !may(Capability::Read, &key) => Answer::Denied(format!(
                "a task reads nomad/jobs/{} and the paths of its own group and task, and others only by a policy \
                 (`acl policy apply -job`)",
                workload.job.id
            )),
            key => state.variable(&key).map_or(Answer::Absent, |known| Answer::Found(describe_variable(&key, known))),
        },
        Input::Variables { namespace, prefix } => {
            let visible = state.variables(namespace, prefix).filter(|(key, _)| may(Capability::List, key));
            Answer::Found(visible.map(|(key, known)| describe_variable(key, known)).collect())
        }
        _ => Answer::Denied("it is no variable".into()),
    }
}

fn add_items(server: &Server, state: &State, input: &Input, answer: &mut Answer) -> Result<(), ServerError> {
    if let (Input::Variable { namespace, path }, Answer::Found(found)) = (input, answer) {
        let key = VariableKey::new(namespace, path);
        found["Items"] =
            json!(state.variable(&key).map(|known| server.decrypt(state, &key, &known.items)).transpose()?);
    }
    Ok(())
}
