//! Decides which group takes over a claim when a new version renames a group, or moves a `volume` block to another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::job::Group;
use drover_model::volume::{Claim, Claimed, Owner};
use drover_model::{ClaimId, Job};

use super::VolumeRejection;
use crate::{State, Txn};

/// How much a group has in common with the one that made a claim.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Similarity {
    SameTasks,
    SameTaskName,
    /// Enough only for a volume, which a group asks for by name.
    None,
}

/// An index that lacks a claim, with the volume's source, or `None` for its sticky disk.
type OpenClaim<'a> = (Owner, Option<&'a str>);

#[derive(Default)]
struct Successors {
    owners: Vec<(ClaimId, Owner)>,
    /// A group whose data has more than one equally good successor.
    unclear: Option<Arc<str>>,
}

fn similarity(earlier: Option<&Group>, group: &Group) -> Similarity {
    match earlier {
        Some(earlier) if earlier.tasks == group.tasks => Similarity::SameTasks,
        Some(earlier) if earlier.tasks.iter().any(|task| group.task(&task.name).is_some()) => Similarity::SameTaskName,
        _ => Similarity::None,
    }
}

impl State {
    /// Rejects a new version under which a group might start on another group's data.
    pub(crate) fn check_renames(&self, job: &Job) -> Result<(), VolumeRejection> {
        let old = self.job(&job.key()).map(|record| &**record.job());
        self.successors(job, old).unclear.map_or(Ok(()), |group| Err(VolumeRejection::UnclearRename(group.to_string())))
    }

    /// Whether `claim` is on the disk of a group that `job` has removed while adding a group with a sticky disk.
    pub(super) fn may_have_been_renamed(&self, claim: &Claim, job: &Job) -> bool {
        let Some(earlier) = self.last_user_of(claim).and_then(|alloc| self.version(alloc.revision)) else {
            return false;
        };
        let is_new = |group: &Group| group.ephemeral_disk.is_kept() && earlier.job.group(&group.name).is_none();
        job.group(&claim.owner.group).is_none() && job.groups.iter().any(is_new)
    }

    /// Pairs the claims that `job` drops with the groups that newly ask for such data, the most similar first.
    fn successors(&self, job: &Job, old: Option<&Job>) -> Successors {
        let is_dropped = |claim: &&Claim| match job.group(&claim.owner.group) {
            Some(group) => claim.volume().is_some() && !claim.is_wanted_by(job.kind, group),
            None => !matches!(claim.data, Claimed::LeftBehind { .. }),
        };
        let mut pending: Vec<_> = self.claims_of_job(&job.key()).map(|claim| &**claim).filter(is_dropped).collect();
        let mut found = Successors::default();
        let mut filled = BTreeSet::new();
        for wanted in [Similarity::SameTasks, Similarity::SameTaskName, Similarity::None] {
            let mut contenders: BTreeMap<OpenClaim, Vec<&Claim>> = BTreeMap::new();
            let mut decided = BTreeSet::new();
            for &claim in &pending {
                let mut open =
                    self.open_claims(claim, (job, old), wanted).filter(|open_claim| !filled.contains(open_claim));
                let Some(first) = open.next() else { continue };
                decided.insert(claim.id);
                if claim.volume().is_none() && open.next().is_some() {
                    found.unclear = Some(claim.owner.group.clone());
                } else {
                    contenders.entry(first).or_default().push(claim);
                }
            }
            for (open_claim, claims) in contenders {
                let first = claims[0];
                if claims[1..].iter().all(|other| other.volume().is_some() && other.volume() == first.volume()) {
                    found.owners.push((first.id, open_claim.0.clone()));
                    filled.insert(open_claim);
                    // The other claims are on the same volume, and may each find another group.
                    for other in &claims[1..] {
                        decided.remove(&other.id);
                    }
                } else {
                    found.unclear = Some(first.owner.group.clone());
                }
            }
            pending.retain(|claim| !decided.contains(&claim.id));
        }
        found
    }

    fn open_claims<'a>(
        &'a self,
        claim: &'a Claim,
        (job, old): (&'a Job, Option<&'a Job>),
        wanted: Similarity,
    ) -> impl Iterator<Item = OpenClaim<'a>> {
        let last_run = || Some(self.group_of(self.alloc(claim.alloc)?)?.1);
        let earlier = old.and_then(|old| old.group(&claim.owner.group)).or_else(last_run);
        let source = match &claim.data {
            Claimed::Volume { source, .. } => Some(source.as_str()),
            Claimed::Disk { .. } | Claimed::LeftBehind { .. } => None,
        };
        let takes_over = move |group: &&Group| {
            // A volume is asked for by name, but only a new group can be meant to take over a disk.
            let before = old.and_then(|old| old.group(&group.name));
            let is_new = before.is_none_or(|before| source.is_some() && !claim.is_wanted_by(job.kind, before));
            is_new && claim.is_wanted_by(job.kind, group) && similarity(earlier, group) == wanted
        };
        let new_owners =
            job.groups.iter().filter(move |_| source.is_some() || wanted != Similarity::None).filter(takes_over);
        let owners = new_owners.map(|group| Owner { group: group.name.as_str().into(), ..claim.owner.clone() });
        let lacks_claim = move |owner: &Owner| match source {
            Some(source) => self.volume_claim(owner, source).is_none(),
            None => self.disk_claim(owner).is_none(),
        };
        owners.filter(lacks_claim).map(move |owner| (owner, source))
    }
}

impl Txn<'_> {
    pub(crate) fn follow_renamed_groups(&mut self, job: &Job, old: Option<&Job>) {
        for claim in self.state.claims_of_job(&job.key()).cloned().collect::<Vec<_>>() {
            let Claimed::LeftBehind { holders } = &claim.data else { continue };
            let is_back = old.is_some_and(|old| old.group(&claim.owner.group).is_none())
                && job.group(&claim.owner.group).is_some_and(|group| group.ephemeral_disk.is_kept());
            if is_back && self.state.disk_claim(&claim.owner).is_none() {
                self.edit_claim(claim.id, |claim| claim.data = Claimed::Disk { holders: holders.clone() });
            }
        }
        for (id, owner) in self.state.successors(job, old).owners {
            self.edit_claim(id, |claim| claim.owner = owner);
        }
    }
}
