//! The `${...}` that is filled in at run time, and the variables that a job defines.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::names::clashes;
use super::network::qualified_label;
use crate::job::interpolate::{Definitions, Error, META_PREFIX, PORT_PREFIXES, env_name, must_be_set, names};
use crate::job::problem::{Problems, closest};
use crate::job::schema::{Shape, Spec};
use crate::job::{FieldPath, Group, Job, Network, Problem, Target, Task, Texts};

/// The most entries in a task's `env`, and in its `meta` with that of its group and job.
const MAX_VARIABLES: usize = 2000;

/// The most ports in one group. Each gives several variables to every task.
const MAX_PORTS: usize = 1000;

/// What follows `NOMAD_` in the other variables that tasks are given.
const RUNTIME_VARIABLES: [&str; 19] = [
    "ALLOC_DIR",
    "ALLOC_ID",
    "ALLOC_INDEX",
    "ALLOC_NAME",
    "CPU_CORES",
    "CPU_LIMIT",
    "DC",
    "GROUP_NAME",
    "JOB_ID",
    "JOB_NAME",
    "JOB_PARENT_ID",
    "MEMORY_LIMIT",
    "MEMORY_MAX_LIMIT",
    "NAMESPACE",
    "REGION",
    "SECRETS_DIR",
    "SHORT_ALLOC_ID",
    "TASK_DIR",
    "TASK_NAME",
];

pub(super) fn check(job: &Job, group: &Group, group_path: &FieldPath, problems: &mut Problems) {
    if group.ports().count() > MAX_PORTS {
        problems.error(group_path.clone(), format_args!("the group has more than the limit of {MAX_PORTS} ports"));
        return;
    }
    for (path, task) in group_path.each("Tasks", &group.tasks) {
        if task.env.len().max(job.meta.len() + group.meta.len() + task.meta.len()) > MAX_VARIABLES {
            problems.error(path, format_args!("the task's env or meta is over the limit of {MAX_VARIABLES} entries"));
            continue;
        }
        let meta = job.meta_of(group, task);
        let labels = port_labels(group, task);
        let definitions = Definitions::new(&meta, &task.env);
        let checker = Checker { job, group, task, group_path, path: &path, labels: &labels, meta: &meta, definitions };
        checker.check_keys(problems);
        checker.check_cycles(problems);
        for (key, text) in &meta {
            checker.check_text(text, &checker.meta_path(key), problems);
        }
        checker.check_block(Task::SHAPE, &json!(task), &path, problems);
    }
    check_group_services(job, group, group_path, problems);
}

/// What is wrong with a name that a template of `task` always prints. `path` is that of the template's text.
pub fn check_printed_name(job: &Job, group: &Group, task: &Task, name: &str, path: &FieldPath) -> Vec<Problem> {
    let mut problems = Problems::default();
    if must_be_set(name) {
        let meta = &Texts::new();
        let labels = &port_labels(group, task);
        let definitions = Definitions::new(meta, &task.env);
        let checker = Checker { job, group, task, group_path: path, path, labels, meta, definitions };
        checker.check_text(&format!("${{{name}}}"), path, &mut problems);
    }
    problems.finish()
}

/// A group's services see no task's variables, so they are checked as if in an empty task.
fn check_group_services(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    let task = &Task { name: group.name.clone(), ..Task::default() };
    let meta = job.meta_of(group, task);
    let mut labels = port_labels(group, task);
    labels.extend(group.ports().map(|port| env_name(&port.label)));
    let definitions = Definitions::new(&meta, &task.env);
    let checker = Checker { job, group, task, group_path: path, path, labels: &labels, meta: &meta, definitions };
    checker.check_texts(&json!(group.services), &path.field("Services"), problems);
}

/// Each way for `task` to write a port in a variable's name.
fn port_labels(group: &Group, task: &Task) -> BTreeSet<String> {
    let own = group.networks.iter().chain(&task.resources.networks).flat_map(Network::ports);
    let mut labels: BTreeSet<_> = own.map(|port| env_name(&port.label)).collect();
    for task in &group.tasks {
        let ports = task.resources.networks.iter().flat_map(Network::ports);
        labels.extend(ports.map(|port| qualified_label(task, port)));
    }
    labels
}

struct Checker<'a> {
    job: &'a Job,
    group: &'a Group,
    task: &'a Task,
    group_path: &'a FieldPath,
    path: &'a FieldPath,
    labels: &'a BTreeSet<String>,
    meta: &'a Texts,
    definitions: Definitions<'a>,
}

impl Checker<'_> {
    fn meta_path(&self, key: &str) -> FieldPath {
        let levels = [(&self.task.meta, self.path), (&self.group.meta, self.group_path)];
        let level = levels.into_iter().find(|(meta, _)| meta.contains_key(key));
        level.map_or_else(FieldPath::root, |(_, path)| path.clone()).field("Meta").field(key)
    }

    fn env_path(&self, key: &str) -> FieldPath {
        self.path.field("Env").field(key)
    }

    fn check_keys(&self, problems: &mut Problems) {
        for key in self.task.env.keys() {
            if key.is_empty() || key.contains("${") {
                problems.error(self.env_path(key), format_args!("{key:?} cannot be the name of a variable"));
            } else if env_name(key) != *key {
                problems.warning(self.env_path(key), format_args!("the task gets {key:?} as {}", env_name(key)));
            }
        }
        let mut refuse = |path, first: &str, second: &str, variable: String| {
            let message = format_args!("{first:?} and {second:?} would both be the variable {variable}");
            problems.error(path, message).help("rename one of them");
        };
        for (first, second) in clashes(self.task.env.keys(), |key| env_name(key)) {
            refuse(self.env_path(second), first, second, env_name(second));
        }
        for (first, second) in clashes(self.meta.keys(), |key| env_name(key).to_uppercase()) {
            refuse(self.meta_path(second), first, second, format!("{META_PREFIX}{}", env_name(second).to_uppercase()));
        }
    }

    fn check_cycles(&self, problems: &mut Problems) {
        if let Err(ref error @ Error::Cycle(ref cycle)) = self.definitions.in_order()
            && let Some(first) = cycle.first().and_then(|variable| self.definitions.get(variable))
        {
            problems.error(if first.is_meta { self.meta_path(first.key) } else { self.env_path(first.key) }, error);
        }
    }

    /// Finds the fields that are filled in at run time. Meta and placement rules have checks of their own.
    fn check_block(&self, shape: Shape, json: &Value, path: &FieldPath, problems: &mut Problems) {
        if let Value::Array(blocks) = json {
            for (index, block) in blocks.iter().enumerate() {
                self.check_block(shape, block, &path.index(index), problems);
            }
            return;
        }
        for field in shape.fields().iter().filter(|field| !["Meta", "Constraints", "Affinities"].contains(&field.json))
        {
            match &json[field.json] {
                Value::Null => {}
                value if field.run_time => self.check_texts(value, &path.field(field.json), problems),
                value => self.check_block(field.shape, value, &path.field(field.json), problems),
            }
        }
    }

    fn check_texts(&self, json: &Value, path: &FieldPath, problems: &mut Problems) {
        match json {
            Value::String(text) => self.check_text(text, path, problems),
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.check_texts(item, &path.index(index), problems);
                }
            }
            Value::Object(entries) => {
                for (key, entry) in entries.iter() {
                    self.check_texts(entry, &path.field(key), problems);
                }
            }
            _ => {}
        }
    }

    fn check_text(&self, text: &str, path: &FieldPath, problems: &mut Problems) {
        problems.require(!text.contains('\0'), path.clone(), "a process cannot be given a text with a NUL character");
        for name in names(text).collect::<BTreeSet<_>>() {
            let variable = self.definitions.variable(name);
            if let Some(Err(unknown)) = Target::named(name) {
                problems.error(path.clone(), &unknown).help(unknown.suggestion());
            } else if let Some(rest) = variable.strip_prefix("NOMAD_")
                && self.definitions.get(&variable).is_none()
            {
                self.check_runtime_variable(name, rest, path, problems);
            }
        }
    }

    /// Checks a `NOMAD_` name that the job does not define; `rest` follows that prefix.
    fn check_runtime_variable(&self, name: &str, rest: &str, path: &FieldPath, problems: &mut Problems) {
        let port = PORT_PREFIXES.iter().find_map(|family| Some((family, rest.strip_prefix(family)?)));
        if let Some((family, label)) = port {
            if !self.labels.contains(label) {
                let labels = self.labels.iter().map(String::as_str);
                let help = if self.labels.is_empty() {
                    format!("declare it: `network {{ port {label:?} {{}} }}`")
                } else {
                    format!("its ports are: {}", labels.clone().take(20).collect::<Vec<_>>().join(", "))
                };
                let message = format_args!("${{{name}}} names no port of group {:?}", self.group.name);
                problems.error(path.clone(), message).help(help).suggest_after(
                    &format!("NOMAD_{family}"),
                    label,
                    labels,
                );
            }
        } else if let Some(key) = rest.strip_prefix("META_") {
            // A dispatch brings meta of its own.
            if self.job.parameterized.is_none() {
                let message = format_args!("${{{name}}} names no meta of task {:?}", self.task.name);
                problems.warning(path.clone(), message).suggest_after(
                    META_PREFIX,
                    key,
                    self.meta.keys().map(String::as_str),
                );
            }
        } else if let Some(meant) = closest(rest, RUNTIME_VARIABLES).filter(|meant| *meant != rest) {
            problems
                .warning(path.clone(), format_args!("${{{name}}} is not a variable that drover sets"))
                .help(format_args!("did you mean `NOMAD_{meant}`?"));
        }
    }
}
