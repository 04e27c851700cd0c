//! What the servers keep for autoscalers, beside the `scaling` blocks themselves.

use serde::{Deserialize, Serialize};

use crate::job::{Scaling, ScalingKind, Settings};
use crate::{EvalId, Job, PolicyId, Stamp};

/// What one `scaling` block of a job scales: a group's count, or one resource of a task.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub group: String,
    pub task: Option<String>,
    pub kind: ScalingKind,
}

/// The id and history of a `scaling` block, which last for as long as its target has one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub id: PolicyId,
    pub created: Stamp,
    pub modified: Stamp,
}

/// A request to scale a group, from a user or an autoscaler.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ScalingRequest {
    /// The new count. With `None`, nothing changes and only the event is recorded.
    pub count: Option<u32>,
    pub message: String,
    pub is_error: bool,
    pub meta: Settings,
}

/// The record of one [`ScalingRequest`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ScalingEvent {
    pub request: ScalingRequest,
    pub previous_count: u32,
    pub eval: Option<EvalId>,
    pub created: Stamp,
}

impl Job {
    /// The target of each `scaling` block.
    pub fn scaling_targets(&self) -> impl Iterator<Item = Target> {
        self.groups.iter().flat_map(|group| {
            let of_tasks = group
                .tasks
                .iter()
                .flat_map(|task| task.scaling_policies.iter().map(|scaling| (Some(&task.name), scaling)));
            let blocks = group.scaling.iter().map(|scaling| (None, scaling)).chain(of_tasks);
            blocks.map(|(task, scaling)| Target { group: group.name.clone(), task: task.cloned(), kind: scaling.kind })
        })
    }

    /// The `scaling` block for `target`.
    pub fn scaling_of(&self, target: &Target) -> Option<&Scaling> {
        let group = self.group(&target.group)?;
        match &target.task {
            Some(task) => group.task(task)?.scaling_policies.iter().find(|scaling| scaling.kind == target.kind),
            None => group.scaling.as_ref(),
        }
    }

    /// Sets each missing `min` to the group's count, so that scaling up does not raise the minimum with it.
    pub fn fix_scaling_floors(&mut self) {
        for group in &mut self.groups {
            if let Some(scaling) = &mut group.scaling {
                scaling.min.get_or_insert(group.count);
            }
        }
    }

    /// This job with another count for one group. The result is not validated.
    pub fn scaled(&self, group_name: &str, count: u32) -> Self {
        let mut job = self.clone();
        for group in job.groups.iter_mut().filter(|group| group.name == group_name) {
            group.count = count;
        }
        job
    }
}
