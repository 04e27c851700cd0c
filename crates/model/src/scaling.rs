//! What the servers keep for autoscalers, beside the `scaling` blocks themselves.

use serde::{Deserialize, Serialize};

use crate::job::{Scaling, ScalingKind, Settings};
use crate::{EvalId, Job, PolicyId, Stamp};

/// What one `scaling` block of a job is about: a group's count, or one resource of a task.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub group: String,
    pub task: Option<String>,
    pub kind: ScalingKind,
}

/// The identity of a `scaling` block, which lasts for as long as its target has one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub id: PolicyId,
    pub created: Stamp,
    pub modified: Stamp,
}

/// What a user or an autoscaler asks for, or merely has to say.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ScalingRequest {
    /// `None` changes nothing, and only leaves the event.
    pub count: Option<u32>,
    pub message: String,
    pub is_error: bool,
    pub meta: Settings,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ScalingEvent {
    pub request: ScalingRequest,
    pub previous_count: u32,
    pub eval: Option<EvalId>,
    pub created: Stamp,
}

impl Job {
    pub fn scaling_targets(&self) -> impl Iterator<Item = Target> {
        self.groups.iter().flat_map(|group| {
            let of_tasks =
                group.tasks.iter().flat_map(|task| task.scaling_policies.iter().map(|it| (Some(&task.name), it)));
            let blocks = group.scaling.iter().map(|it| (None, it)).chain(of_tasks);
            blocks.map(|(task, it)| Target { group: group.name.clone(), task: task.cloned(), kind: it.kind })
        })
    }

    pub fn scaling_of(&self, target: &Target) -> Option<&Scaling> {
        let group = self.group(&target.group)?;
        match &target.task {
            Some(task) => group.task(task)?.scaling_policies.iter().find(|it| it.kind == target.kind),
            None => group.scaling.as_ref(),
        }
    }

    /// Gives each `scaling` block without a `min` the group's count, so that scaling up does not raise its floor.
    pub fn fix_scaling_floors(&mut self) {
        for group in &mut self.groups {
            if let Some(scaling) = &mut group.scaling {
                scaling.min.get_or_insert(group.count);
            }
        }
    }

    /// This job with another count for one group. It is not validated.
    pub fn scaled(&self, group: &str, count: u32) -> Self {
        let mut job = self.clone();
        job.groups.iter_mut().filter(|it| it.name == group).for_each(|group| group.count = count);
        job
    }
}
