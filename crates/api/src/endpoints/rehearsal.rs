//! Finds out before a job is run which inputs its templates would wait for. Only their names are shown, never a value.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_model::input::{Input, InputAnswer, MissingInput, MissingInputs, Topic};
use drover_model::job::{Glob, Group, Task, Texts};
use drover_model::node::NodeStatus;
use drover_model::{ALL_POOL, Job, NodeId, Timestamp};
use drover_protocol::call::{Call, Reply};
use drover_template::{RenderContext, Rendering, Template};

use super::calls::ask;
use crate::context::Context;
use crate::error::Result;
use crate::load::READS;

/// How many times over one input's name may depend on another's value.
const ROUNDS_MAX: usize = 5;
const INPUTS_MAX: usize = 500;
/// Each template has limits of its own, but a job may have thousands. Past this the rest are left out.
const TIME_MAX: Duration = Duration::from_secs(2);
/// Stands for what only the node will know, such as a port. It is a number, since templates do sums with those.
const NOT_YET_KNOWN: &str = "7040404040404";

/// `None` is for an input that is not looked at here.
type Answers = BTreeMap<Input, Option<Arc<InputAnswer>>>;

/// A sentence for each task that would wait.
pub(super) async fn waits(cx: &Context, job: &Arc<Job>) -> Result<Vec<String>> {
    let (mut answers, mut waits) = (Answers::new(), Vec::new());
    let mut time_left = TIME_MAX;
    for _ in 0..ROUNDS_MAX {
        let (shared, now) = (job.clone(), cx.server.now());
        let end = Instant::now() + time_left;
        let wanted;
        (waits, wanted, answers) = READS.run(move || Ok(rehearse(&shared, answers, now, end))).await?;
        time_left = end.saturating_duration_since(Instant::now());
        if wanted.is_empty() || time_left.is_zero() || answers.len() + wanted.len() > INPUTS_MAX {
            break;
        }
        answers.extend(look_up(cx, job, wanted).await);
    }
    Ok(waits)
}

/// Vault is never asked, since reading a secret may issue one.
async fn look_up(cx: &Context, job: &Job, wanted: BTreeSet<Input>) -> Answers {
    let of_consul = |input: &Input| match input {
        Input::Consul(query) if !query.name.contains(NOT_YET_KNOWN) => Some(query.clone()),
        _ => None,
    };
    let queries: Vec<_> = wanted.iter().filter_map(of_consul).collect();
    let from_state = |input: &Input| {
        let known = Some(input).filter(|input| !input.to_string().contains(NOT_YET_KNOWN))?;
        drover_server::catalog(&cx.state, known).or_else(|| super::variables::answer(cx, known)).map(Arc::new)
    };
    let mut answers: Answers = wanted.iter().map(|input| (input.clone(), from_state(input))).collect();
    if let Some(node) = witness(cx, job).filter(|_| !queries.is_empty())
        && let Ok((Reply::Answers(given), _)) =
            ask(cx, node, Call::Consul { queries: queries.clone(), namespace: Some(job.namespace.clone()) }).await
    {
        // Where there is no Consul, its services are in drover's catalog.
        let counts = |topic, answer: &InputAnswer| {
            matches!(answer, InputAnswer::Found(_)) || !matches!(topic, Topic::Service | Topic::Services)
        };
        let given = queries.into_iter().zip(given).filter(|(query, answer)| counts(query.topic, answer));
        answers.extend(given.map(|(query, answer)| (Input::Consul(query), Some(Arc::new(answer)))));
    }
    answers
}

/// A node whose Consul the job could read by running there.
fn witness(cx: &Context, job: &Job) -> Option<NodeId> {
    let nodes =
        cx.state.nodes(..).filter(|node| node.status == NodeStatus::Ready).map(|node| &node.info).filter(|info| {
            [ALL_POOL, &info.pool].contains(&&*job.node_pool)
                && job.datacenters.iter().any(|it| Glob::new(it).matches(&info.datacenter))
        });
    nodes.min_by_key(|info| !info.attributes.contains_key("consul.version")).map(|info| info.id)
}

/// Also returns the inputs that have yet to be looked up.
fn rehearse(job: &Job, answers: Answers, now: Timestamp, end: Instant) -> (Vec<String>, BTreeSet<Input>, Answers) {
    let mut stage = Rehearsal { job, answers, wanted: BTreeSet::new(), variables: Texts::new(), now };
    let mut waits = Vec::new();
    for (group, task) in job.groups.iter().flat_map(|group| group.tasks.iter().map(move |task| (group, task))) {
        let mut missing = Vec::new();
        for template in task.templates.iter().take_while(|_| Instant::now() < end) {
            stage.variables = variables(job, group, task);
            let text = template.data.as_deref().unwrap_or_default();
            let parsed = Template::parse(text, &template.left_delimiter, &template.right_delimiter);
            if let Ok(Rendering::Lacks(found)) = parsed.and_then(|parsed| parsed.render(&mut stage)) {
                missing.extend(found);
            }
        }
        let is_unchecked = |input: &Input| !matches!(stage.answers.get(input), Some(Some(_)));
        missing.retain(|it| {
            !matches!(it, MissingInput::Unreachable { input, .. } if is_unchecked(input))
                && !it.to_string().contains(NOT_YET_KNOWN)
        });
        if !missing.is_empty() {
            waits.push(format!(
                "Task {:?} of the group {} would lack its inputs: {}.",
                task.name,
                group.name,
                MissingInputs::new(missing)
            ));
        }
    }
    (waits, stage.wanted, stage.answers)
}

/// Those that are known without a node.
fn variables(job: &Job, group: &Group, task: &Task) -> Texts {
    let names = [
        ("JOB_ID", &job.id),
        ("JOB_NAME", &job.name),
        ("NAMESPACE", &job.namespace),
        ("GROUP_NAME", &group.name),
        ("TASK_NAME", &task.name),
    ];
    // Each run has an id of its own, and the meta of its dispatch.
    let names = names.into_iter().filter(|(name, _)| !(job.launches_runs() && name.starts_with("JOB_")));
    let names = names.map(|(name, value)| (format!("NOMAD_{name}"), value.clone()));
    let mut meta = job.meta_of(group, task);
    job.parameterized.iter().flat_map(|rules| rules.keys()).for_each(|key| drop(meta.remove(key)));
    let meta = meta.into_iter().map(|(key, value)| (format!("NOMAD_META_{key}"), value));
    names.chain(meta).chain(task.env.clone()).filter(|(_, value)| !value.contains("${")).collect()
}

struct Rehearsal<'a> {
    job: &'a Job,
    answers: Answers,
    wanted: BTreeSet<Input>,
    variables: Texts,
    now: Timestamp,
}

impl RenderContext for Rehearsal<'_> {
    fn input(&mut self, input: &Input) -> Option<Arc<InputAnswer>> {
        if !self.answers.contains_key(input) {
            self.wanted.insert(input.clone());
        }
        self.answers.get(input).cloned().flatten().or_else(|| Some(Arc::new(InputAnswer::Unreachable(String::new()))))
    }

    fn env(&mut self, name: &str) -> Option<String> {
        Some(self.variables.get(name).map_or(NOT_YET_KNOWN, String::as_str).into())
    }

    /// Only what is written in the job is known here.
    fn is_secret(&mut self, _: &str) -> bool {
        false
    }

    fn namespace(&self) -> &str {
        &self.job.namespace
    }

    fn now(&self) -> Timestamp {
        self.now
    }

    fn random(&mut self) -> u64 {
        0
    }

    fn interfaces(&mut self) -> Vec<(String, IpAddr)> {
        Vec::new()
    }
}
