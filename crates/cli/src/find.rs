//! From the name or the start of an id that a user typed to the one thing that it means.

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;

use super::client::{Client, path};
use super::deployment::Deployment;
use super::records::{Alloc, Eval, Job, Node};

/// How many matches a message lists.
const LISTED_MAX: usize = 10;

/// The only match, or else a message that says what there is.
pub fn only<T>(mut found: Vec<T>, kind: &str, typed: &str, describe: impl Fn(&T) -> String) -> Result<Option<T>> {
    if found.len() > 1 {
        let lines: String = found.iter().take(LISTED_MAX).map(|each| format!("\n  {}", describe(each))).collect();
        let more = if found.len() > LISTED_MAX { "\n  ..." } else { "" };
        bail!("more than one {kind} matches {typed:?}:{lines}{more}");
    }
    Ok(found.pop())
}

pub fn maybe_job(client: &Client, typed: &str) -> Result<Option<Job>> {
    ensure!(!typed.is_empty(), "the job's name is empty");
    // A token may be allowed to read jobs and not to list them.
    if client.namespace.as_deref() != Some("*")
        && let Some(job) = client.get(path!("/v1/job/{}", typed)).find()?
    {
        return Ok(Some(job));
    }
    let mut found: Vec<Job> = client.get("/v1/jobs").query("prefix", typed).read()?;
    if found.iter().any(|job| job.id == typed) {
        found.retain(|job| job.id == typed);
    }
    only(found, "job", typed, |job| format!("{} in the namespace {}", job.id, job.namespace))
}

/// The job, and a client in its namespace.
pub fn job(client: &Client, typed: &str) -> Result<(Job, Client)> {
    let job = maybe_job(client, typed)?.ok_or_else(|| no_job(client, typed))?;
    let client = client.in_namespace(&job.namespace);
    Ok((job, client))
}

/// A periodic or parameterized job, whose name is also the start of the names of all its runs.
pub fn parent(client: &Client, typed: &str) -> Result<(Job, Client)> {
    ensure!(!typed.is_empty(), "the job's name is empty");
    let mut found: Vec<Job> = client.get("/v1/jobs").query("prefix", typed).read()?;
    let is_exact = found.iter().any(|job| job.id == typed);
    found.retain(|job| if is_exact { job.id == typed } else { job.is_parent() });
    let job = only(found, "job", typed, |job| format!("{} in the namespace {}", job.id, job.namespace))?;
    let job = job.ok_or_else(|| no_job(client, typed))?;
    let client = client.in_namespace(&job.namespace);
    Ok((job, client))
}

pub fn no_job(client: &Client, typed: &str) -> anyhow::Error {
    let jobs: Vec<Job> = client.in_namespace("*").get("/v1/jobs").query("per_page", 1000).read().unwrap_or_default();
    let meant = drover_hcl::closest(typed, jobs.iter().map(|job| job.id.as_str()));
    let advice = match (jobs.iter().find(|job| job.id == typed), meant) {
        (Some(job), _) => format!("There is one in another namespace: add -namespace={}", job.namespace),
        (None, Some(meant)) => format!("Did you mean {meant:?}?"),
        (None, None) => "`drover job status` lists the jobs.".to_owned(),
    };
    anyhow!("there is no job {typed:?}. {advice}")
}

/// The entries of a list whose id starts as typed. Ids are unique across namespaces.
pub fn by_id<T: DeserializeOwned>(client: &Client, list: &str, typed: &str) -> Result<Vec<T>> {
    if typed.len() < 2 || !typed.chars().all(|c| c.is_ascii_hexdigit() || c == '-') {
        return Ok(Vec::new());
    }
    let client = client.in_namespace(client.namespace.as_deref().unwrap_or("*"));
    client.get(list).query("prefix", typed.to_lowercase()).query("per_page", LISTED_MAX + 1).read()
}

pub fn maybe_alloc(client: &Client, typed: &str) -> Result<Option<Alloc>> {
    only(by_id(client, "/v1/allocations", typed)?, "allocation", typed, |it: &Alloc| format!("{}  {}", it.id, it.name))
}

pub fn alloc(client: &Client, typed: &str) -> Result<Alloc> {
    let missing =
        || anyhow!("no allocation's id starts with {typed:?}. `drover job status JOB` lists a job's allocations.");
    maybe_alloc(client, typed)?.ok_or_else(missing)
}

pub fn maybe_eval(client: &Client, typed: &str) -> Result<Option<Eval>> {
    only(by_id(client, "/v1/evaluations", typed)?, "evaluation", typed, |it: &Eval| format!("{}  {}", it.id, it.job_id))
}

pub fn maybe_deployment(client: &Client, typed: &str) -> Result<Option<Deployment>> {
    let describe = |it: &Deployment| format!("{}  {}", it.id, it.job_id);
    only(by_id(client, "/v1/deployments", typed)?, "deployment", typed, describe)
}

/// The deployment, and a client in its namespace.
pub fn deployment(client: &Client, typed: &str) -> Result<(Deployment, Client)> {
    let missing = || anyhow!("no deployment's id starts with {typed:?}. `drover deployment list` lists them.");
    let deployment = maybe_deployment(client, typed)?.ok_or_else(missing)?;
    let client = client.in_namespace(&deployment.namespace);
    Ok((deployment, client))
}

/// By its name, or by the start of its id.
pub fn maybe_node(client: &Client, typed: &str) -> Result<Option<Node>> {
    let is_whole_id = typed.parse::<drover_model::NodeId>().is_ok();
    node_among(client.get("/v1/nodes").maybe("prefix", is_whole_id.then_some(typed)).read()?, typed)
}

pub fn node_among(nodes: Vec<Node>, typed: &str) -> Result<Option<Node>> {
    let (named, mut others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| node.name == typed);
    others.retain(|node| typed.len() >= 2 && node.id.starts_with(typed));
    let found = if named.is_empty() { others } else { named };
    only(found, "node", typed, |node| format!("{}  {}  {}", node.id, node.name, node.status))
}

pub fn node(client: &Client, typed: &str) -> Result<Node> {
    maybe_node(client, typed)?
        .ok_or_else(|| anyhow!("there is no node {typed:?}. `drover node status` lists the nodes."))
}
