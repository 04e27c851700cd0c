//! What the servers keep for autoscalers, beside the `scaling` blocks themselves.

use serde::{Deserialize, Serialize};

use crate::job::Settings;
use crate::{EvalId, Job, PolicyId, Stamp};

/// The identity of one group's `scaling` block, which lasts for as long as the group has one.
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
