//! Describes a deployment's status in plain words.

use std::fmt;

use super::text::{Count, counted};
use crate::deployment::{Deployment, DeploymentFailure, DeploymentPhase, FailureCause, GroupDeployment, Revert};
use crate::job::Nanos;

impl fmt::Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.id.short();
        write!(f, "The rollout of version {} (deployment {id}) ", self.version)?;
        match &self.phase {
            DeploymentPhase::Running if self.is_ready_for_promotion() => {
                write!(f, "has healthy canaries, and waits for `drover deployment promote {id}`.")
            }
            DeploymentPhase::Running if self.awaits_health() => write!(
                f,
                "waits for a user to say whether its new copies are healthy, with PUT /v1/deployment/allocation-health/{}.",
                self.id
            ),
            DeploymentPhase::Running => write!(f, "is under way: {}.", self.progress()),
            DeploymentPhase::Paused => {
                write!(f, "is paused: {}. `drover deployment resume {id}` lets it go on.", self.progress())
            }
            DeploymentPhase::Successful => f.write_str("succeeded."),
            DeploymentPhase::Superseded => f.write_str("was cancelled, since a newer version came."),
            DeploymentPhase::JobStopped => f.write_str("was cancelled, since the job was stopped."),
            DeploymentPhase::Failed(failure) => self.write_failure(failure, f),
        }
    }
}

impl Deployment {
    /// As in `2 of 3 copies healthy`, for each group.
    pub fn progress(&self) -> String {
        let named = |(name, group): (_, &GroupDeployment)| match self.groups.len() {
            1 => group.to_string(),
            _ => format!("{name} has {group}"),
        };
        self.groups.iter().map(named).collect::<Vec<_>>().join("; ")
    }

    fn write_failure(
        &self,
        DeploymentFailure { cause, allocs: copies, revert }: &DeploymentFailure,
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        match cause {
            FailureCause::NoProgress(group) => {
                let deadline = Nanos(self.groups.get(group).map(|group| group.progress_deadline).unwrap_or_default());
                write!(f, "failed: the group {group} gained no healthy copy in its `progress_deadline` of {deadline}.")
            }
            FailureCause::Unhealthy(group) => write!(f, "failed: a copy of the group {group} is unhealthy."),
            FailureCause::ImageRefused(group) => write!(f, "failed: an image of the group {group} cannot be fetched."),
            FailureCause::ByUser => f.write_str("failed: a user marked it so."),
        }?;
        if matches!(cause, FailureCause::NoProgress(group) if self.groups.get(group).is_some_and(|group| group.manual_health))
        {
            f.write_str(" Its `health_check` is `manual`, so only a user can find one healthy.")?;
        }
        if !copies.is_empty() {
            f.write_str(" At that time:")?;
            copies.iter().try_for_each(|alloc| write!(f, "\n  {alloc}"))?;
        }
        match revert {
            Some(Revert::To(version)) => return write!(f, "\nThe job was reverted to version {version}."),
            Some(Revert::SameAs(version)) => {
                write!(f, "\nIt was not reverted, since the latest stable version, {version}, is the same.")?
            }
            Some(Revert::Refused(version)) => write!(
                f,
                "\nIt was not reverted, since the latest stable version, {version}, would now be refused, as when its \
                 namespace no longer allows it. `drover job revert` gives the reason."
            )?,
            Some(Revert::NoStableVersion) => f.write_str("\nIt was not reverted, since no version is stable.")?,
            None => {}
        }
        f.write_str("\nIt replaces no more copies. Submitting the job again tries again.")
    }
}

impl fmt::Display for GroupDeployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (one, many) = if self.is_canarying() { ("canary", "canaries") } else { ("copy", "copies") };
        let healthy = self.healthy.min(self.target());
        write!(f, "{} of {} healthy", Count(healthy), counted(self.target(), one, many))?;
        match self.pending_health() {
            0 => {}
            pending => write!(f, ", {} on trial", Count(pending))?,
        }
        if self.unhealthy > 0 { write!(f, ", {} unhealthy", Count(self.unhealthy)) } else { Ok(()) }
    }
}
