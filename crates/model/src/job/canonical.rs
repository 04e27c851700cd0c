//! From a job as it was written to the canonical one: defaults filled in, inherited blocks merged down.
//!
//! This works on JSON, where a field that was left out still differs from one that was set to its default. It is
//! idempotent: a canonical job comes out unchanged.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::problem::Problems;
use super::schema::Spec;
use super::{FieldPath, Job, JobKind, Nanos, Problem, Reschedule, Restart, Update, decode};

/// The most blocks in one job. With its defaults filled in, a block takes far more memory than the `{}` of its JSON.
pub const MAX_BLOCKS: usize = 50_000;

type Object = Map<String, Value>;

impl Job {
    /// Reads a job in the form of Nomad's API, without the `Job` wrapper. The job is not validated.
    pub fn from_json(json: &Value) -> Result<Job, Vec<Problem>> {
        match Self::from_json_with_problems(json) {
            (Some(job), problems) if problems.is_empty() => Ok(job),
            (_, problems) => Err(problems),
        }
    }

    /// Like [`Job::from_json`], but also returns the job without its faulty parts, so that validation can report the
    /// remaining mistakes in the same run.
    pub fn from_json_with_problems(json: &Value) -> (Option<Job>, Vec<Problem>) {
        let mut problems = Problems::default();
        if count_blocks(json) > MAX_BLOCKS {
            problems.error(FieldPath::root(), format_args!("the job has more than the limit of {MAX_BLOCKS} blocks"));
            return (None, problems.0);
        }
        let Some(Value::Object(mut job)) = decode::normalize(json, Job::SHAPE, &FieldPath::root(), &mut problems)
        else {
            return (None, problems.0);
        };
        complete_job(&mut job);
        let job = Job::deserialize(&Value::Object(job)).map_err(|error| {
            problems.error(FieldPath::root(), error);
        });
        (job.ok(), problems.0)
    }
}

fn count_blocks(json: &Value) -> usize {
    match json {
        Value::Array(items) => items.iter().map(count_blocks).sum(),
        Value::Object(entries) => 1 + entries.values().map(count_blocks).sum::<usize>(),
        _ => 0,
    }
}

fn complete_job(job: &mut Object) {
    copy_if_unset(job, "ID", "Name");
    copy_if_unset(job, "Name", "ID");
    let kind = job.get("Type").and_then(|kind| JobKind::deserialize(kind).ok()).unwrap_or_default();
    note_explicit_stagger(job, kind);
    let [update, migrate, reschedule] = ["Update", "Migrate", "Reschedule"].map(|key| job.get(key).cloned());
    let default_reschedule = json!(Reschedule::default_for(kind));
    let default_restart = json!(Restart::default_for(kind));
    if reschedule.is_some() {
        inherit(job, "Reschedule", [Some(&default_reschedule)]);
    }
    for group in children(job, "TaskGroups") {
        if kind.is_batch() && update.is_none() && !group.contains_key("Update") {
            group.insert("Update".into(), json!({ "MaxParallel": 0 }));
        }
        note_explicit_stagger(group, kind);
        inherit(group, "Update", [update.as_ref()]);
        inherit(group, "Migrate", [migrate.as_ref()]);
        inherit(group, "ReschedulePolicy", [reschedule.as_ref(), Some(&default_reschedule)]);
        inherit(group, "RestartPolicy", [Some(&default_restart)]);
        complete_group(group);
    }
}

fn complete_group(group: &mut Object) {
    let deprecated = [("MaxClientDisconnect", "LostAfter"), ("StopAfterClientDisconnect", "StopOnClientAfter")];
    let mut disconnect: Object =
        deprecated.iter().filter_map(|(old, new)| Some(((*new).to_owned(), group.get(*old)?.clone()))).collect();
    if group.get("PreventRescheduleOnLost") == Some(&Value::Bool(true)) {
        disconnect.insert("Replace".into(), false.into());
    }
    inherit(group, "Disconnect", [Some(&disconnect.into())]);
    note_explicit_replace(group);

    if let Some(min) = group.get("Scaling").and_then(|scaling| scaling.get("Min")).cloned() {
        group.entry("Count").or_insert(min);
    }
    let restart = group.get("RestartPolicy").cloned();
    for task in children(group, "Tasks") {
        inherit(task, "RestartPolicy", [restart.as_ref()]);
        complete_task(task);
    }
}

/// Sets `ExplicitStagger` in the `Update` of a job or group, if the author of a system job wrote the default `stagger`.
///
/// A job that was read back from an API has that value whether or not its author wrote it, and always has `AutoRevert`
/// beside it. So in JSON, `Stagger` counts as explicit only where there is no `AutoRevert`.
fn note_explicit_stagger(parent: &mut Object, kind: JobKind) {
    let Some(Value::Object(update)) = parent.get_mut("Update") else { return };
    let Some(stagger) = update.get("Stagger") else { return };
    let is_default = Nanos::deserialize(stagger).is_ok_and(|stagger| stagger == Update::default().stagger);
    let is_written = !update.contains_key("AutoRevert") || update.get("ExplicitStagger") == Some(&Value::Bool(true));
    update.insert("ExplicitStagger".into(), (kind == JobKind::System && is_default && is_written).into());
}

/// Sets `ReplaceWriter` if the job's author wrote `replace = true`.
///
/// A job that was read back from an API has `Replace: true` whether or not its author wrote that, and always has
/// `Reconcile` beside it. So in JSON, `Replace` counts as explicit only where there is no `Reconcile`.
fn note_explicit_replace(group: &mut Object) {
    let has_volumes = group.get("Volumes").and_then(Value::as_object).is_some_and(|volumes| !volumes.is_empty());
    let Some(Value::Object(disconnect)) = group.get_mut("Disconnect") else { return };
    let flag = |key| disconnect.get(key).and_then(Value::as_bool);
    let is_explicit = flag("Replace") == Some(true) && !disconnect.contains_key("Reconcile");
    let was_explicit = flag("ReplaceWriter") == Some(true) && flag("Replace") != Some(false);
    disconnect.insert("ReplaceWriter".into(), (has_volumes && (is_explicit || was_explicit)).into());
}

fn complete_task(task: &mut Object) {
    if let Some(Value::Object(resources)) = task.get_mut("Resources")
        && resources.get("Cores").is_some_and(|cores| cores != 0)
    {
        resources.entry("CPU").or_insert(0.into());
    }
    if let Some(Value::Object(logs)) = task.get_mut("LogConfig")
        && let Some(enabled) = logs.get("Enabled").and_then(Value::as_bool)
    {
        logs.entry("Disabled").or_insert((!enabled).into());
    }
}

fn copy_if_unset(object: &mut Object, from: &str, to: &str) {
    if let Some(value) = object.get(from).cloned() {
        object.entry(to).or_insert(value);
    }
}

/// Gives the block at `key` each field that it lacks, from the first of `parents` that has it.
fn inherit<const N: usize>(object: &mut Object, key: &str, parents: [Option<&Value>; N]) {
    if let Value::Object(block) = object.entry(key).or_insert_with(|| json!({})) {
        for (name, value) in parents.into_iter().flatten().filter_map(Value::as_object).flatten() {
            block.entry(name).or_insert_with(|| value.clone());
        }
    }
}

fn children<'a>(object: &'a mut Object, key: &str) -> impl Iterator<Item = &'a mut Object> {
    object.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
}
