//! Which of a group's indexes one reconciler covers, and which version they should run.
//!
//! Usually that is all of them, and the current version. While a rollout is held (by canaries, a pause or a failure)
//! the group is reconciled in two partitions, so that the indexes which the rollout has not reached are rescheduled,
//! migrated and replaced in the version that they ran before.

use drover_model::alloc::Alloc;
use drover_model::deployment::{DeploymentPhase, GroupDeployment, PlacementKind};
use drover_model::job::Group;
use drover_model::version::JobVersion;

use super::{AllocChain, JobContext};

#[derive(Clone, Copy)]
pub(crate) struct GroupScope<'a> {
    pub(crate) version: &'a JobVersion,
    /// The group's position in that version.
    pub(crate) position: usize,
    pub(crate) count: u32,
    pub(crate) partition: Partition,
    pub(crate) placement_kind: PlacementKind,
    /// How many more allocations of a system job may be turned into canaries.
    pub(crate) updates_max: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Partition {
    All,
    /// The indexes that a held rollout has reached.
    Reached,
    /// The other indexes. One with no allocation at all belongs here if it is below `fills`.
    Established {
        fills: u32,
    },
    /// A service's canaries, which are indexed separately from its other allocations.
    Canaries,
}

impl<'a> GroupScope<'a> {
    /// The partitions of the current version's group at `position`, the established one first.
    pub(super) fn all_of(ctx: &JobContext<'a>, position: usize) -> Vec<Self> {
        let version = ctx.version().unwrap_or(&ctx.record.current);
        let group = &ctx.groups()[position];
        let count = group.count;
        let updates_max = usize::MAX;
        let whole = Self {
            version,
            position,
            count,
            partition: Partition::All,
            placement_kind: PlacementKind::Current,
            updates_max,
        };
        if ctx.record.gate.is_some() {
            return vec![whole.behind_gate(ctx)];
        }
        let held = ctx.deployment().and_then(|deployment| {
            let rollout = deployment.groups.get(group.name.as_str())?;
            Some((&deployment.phase, rollout, whole.established(ctx, rollout)?))
        });
        let Some((phase, rollout, established)) = held else { return vec![whole] };
        let is_system = version.job.kind.is_system();
        let is_canarying = rollout.is_canarying();
        let placement_kind = if is_canarying { PlacementKind::Canary } else { PlacementKind::Current };
        let updates_max = (rollout.desired_canaries as usize).saturating_sub(canaries(ctx, group));
        match phase {
            DeploymentPhase::Failed(_) if is_canarying && !is_system => vec![established],
            _ if is_canarying && !is_system => {
                vec![
                    established,
                    Self { count: rollout.desired_canaries, partition: Partition::Canaries, placement_kind, ..whole },
                ]
            }
            DeploymentPhase::Running if is_canarying && updates_max > 0 => {
                vec![Self { placement_kind, updates_max, ..whole }]
            }
            DeploymentPhase::Running | DeploymentPhase::Successful if !is_canarying => vec![whole],
            _ => vec![established, Self { partition: Partition::Reached, placement_kind, ..whole }],
        }
    }

    /// The scope while a newer version is held at a gate: the group stays as it is, and any rollout goes no further.
    fn behind_gate(self, ctx: &JobContext<'a>) -> Self {
        let unfinished = ctx
            .state
            .deployment_for(self.version.revision())
            .filter(|deployment| deployment.phase != DeploymentPhase::Successful);
        let earlier =
            unfinished.and_then(|deployment| self.established(ctx, deployment.groups.get(self.group().name.as_str())?));
        let scope =
            earlier.unwrap_or(Self { placement_kind: PlacementKind::PreviousVersion(self.version.revision()), ..self });
        Self { partition: Partition::Established { fills: self.count }, ..scope }
    }

    fn established(self, ctx: &JobContext<'a>, rollout: &GroupDeployment) -> Option<Self> {
        let version = &**ctx.state.version(rollout.previous_revision?)?;
        let position = version.job.groups.iter().position(|old| old.name == self.group().name)?;
        // An unproven version does not spread to new nodes, and does not grow a service before it is promoted.
        let fills = version.job.kind.is_system() || rollout.is_canarying();
        let partition = Partition::Established { fills: if fills { version.job.groups[position].count } else { 0 } };
        Some(Self {
            version,
            position,
            partition,
            placement_kind: PlacementKind::PreviousVersion(version.revision()),
            ..self
        })
    }

    pub(crate) fn group(&self) -> &'a Group {
        &self.version.job.groups[self.position]
    }

    pub(crate) fn is_established(&self) -> bool {
        matches!(self.partition, Partition::Established { .. })
    }

    /// Whether `alloc` can belong to this scope.
    pub(super) fn admits(&self, alloc: &Alloc) -> bool {
        self.version.job.kind.is_system() || alloc.is_canary() == (self.partition == Partition::Canaries)
    }

    pub(super) fn covers(&self, ctx: &JobContext, chain: &AllocChain) -> bool {
        let is_reached = chain.latest.map(|latest| latest.revision == ctx.record.current.revision());
        match self.partition {
            Partition::All | Partition::Canaries => true,
            Partition::Reached => is_reached.unwrap_or(!self.version.job.kind.is_system()),
            // Batch work of an earlier version may finish, but is not started.
            Partition::Established { .. } if self.version.job.kind.is_batch() => {
                chain.latest.is_some_and(Alloc::is_live)
            }
            Partition::Established { fills } => is_reached.map_or(chain.index < fills, |is_reached| !is_reached),
        }
    }
}

/// How many of a group's allocations have been made canaries of the current version, whatever their status now.
fn canaries(ctx: &JobContext, group: &Group) -> usize {
    let counts = |alloc: &&&Alloc| {
        alloc.is_canary()
            && alloc.revision == ctx.record.current.revision()
            && alloc.next.is_none()
            && alloc.stop.is_none()
    };
    ctx.allocs_of(group).iter().filter(counts).count()
}
