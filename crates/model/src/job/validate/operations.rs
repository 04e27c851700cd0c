//! `scaling` and `action` blocks.

use super::names::{MAX_PLAIN_NAME_BYTES, clashes, is_plain_name};
use crate::job::problem::Problems;
use crate::job::{FieldPath, Group, Job, Scaling, ScalingKind, Task};

pub(super) fn check(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    if let Some(scaling) = &group.scaling {
        check_scaling(job, group, scaling, path, problems);
    }
    for (path, task) in path.each("Tasks", &group.tasks) {
        check_task_scaling(task, &path, problems);
        check_actions(task, &path, problems);
    }
}

fn check_scaling(job: &Job, group: &Group, scaling: &Scaling, path: &FieldPath, problems: &mut Problems) {
    let at = path.field("Scaling");
    let count = group.count;
    if job.kind.is_system() {
        problems.error(at, format_args!("a {} job runs one copy on each node, so it takes no `scaling`", job.kind));
        return;
    }
    problems.require(scaling.kind == ScalingKind::Horizontal, at.clone(), "a group's `scaling` block takes no label");
    match (scaling.min, scaling.max) {
        (_, None) => {
            problems.error(at, "`scaling` needs a `max`");
        }
        (Some(min), Some(max)) if min > max => {
            problems.error(at.field("Min"), format_args!("`min` ({min}) is above `max` ({max})"));
        }
        (Some(min), _) if count < min => {
            problems.error(
                path.field("Count"),
                format_args!("a count of {count} is below the `min` of {min} in `scaling`"),
            );
        }
        (_, Some(max)) if count > max => {
            problems.error(
                path.field("Count"),
                format_args!("a count of {count} is above the `max` of {max} in `scaling`"),
            );
        }
        _ => {}
    }
}

fn check_task_scaling(task: &Task, path: &FieldPath, problems: &mut Problems) {
    let blocks: Vec<_> = path.each("ScalingPolicies", &task.scaling_policies).collect();
    for (path, scaling) in &blocks {
        let message = "a task's `scaling` block has the label \"cpu\" or \"mem\"";
        problems.require(scaling.kind != ScalingKind::Horizontal, path.clone(), message);
        if let Some((min, max)) = scaling.min.zip(scaling.max).filter(|(min, max)| min > max) {
            problems.error(path.field("Min"), format_args!("`min` ({min}) is above `max` ({max})"));
        }
    }
    for (_, (path, _)) in clashes(&blocks, |(_, scaling)| scaling.kind) {
        problems.error(path.clone(), "the task has a `scaling` block for this resource already");
    }
    if let Some((path, _)) = blocks.first() {
        let message = "a task's `scaling` is only listed for autoscalers: drover takes no sizing recommendations";
        problems.warning(path.clone(), message);
    }
}

fn check_actions(task: &Task, path: &FieldPath, problems: &mut Problems) {
    let actions: Vec<_> = path.each("Actions", &task.actions).collect();
    for (path, action) in &actions {
        problems.require(
            is_plain_name(&action.name),
            path.field("Name"),
            format_args!("the name of an action has up to {MAX_PLAIN_NAME_BYTES} letters, digits, `-` and `_`"),
        );
        problems.require(!action.command.trim().is_empty(), path.field("Command"), "an action needs a `command`");
    }
    for (_, (path, action)) in clashes(&actions, |(_, action)| &action.name) {
        problems.error(path.field("Name"), format_args!("there is already an action named {:?}", action.name));
    }
}
