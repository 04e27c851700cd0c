//! What an edit changes, in the form of Nomad's plans, and whether running allocations survive it.

mod fields;
mod pairs;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use self::fields::Changes;
pub(super) use self::pairs::origins;
use super::schema::Spec;
use super::{Group, Job, Task};

/// What an edit means for the running allocations of a group, ordered by severity.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Change {
    #[default]
    None,
    /// The allocations keep running, if their nodes still match.
    InPlace,
    /// Nomad's destructive update.
    Replace,
}

/// Nomad's `DiffType`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DiffKind {
    None,
    Added,
    Deleted,
    Edited,
}

/// The note that `job plan` prints beside a change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Annotation {
    #[serde(rename = "forces create")]
    Create,
    #[serde(rename = "forces destroy")]
    Destroy,
    #[serde(rename = "forces in-place update")]
    InPlace,
    #[serde(rename = "forces create/destroy update")]
    Replace,
}

/// The differences between two versions of a job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobDiff {
    #[serde(rename = "Type")]
    pub kind: DiffKind,
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(deserialize_with = "or_empty")]
    pub fields: Vec<FieldDiff>,
    #[serde(deserialize_with = "or_empty")]
    pub objects: Vec<ObjectDiff>,
    /// Every group of either version, changed or not.
    #[serde(rename = "TaskGroups", deserialize_with = "or_empty")]
    pub groups: Vec<GroupDiff>,
}

/// The differences in one group and its tasks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct GroupDiff {
    #[serde(flatten)]
    pub own: ObjectDiff,
    #[serde(deserialize_with = "or_empty")]
    pub tasks: Vec<TaskDiff>,
    /// How many allocations get each kind of update. [`diff`] leaves this empty, for the caller to fill in from a plan.
    #[serde(deserialize_with = "or_empty")]
    pub updates: BTreeMap<String, u64>,
}

/// The differences in one task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct TaskDiff {
    #[serde(flatten)]
    pub own: ObjectDiff,
    #[serde(deserialize_with = "or_empty")]
    pub annotations: Vec<Annotation>,
}

/// The differences in one block.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ObjectDiff {
    #[serde(rename = "Type")]
    pub kind: DiffKind,
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub fields: Vec<FieldDiff>,
    #[serde(deserialize_with = "or_empty")]
    pub objects: Vec<ObjectDiff>,
}

/// One field's old and new value. A side that does not exist is empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FieldDiff {
    #[serde(rename = "Type")]
    pub kind: DiffKind,
    pub name: String,
    pub old: String,
    pub new: String,
    #[serde(deserialize_with = "or_empty")]
    pub annotations: Vec<Annotation>,
}

/// Go writes an empty list or map as `null`.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// What differs between two versions of a job. Texts are shown as written, before `${...}` is filled in.
pub fn diff(old: Option<&Job>, new: &Job) -> JobDiff {
    let own = job_changes(old, new);
    let old_groups = old.map_or(&[][..], |old| &old.groups);
    let groups: Vec<_> = pairs::by_key(old_groups, &new.groups, |group| group.name.as_str())
        .map(|(old, new)| group_diff(old, new).0)
        .collect();
    let edited = own.change > Change::None || groups.iter().any(|group| group.own.kind != DiffKind::None);
    let kind = DiffKind::of(old.is_some(), true, edited);
    JobDiff { kind, id: new.id.clone(), fields: own.fields, objects: own.objects, groups }
}

/// What going from `old` to `new` means for the allocations of one group. This computes a diff, so call it once for
/// a group and not for each allocation.
pub fn change(old: &Job, new: &Job, group: &str) -> Change {
    let of_group = match (old.group(group), new.group(group)) {
        (Some(old), Some(new)) if old == new => Change::None,
        (Some(old), Some(new)) => group_diff(Some(old), Some(new)).1.max(Change::InPlace),
        _ => Change::Replace,
    };
    of_group.max(job_changes(Some(old), new).change)
}

fn job_changes(old: Option<&Job>, new: &Job) -> Changes {
    let mut changes = Changes::new(old.is_some());
    for field in Job::SHAPE.fields().iter().filter(|field| !field.label && field.json != "TaskGroups") {
        changes.field(field, &old.map_or(Value::Null, |old| old.field_json(field.json)), &new.field_json(field.json));
    }
    changes
}

fn group_diff(old: Option<&Group>, new: Option<&Group>) -> (GroupDiff, Change) {
    let mut changes = Changes::new(old.is_some() && new.is_some());
    let old_json = json!(old);
    let new_json = json!(new);
    changes.block(Group::SHAPE.fields().iter().filter(|field| field.json != "Tasks"), &old_json, &new_json);
    if let (Some(old), Some(new), Some(count)) =
        (old, new, changes.fields.iter_mut().find(|field| field.name == "Count"))
    {
        count.annotations = vec![if new.count > old.count { Annotation::Create } else { Annotation::Destroy }];
    }

    let [old_tasks, new_tasks] = [old, new].map(|group| group.map_or(&[][..], |group| &group.tasks));
    let mut tasks = Vec::new();
    for (old, new) in pairs::by_key(old_tasks, new_tasks, |task| task.name.as_str()).filter(|(old, new)| old != new) {
        let (task, change) = task_diff(old, new);
        if task.own.kind != DiffKind::None {
            changes.change = changes.change.max(change);
            tasks.push(task);
        }
    }
    let change = changes.change;
    let name = new.or(old).map_or("", |group| &group.name);
    (
        GroupDiff { own: changes.into_object(name, old.is_some(), new.is_some()), tasks, updates: BTreeMap::new() },
        change,
    )
}

fn task_diff(old: Option<&Task>, new: Option<&Task>) -> (TaskDiff, Change) {
    let mut changes = Changes::new(old.is_some() && new.is_some());
    changes.block(Task::SHAPE.fields(), &json!(old), &json!(new));
    let (annotation, change) = match (old, new, changes.change) {
        (None, _, _) => (Annotation::Create, Change::Replace),
        (_, None, _) => (Annotation::Destroy, Change::Replace),
        (_, _, Change::Replace) => (Annotation::Replace, Change::Replace),
        _ => (Annotation::InPlace, Change::InPlace),
    };
    let name = new.or(old).map_or("", |task| &task.name);
    (TaskDiff { own: changes.into_object(name, old.is_some(), new.is_some()), annotations: vec![annotation] }, change)
}

impl DiffKind {
    fn of(in_old: bool, in_new: bool, edited: bool) -> Self {
        match (in_old, in_new, edited) {
            (false, _, _) => Self::Added,
            (_, false, _) => Self::Deleted,
            (_, _, true) => Self::Edited,
            _ => Self::None,
        }
    }
}

#[cfg(test)]
mod tests;
