//! Removes from a reason what its reader has no access to: names in other namespaces, and node attributes.
//!
//! Reasons are computed and stored once for all readers, so they are redacted when shown. Counts are kept.

use super::{
    AllocCondition, AllocWhy, Condition, DrainWait, FilterStep, GroupWhy, Hint, NearMiss, Obstacle, Remedy,
    Requirement, UnmetCondition, Unplaced, Why,
};
use crate::acl::{Capability, Resource};
use crate::deployment::{Deployment, DeploymentPhase};
use crate::volume::VolumeMismatch;
use crate::{JobKey, Viewer};

/// Removes what `viewer` may not see.
pub trait Redact {
    fn redact(&mut self, viewer: &dyn Viewer);

    #[must_use]
    fn redacted(mut self, viewer: &dyn Viewer) -> Self
    where
        Self: Sized,
    {
        self.redact(viewer);
        self
    }
}

impl<T: Redact> Redact for Vec<T> {
    fn redact(&mut self, viewer: &dyn Viewer) {
        for item in self {
            item.redact(viewer);
        }
    }
}

impl<T: Redact> Redact for Option<T> {
    fn redact(&mut self, viewer: &dyn Viewer) {
        if let Some(item) = self {
            item.redact(viewer);
        }
    }
}

impl Redact for Why {
    fn redact(&mut self, viewer: &dyn Viewer) {
        let Self { job: _, fault: _, obstacle, violation: _, groups, rollout } = self;
        groups.redact(viewer);
        if let Some(rollout) = rollout {
            rollout.redact(viewer);
        }
        match obstacle {
            Some(Obstacle::After(chain)) => chain.root.redact(viewer),
            Some(Obstacle::Parent(parent)) => parent.run.redact(viewer),
            _ => {}
        }
    }
}

impl Redact for GroupWhy {
    fn redact(&mut self, viewer: &dyn Viewer) {
        self.unplaced.redact(viewer);
        self.rules.redact(viewer);
        self.allocs.redact(viewer);
        self.node.redact(viewer);
    }
}

impl Redact for Deployment {
    fn redact(&mut self, viewer: &dyn Viewer) {
        if let DeploymentPhase::Failed(failure) = &mut self.phase {
            failure.allocs.redact(viewer);
        }
    }
}

impl Redact for DrainWait {
    fn redact(&mut self, viewer: &dyn Viewer) {
        self.unplaced.redact(viewer);
    }
}

impl Redact for AllocWhy {
    fn redact(&mut self, viewer: &dyn Viewer) {
        match &mut self.condition {
            AllocCondition::Misplaced { broken, .. } => broken.redact(viewer),
            AllocCondition::Running { preferred } if !viewer.reads_nodes() => {
                // A spread is followed by its value on this node, in brackets.
                for spread in preferred.iter_mut().filter(|text| text.starts_with(AllocCondition::SPREAD)) {
                    spread.truncate(spread.find(" (").unwrap_or(spread.len()));
                }
            }
            _ => {}
        }
    }
}

impl Redact for Unplaced {
    fn redact(&mut self, viewer: &dyn Viewer) {
        self.filters.redact(viewer);
        self.nearest.redact(viewer);
        for remedy in &mut self.remedies {
            if let Remedy::Without { condition, .. } = remedy {
                condition.redact(viewer);
            }
        }
    }
}

impl Redact for FilterStep {
    fn redact(&mut self, viewer: &dyn Viewer) {
        let Self { condition, ruled_out: _, found, unknown_keys, hint } = self;
        condition.redact(viewer);
        if !viewer.reads_nodes() {
            *found = None;
            hint.take_if(|hint| matches!(hint, Hint::Misspelt { .. }));
            for key in unknown_keys {
                key.suggestion = None;
            }
        }
    }
}

impl Redact for NearMiss {
    fn redact(&mut self, viewer: &dyn Viewer) {
        self.unmet.redact(viewer);
    }
}

impl Redact for UnmetCondition {
    fn redact(&mut self, viewer: &dyn Viewer) {
        use Requirement::{Cores, Cpu, Disk, Memory, Port, Privilege, Volume};
        self.condition.redact(viewer);
        let Some(has) = &mut self.has else { return };
        match self.condition.requirement {
            Volume(_) if !viewer.is_management() && *has == VolumeMismatch::Foreign.to_string() => {
                *has = VolumeMismatch::Absent.to_string();
            }
            _ if viewer.reads_nodes() => {}
            // The network's name may have been filled in from the node's meta.
            Port { .. } if has.starts_with(Self::NO_HOST_NETWORK) => *has = "no such host network".into(),
            Cpu(_) | Cores(_) | Memory(_) | Disk(_) | Port { .. } | Volume(_) | Privilege { .. } => {}
            _ => self.has = None,
        }
    }
}

impl Redact for Condition {
    fn redact(&mut self, viewer: &dyn Viewer) {
        let is_hidden = |job: &JobKey| {
            let may = |capability| viewer.may(capability, &Resource::Namespace, &job.namespace);
            !may(Capability::ListJobs) && !may(Capability::ReadJob)
        };
        let text = match &self.requirement {
            Requirement::NotReservedFor(job) if is_hidden(job) => {
                "room kept for a job of another namespace, which has waited longer"
            }
            Requirement::AvoidedBy(job) if is_hidden(job) => "the away_from rule of a job of another namespace",
            _ => return,
        };
        // Use the free-text variant, which the command line of every release can show.
        self.requirement = Requirement::Constraint(text.into());
    }
}
