//! Finds out before a job is run which inputs its templates would wait for. Only their names are shown, never a value.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_model::input::{Input, InputAnswer, MissingInput, MissingInputs, Topic};
use drover_model::job::{Glob, Group, Task, Texts};
use drover_model::node::{NodeInfo, NodeStatus};
use drover_model::{ALL_POOL, Job, NodeId, Timestamp};
use drover_protocol::call::{Call, Reply};
use drover_template::{RenderContext, Rendering, Template};

use crate::context::Context;
use crate::endpoints::{node_calls, variables};
use crate::error::Result;
use crate::http::READS;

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
pub(super) async fn missing(cx: &Context, job: &Arc<Job>) -> Result<Vec<String>> {
    let mut dry_run = DryRun {
        job: job.clone(),
        answers: Answers::new(),
        wanted: BTreeSet::new(),
        variables: Texts::new(),
        now: cx.server.now(),
    };
    let mut sentences = Vec::new();
    let mut time_left = TIME_MAX;
    for _ in 0..ROUNDS_MAX {
        let deadline = Instant::now() + time_left;
        (sentences, dry_run) = READS.run(move || Ok((dry_run.render_all(deadline), dry_run))).await?;
        time_left = deadline.saturating_duration_since(Instant::now());
        let wanted = std::mem::take(&mut dry_run.wanted);
        if wanted.is_empty() || time_left.is_zero() || dry_run.answers.len() + wanted.len() > INPUTS_MAX {
            break;
        }
        dry_run.answers.extend(look_up(cx, job, wanted).await);
    }
    Ok(sentences)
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
        drover_server::catalog(&cx.state, known).or_else(|| variables::template_input(cx, known)).map(Arc::new)
    };
    let mut answers: Answers = wanted.iter().map(|input| (input.clone(), from_state(input))).collect();
    if let Some(node) = consul_node(cx, job).filter(|_| !queries.is_empty())
        && let Ok((Reply::Answers(given), _)) = node_calls::call(
            cx,
            node,
            Call::Consul { queries: queries.clone(), namespace: Some(job.namespace.clone()) },
        )
        .await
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
fn consul_node(cx: &Context, job: &Job) -> Option<NodeId> {
    let could_run_on = |info: &NodeInfo| {
        [ALL_POOL, &info.pool].contains(&&*job.node_pool)
            && job.datacenters.iter().any(|pattern| Glob::new(pattern).matches(&info.datacenter))
    };
    let nodes = cx.state.nodes(..).filter(|node| node.status == NodeStatus::Ready && could_run_on(&node.info));
    nodes.min_by_key(|node| !node.info.attributes.contains_key("consul.version")).map(|node| node.id())
}

/// The task's environment, as far as it is known without a node.
fn known_environment(job: &Job, group: &Group, task: &Task) -> Texts {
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
    for key in job.parameterized.iter().flat_map(|rules| rules.keys()) {
        meta.remove(key);
    }
    let meta = meta.into_iter().map(|(key, value)| (format!("NOMAD_META_{key}"), value));
    names.chain(meta).chain(task.env.clone()).filter(|(_, value)| !value.contains("${")).collect()
}

/// Renders a job's templates with the inputs that have been looked up so far.
struct DryRun {
    job: Arc<Job>,
    answers: Answers,
    /// The inputs that templates have asked for, and that are yet to be looked up.
    wanted: BTreeSet<Input>,
    /// The environment of the task whose template is being rendered.
    variables: Texts,
    now: Timestamp,
}

impl DryRun {
    /// Returns a sentence for each task that lacks inputs.
    fn render_all(&mut self, deadline: Instant) -> Vec<String> {
        let job = self.job.clone();
        let mut sentences = Vec::new();
        for (group, task) in job.groups.iter().flat_map(|group| group.tasks.iter().map(move |task| (group, task))) {
            let mut missing = Vec::new();
            for template in task.templates.iter().take_while(|_| Instant::now() < deadline) {
                self.variables = known_environment(&job, group, task);
                let text = template.data.as_deref().unwrap_or_default();
                let parsed = Template::parse(text, &template.left_delimiter, &template.right_delimiter);
                if let Ok(Rendering::Missing(inputs)) = parsed.and_then(|parsed| parsed.render(self)) {
                    missing.extend(inputs);
                }
            }
            missing.retain(|input| self.is_certain(input));
            if !missing.is_empty() {
                let missing = MissingInputs::new(missing);
                sentences.push(format!(
                    "Task {:?} of the group {} would lack its inputs: {missing}.",
                    task.name, group.name
                ));
            }
        }
        sentences
    }

    /// False for an input that was not looked up, or whose name depends on what only the node will know.
    fn is_certain(&self, missing: &MissingInput) -> bool {
        let is_unchecked = match missing {
            MissingInput::Unreachable { input, .. } => self.answers.get(input).is_none_or(Option::is_none),
            _ => false,
        };
        !is_unchecked && !missing.to_string().contains(NOT_YET_KNOWN)
    }
}

impl RenderContext for DryRun {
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
