//! From the name, or the start of an id, that a user typed to the one record that it means.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use drover_client::{Client, Query};
use drover_model::{DeploymentId, NodeId};
use drover_wire::alloc::AllocStub;
use drover_wire::deployment::Deployment;
use drover_wire::eval::Evaluation;
use drover_wire::job::{Job, JobStub};
use drover_wire::node::NodeStub;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::describe::JobType;
use crate::word;

/// How many matches a message lists.
const LISTED_MAX: usize = 10;
/// Among how many jobs a similar name is looked for.
const SUGGESTION_JOBS_MAX: usize = 1000;

/// The only match, if there is any. Several are an error that lists them.
pub fn only<T>(mut found: Vec<T>, kind: &str, typed: &str, describe: impl Fn(&T) -> String) -> Result<Option<T>> {
    if found.len() > 1 {
        let lines: String = found.iter().take(LISTED_MAX).map(|record| format!("\n  {}", describe(record))).collect();
        let more = if found.len() > LISTED_MAX { "\n  ..." } else { "" };
        bail!("more than one {kind} matches {typed:?}:{lines}{more}");
    }
    Ok(found.pop())
}

/// A job that a name has led to, and a client in its namespace.
pub struct FoundJob {
    pub id: String,
    pub job_type: JobType,
    pub client: Client,
    /// Absent if the job was found in a list.
    whole: Option<Job>,
}

impl FoundJob {
    fn from_stub(client: &Client, job: JobStub) -> Self {
        Self { job_type: JobType::of_stub(&job), client: client.in_namespace(&job.namespace), id: job.id, whole: None }
    }

    /// The job's endpoints.
    pub fn api(&self) -> drover_client::resources::Job<'_> {
        self.client.job(&self.id)
    }

    /// The newest version, which is read only if the search did not read it.
    pub fn read(&self) -> Result<Job> {
        Ok(self.whole.clone().map_or_else(|| self.api().get().send(), Ok)?)
    }
}

/// Whether `typed` can be tried as a job's whole id, which needs one namespace.
pub fn may_be_exact(client: &Client, typed: &str) -> bool {
    !typed.is_empty() && client.namespace() != Some("*")
}

pub fn maybe_job(client: &Client, typed: &str) -> Result<Option<FoundJob>> {
    // A token may be allowed to read jobs and not to list them.
    if may_be_exact(client, typed)
        && let Some(job) = client.job(typed).get().find()?
    {
        let client = client.in_namespace(&job.spec.namespace);
        return Ok(Some(FoundJob { id: job.spec.id.clone(), job_type: JobType::of(&job), client, whole: Some(job) }));
    }
    job_in_list(client, typed, |_| true)
}

pub fn job(client: &Client, typed: &str) -> Result<FoundJob> {
    maybe_job(client, typed)?.ok_or_else(|| no_job(client, typed))
}

/// A periodic or parameterized job, whose name is also the start of the names of all its runs.
pub fn parent(client: &Client, typed: &str) -> Result<FoundJob> {
    job_in_list(client, typed, |job| JobType::of_stub(job).is_parent())?.ok_or_else(|| no_job(client, typed))
}

/// The job with exactly that id, or else the one that starts so and passes `is_candidate`.
fn job_in_list(client: &Client, typed: &str, is_candidate: fn(&JobStub) -> bool) -> Result<Option<FoundJob>> {
    ensure!(!typed.is_empty(), "the job's name is empty");
    let mut found = client.jobs().list().prefix(typed).send()?;
    let has_exact = found.iter().any(|job| job.id == typed);
    found.retain(|job| if has_exact { job.id == typed } else { is_candidate(job) });
    let job = only(found, "job", typed, |job| format!("{} in the namespace {}", job.id, job.namespace))?;
    Ok(job.map(|job| FoundJob::from_stub(client, job)))
}

/// The error for a job that was not found, with a suggestion.
pub fn no_job(client: &Client, typed: &str) -> anyhow::Error {
    let jobs = client.in_namespace("*").jobs().list().per_page(SUGGESTION_JOBS_MAX).send().unwrap_or_default();
    let meant = drover_hcl::closest(typed, jobs.iter().map(|job| job.id.as_str()));
    let advice = match (jobs.iter().find(|job| job.id == typed), meant) {
        (Some(job), _) => format!("There is one in another namespace: add -namespace={}", job.namespace),
        (None, Some(meant)) => format!("Did you mean {meant:?}?"),
        (None, None) => "`drover job status` lists the jobs.".to_owned(),
    };
    anyhow!("there is no job {typed:?}. {advice}")
}

/// The client's namespace if the user named one, and otherwise all.
pub fn in_any_namespace(client: &Client) -> Client {
    client.in_namespace(client.namespace().unwrap_or("*"))
}

/// The entries of a list whose id starts as typed. Ids are unique across namespaces.
pub fn by_id<T: DeserializeOwned, P: Serialize>(
    client: &Client,
    list: fn(&Client) -> Query<Vec<T>, P>,
    typed: &str,
) -> Result<Vec<T>> {
    if typed.len() < 2 || !typed.chars().all(|c| c.is_ascii_hexdigit() || c == '-') {
        return Ok(Vec::new());
    }
    Ok(list(&in_any_namespace(client)).prefix(&typed.to_lowercase()).per_page(LISTED_MAX + 1).send()?)
}

pub fn maybe_alloc(client: &Client, typed: &str) -> Result<Option<AllocStub>> {
    only(by_id(client, Client::allocs, typed)?, "allocation", typed, |alloc| format!("{}  {}", alloc.id, alloc.name))
}

pub fn alloc(client: &Client, typed: &str) -> Result<AllocStub> {
    maybe_alloc(client, typed)?.with_context(|| {
        format!("no allocation's id starts with {typed:?}. `drover job status JOB` lists a job's allocations.")
    })
}

pub fn maybe_eval(client: &Client, typed: &str) -> Result<Option<Evaluation>> {
    only(by_id(client, Client::evals, typed)?, "evaluation", typed, |eval| format!("{}  {}", eval.id, eval.job_id))
}

pub fn maybe_deployment(client: &Client, typed: &str) -> Result<Option<Deployment>> {
    let found = by_id(client, Client::deployments, typed)?;
    only(found, "deployment", typed, |deployment| format!("{}  {}", deployment.id, deployment.job_id))
}

/// The deployment's id, and a client in its namespace.
pub fn deployment(client: &Client, typed: &str) -> Result<(DeploymentId, Client)> {
    let deployment = maybe_deployment(client, typed)?
        .with_context(|| format!("no deployment's id starts with {typed:?}. `drover deployment list` lists them."))?;
    Ok((deployment.id, client.in_namespace(&deployment.namespace)))
}

/// By its name, or by the start of its id.
pub fn maybe_node(client: &Client, typed: &str) -> Result<Option<NodeStub>> {
    let list = client.nodes().list();
    let list = if typed.parse::<NodeId>().is_ok() { list.prefix(typed) } else { list };
    node_among(list.send()?, typed, |node| (node.id, &node.name, word(node.status)))
}

/// The same among `nodes`, of which `identify` gives the id, the name and the status.
pub fn node_among<T>(nodes: Vec<T>, typed: &str, identify: fn(&T) -> (NodeId, &str, String)) -> Result<Option<T>> {
    let (named, mut others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| identify(node).1 == typed);
    others.retain(|node| typed.len() >= 2 && identify(node).0.to_string().starts_with(typed));
    only(if named.is_empty() { others } else { named }, "node", typed, |node| {
        let (id, name, status) = identify(node);
        format!("{id}  {name}  {status}")
    })
}

pub fn node(client: &Client, typed: &str) -> Result<NodeStub> {
    maybe_node(client, typed)?
        .with_context(|| format!("there is no node {typed:?}. `drover node status` lists the nodes."))
}

/// The id of the node that a flag names, if it was given.
pub fn node_id(client: &Client, typed: Option<&str>) -> Result<Option<NodeId>> {
    typed.map(|typed| Ok(node(client, typed)?.id)).transpose()
}
