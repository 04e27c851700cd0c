//! Which of a group's copies one survey covers, and which version they are held against.
//!
//! Most of the time that is all of them, and the current version. While a rollout is held (by canaries, a pause or a
//! failure) the group is surveyed in two parts, so that the copies which it has not reached fail, move and come back in
//! the version that they ran before.

use drover_model::alloc::Alloc;
use drover_model::deployment::{DeploymentPhase, GroupDeployment, PlacementKind};
use drover_model::job::Group;
use drover_model::version::JobVersion;

use super::{Lineage, Subject};

#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub(crate) version: &'a JobVersion,
    /// The group's position in that version.
    pub(crate) position: usize,
    pub(crate) count: u32,
    pub(crate) share: Share,
    pub(crate) cast: PlacementKind,
    /// How many more copies a system job may turn into canaries.
    pub(crate) updates_max: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Share {
    All,
    /// The copies that a held rollout has reached.
    Reached,
    /// The others. Of the copies that have no allocation at all, those below `fills` are among them.
    Established {
        fills: u32,
    },
    /// A service's canaries, which are numbered apart from its copies.
    Canaries,
}

impl<'a> Scope<'a> {
    /// The parts of the current version's group at `position`, the established one first.
    pub(super) fn all_of(subject: &Subject<'a>, position: usize) -> Vec<Self> {
        let (version, group) = (subject.version().unwrap_or(&subject.record.current), &subject.groups()[position]);
        let (count, updates_max) = (group.count, usize::MAX);
        let whole = Self { version, position, count, share: Share::All, cast: PlacementKind::Current, updates_max };
        if subject.record.gate.is_some() {
            return vec![whole.behind_gate(subject)];
        }
        let held = subject.deployment().and_then(|deployment| {
            let rollout = deployment.groups.get(group.name.as_str())?;
            Some((&deployment.phase, rollout, whole.established(subject, rollout)?))
        });
        let Some((phase, rollout, established)) = held else { return vec![whole] };
        let (is_system, is_canarying) = (version.job.kind.is_system(), rollout.is_canarying());
        let cast = if is_canarying { PlacementKind::Canary } else { PlacementKind::Current };
        let updates_max = (rollout.wanted_canaries as usize).saturating_sub(canaries(subject, group));
        match phase {
            DeploymentPhase::Failed(_) if is_canarying && !is_system => vec![established],
            _ if is_canarying && !is_system => {
                vec![established, Self { count: rollout.wanted_canaries, share: Share::Canaries, cast, ..whole }]
            }
            DeploymentPhase::Running if is_canarying && updates_max > 0 => vec![Self { cast, updates_max, ..whole }],
            DeploymentPhase::Running | DeploymentPhase::Successful if !is_canarying => vec![whole],
            _ => vec![established, Self { share: Share::Reached, cast, ..whole }],
        }
    }

    /// While a newer version waits at a gate, the group goes on as it was. A rollout that was under way goes no further.
    fn behind_gate(self, subject: &Subject<'a>) -> Self {
        let unfinished =
            subject.state.deployment_for(self.version.revision()).filter(|it| it.phase != DeploymentPhase::Successful);
        let earlier = unfinished.and_then(|it| self.established(subject, it.groups.get(self.group().name.as_str())?));
        let scope = earlier.unwrap_or(Self { cast: PlacementKind::Established(self.version.revision()), ..self });
        Self { share: Share::Established { fills: self.count }, ..scope }
    }

    fn established(self, subject: &Subject<'a>, rollout: &GroupDeployment) -> Option<Self> {
        let version = &**subject.state.version(rollout.established?)?;
        let position = version.job.groups.iter().position(|old| old.name == self.group().name)?;
        // A version that is not yet trusted does not spread to new nodes, nor does it grow a service before its promotion.
        let fills = version.job.kind.is_system() || rollout.is_canarying();
        let share = Share::Established { fills: if fills { version.job.groups[position].count } else { 0 } };
        Some(Self { version, position, share, cast: PlacementKind::Established(version.revision()), ..self })
    }

    pub(crate) fn group(&self) -> &'a Group {
        &self.version.job.groups[self.position]
    }

    pub(crate) fn is_established(&self) -> bool {
        matches!(self.share, Share::Established { .. })
    }

    /// Whether `alloc` can belong to any of its copies.
    pub(super) fn admits(&self, alloc: &Alloc) -> bool {
        self.version.job.kind.is_system() || alloc.is_canary() == (self.share == Share::Canaries)
    }

    pub(super) fn covers(&self, subject: &Subject, lineage: &Lineage) -> bool {
        let is_reached = lineage.head.map(|head| head.revision == subject.record.current.revision());
        match self.share {
            Share::All | Share::Canaries => true,
            Share::Reached => is_reached.unwrap_or(!self.version.job.kind.is_system()),
            // Batch work of an earlier version may finish, but is not worth starting.
            Share::Established { .. } if self.version.job.kind.is_batch() => lineage.head.is_some_and(Alloc::is_live),
            Share::Established { fills } => is_reached.map_or(lineage.number < fills, |is_reached| !is_reached),
        }
    }
}

/// How many of a group's copies have been made canaries of the current version, whatever has become of them since.
fn canaries(subject: &Subject, group: &Group) -> usize {
    let counts = |alloc: &&&Alloc| {
        alloc.is_canary()
            && alloc.revision == subject.record.current.revision()
            && alloc.next.is_none()
            && alloc.stop.is_none()
    };
    subject.allocs_of(group).iter().filter(counts).count()
}
