//! Claims tie an index of a group to its data. A plan creates one, and only a user or a new version ends it.

use std::collections::BTreeSet;
use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::deployment::DeploymentPhase;

use drover_model::alloc::progress::AllocStatus;
use drover_model::plan::Placement;
use drover_model::volume::{Claim, Claimed, Owner, OwnerIndex};
use drover_model::{AllocId, ClaimId, Job, JobKey, NodeId, VolumeId};

use crate::{Change, State, Txn};

impl State {
    pub fn claim(&self, id: ClaimId) -> Option<&Arc<Claim>> {
        self.volumes.claims.get(&id)
    }

    /// The claims whose ids lie in `ids`, in order of id.
    pub fn claims(&self, ids: impl RangeBounds<ClaimId>) -> impl Iterator<Item = &Arc<Claim>> {
        self.volumes.claims.range(ids).map(|(_, claim)| claim)
    }

    pub fn claims_of(&self, owner: &Owner) -> impl Iterator<Item = &Arc<Claim>> + use<'_> {
        self.volumes.claims_by_owner.members(owner).filter_map(|id| self.claim(id))
    }

    pub fn claims_of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Claim>> + use<'_> {
        self.volumes.claims_by_job.members(job).filter_map(|id| self.claim(id))
    }

    pub fn claims_on(&self, volume: VolumeId) -> impl Iterator<Item = &Arc<Claim>> + use<'_> {
        self.volumes.claims_by_volume.members(&volume).filter_map(|id| self.claim(id))
    }

    /// The claims whose data is on `node`, in order of id.
    pub fn claims_on_node(&self, node: NodeId) -> impl Iterator<Item = &Arc<Claim>> + use<'_> {
        let table = &self.volumes;
        let on_volumes = table.by_node.members(&node).flat_map(|volume| table.claims_by_volume.members(&volume));
        let on_disks = self.allocs_on_node(node).flat_map(|alloc| table.claims_by_holder.members(&alloc.id));
        let ids: BTreeSet<_> = on_volumes.chain(on_disks).collect();
        // A disk's holders may be on several nodes, of which only one has the data.
        ids.into_iter().filter_map(|id| self.claim(id)).filter(move |claim| self.node_of_claim(claim) == Some(node))
    }

    /// The claim on a sticky disk whose data `alloc` may have.
    pub fn claim_held_by(&self, alloc: AllocId) -> Option<&Arc<Claim>> {
        self.claim(self.volumes.claims_by_holder.members(&alloc).next()?)
    }

    pub fn owner_of(&self, alloc: &Alloc) -> Owner {
        let is_system = self.version(alloc.revision).is_some_and(|version| version.job.kind.is_system());
        let index = if is_system { OwnerIndex::Node(alloc.node) } else { OwnerIndex::Number(alloc.index) };
        Owner { job: alloc.job.clone(), group: alloc.group.clone(), index }
    }

    /// The claim that ties the allocations of `owner` to one particular volume called `source`.
    pub fn binding_claim(&self, owner: &Owner, source: &str) -> Option<&Arc<Claim>> {
        self.volume_claim(owner, source).filter(|claim| self.is_binding(claim))
    }

    pub(super) fn volume_claim(&self, owner: &Owner, name: &str) -> Option<&Arc<Claim>> {
        self.claims_of(owner).find(|claim| matches!(&claim.data, Claimed::Volume { source, .. } if source == name))
    }

    /// Whether the next allocation must use the claimed volume. If the first one is known not to have started there is
    /// no data to return to, unless the next may run beside it, since both may then start.
    fn is_binding(&self, claim: &Claim) -> bool {
        let may_run_side_by_side = |alloc: &Alloc| {
            let group = self.job(&claim.owner.job).and_then(|record| record.job().group(&claim.owner.group));
            alloc.is_live() && group.is_some_and(|group| group.update.canary > 0 || group.migrate.overlap)
        };
        matches!(claim.data, Claimed::Volume { used: true, .. })
            || self.alloc(claim.alloc).is_none_or(|alloc| may_have_run(alloc) || may_run_side_by_side(alloc))
    }

    /// Whether `placement` gives its allocation every volume that its index has claimed.
    pub(crate) fn honours_claims(&self, job: &Job, placement: &Placement) -> bool {
        let Some(group) = job.group(&placement.group).filter(|group| !group.volumes.is_empty()) else { return true };
        let owner =
            Owner { job: job.key(), group: placement.group.clone(), index: OwnerIndex::Number(placement.index) };
        group.volumes.values().filter(|volume| !volume.disposable).all(|volume| {
            let source = volume.source_of(placement.index);
            let offered = || Some(self.node(placement.node)?.info.volumes.get(&source)?.id(placement.node, &source));
            self.binding_claim(&owner, &source).is_none_or(|claim| claim.volume() == offered())
        })
    }
}

/// Whether any task of `alloc` may have started, whether or not the servers have had a report.
pub(super) fn may_have_run(alloc: &Alloc) -> bool {
    let has_said_no = match alloc.progress.status {
        AllocStatus::Pending => alloc.progress.blocker.is_some() || alloc.is_wholly_parked(),
        AllocStatus::Complete | AllocStatus::Failed => true,
        AllocStatus::Running | AllocStatus::Unknown | AllocStatus::Lost => false,
    };
    alloc.has_started() || !(alloc.awaits_previous || has_said_no)
}

impl Txn<'_> {
    /// Creates or renews the claims of an allocation that has been placed, or updated in place.
    pub(crate) fn claim_volumes(&mut self, alloc: &Alloc) {
        let Some((kind, group)) = self.state.group_of(alloc).filter(|_| !alloc.volumes.is_empty()) else { return };
        let claiming = group.volumes.values().filter(|volume| group.claims(kind, volume));
        let sources: Vec<_> = claiming.map(|volume| volume.source_of(alloc.index)).collect();
        let owner = self.state.owner_of(alloc);
        for source in sources {
            let mut given = alloc.volumes.iter().filter_map(|used| self.state.volume(used.volume));
            let Some(id) = given.find(|volume| volume.name == source).map(|volume| volume.id) else { continue };
            let earlier = self.state.volume_claim(&owner, &source).cloned();
            // A binding claim counts as used from now on, so that it survives whatever happens to this allocation.
            let is_handed_on = |claim: &Arc<Claim>| claim.alloc != alloc.id && self.state.is_binding(claim);
            let was_used = |claim: &Arc<Claim>| matches!(claim.data, Claimed::Volume { used: true, .. });
            let used = alloc.has_started()
                || earlier.as_ref().is_some_and(|earlier| was_used(earlier) || is_handed_on(earlier));
            let claim = self.new_claim(alloc, Claimed::Volume { id, source, used });
            match earlier {
                Some(earlier) => {
                    self.put_claim(Claim { id: earlier.id, created: earlier.created, ..claim });
                    if let Some(volume) = earlier.volume() {
                        self.drop_if_abandoned(volume);
                    }
                }
                None => self.put_claim(claim),
            }
        }
    }

    pub(super) fn new_claim(&self, alloc: &Alloc, data: Claimed) -> Claim {
        let what = match &data {
            Claimed::Volume { source, .. } => ["volume", source],
            Claimed::Disk { .. } => ["disk", ""],
            Claimed::LeftBehind { .. } => ["left behind", ""],
        };
        let id = ClaimId::derived(&[&alloc.id.to_string(), what[0], what[1]]);
        Claim { id, owner: self.state.owner_of(alloc), data, alloc: alloc.id, created: self.now, modified: self.now }
    }

    /// Records the volumes and claims of an allocation that was placed under format 2.
    pub(super) fn adopt(&mut self, alloc: &Alloc) {
        let alloc = Alloc { volumes: self.state.volumes_for(alloc), ..alloc.clone() };
        // Nothing that users or nodes see of the allocation changes, so its `modified` stays.
        self.state.allocs.insert(Arc::new(alloc.clone()));
        let is_owned = self.state.job(&alloc.job).is_some_and(|record| record.owns(&alloc));
        let may_yet_run = !alloc.has_ended();
        if is_owned && (may_yet_run || may_have_run(&alloc)) {
            self.claim_volumes(&alloc);
            self.adopt_disk(&alloc);
        }
    }

    /// Updates the volume claims of `alloc` after it has started or ended.
    pub(crate) fn settle_volume_claims(&mut self, alloc: &Alloc) {
        let owner = self.state.owner_of(alloc);
        let is_unused = |claim: &&Arc<Claim>| matches!(claim.data, Claimed::Volume { used: false, .. });
        for claim in self.state.claims_of(&owner).filter(is_unused).cloned().collect::<Vec<_>>() {
            let uses_volume = alloc.volumes.iter().any(|used| Some(used.volume) == claim.volume());
            let is_own = claim.alloc == alloc.id;
            let may_have_written = if is_own { may_have_run(alloc) } else { alloc.has_started() };
            if uses_volume && may_have_written {
                self.edit_claim(claim.id, |claim| {
                    if let Claimed::Volume { used, .. } = &mut claim.data {
                        *used = true;
                    }
                });
            } else if is_own && alloc.has_ended() {
                self.remove_claim(claim.id);
            }
        }
    }

    /// Ends the claims that a new version has dropped, once that version can no longer be reverted automatically.
    pub(crate) fn end_unwanted_claims(&mut self, key: &JobKey) {
        let Some(record) = self.state.job(key).filter(|record| record.gate.is_none()) else { return };
        let deployment = self.state.deployment_for(record.current.revision());
        let has_yet_to_open = deployment.is_none() && record.unplanned;
        if has_yet_to_open || deployment.is_some_and(|deployment| deployment.phase != DeploymentPhase::Successful) {
            return;
        }
        let job = record.job();
        let is_wanted = |claim: &Claim| {
            let group = job.group(&claim.owner.group);
            matches!(claim.data, Claimed::LeftBehind { .. })
                || group.is_some_and(|group| claim.is_wanted_by(job.kind, group))
        };
        let is_in_use = |claim: &Claim| {
            let alloc = self.state.alloc(claim.alloc);
            alloc.is_some_and(|alloc| alloc.is_live() && alloc.revision != record.current.revision())
        };
        let unwanted = self.state.claims_of_job(key).filter(|claim| !is_wanted(claim) && !is_in_use(claim));
        let unwanted = unwanted.map(|claim| (claim.id, self.state.may_have_been_renamed(claim, job)));
        for (id, is_kept) in unwanted.collect::<Vec<_>>() {
            if is_kept {
                self.edit_claim(id, |claim| claim.data = Claimed::LeftBehind { holders: claim.holders().to_vec() });
            } else {
                self.remove_claim(id);
            }
        }
    }

    pub(crate) fn end_claims_of(&mut self, job: &JobKey) {
        for id in self.state.claims_of_job(job).map(|claim| claim.id).collect::<Vec<_>>() {
            self.remove_claim(id);
        }
    }

    /// Ends a batch job's claims when it is collected. A service keeps its claims for its next start.
    pub(crate) fn end_claims_of_collected(&mut self, job: &JobKey) {
        let is_done = |record: &Arc<crate::JobRecord>| {
            let has_run_to_its_end = record.job().kind.is_batch() && !record.current.stopped;
            has_run_to_its_end || record.current.origin.is_some()
        };
        if self.state.job(job).is_some_and(is_done) {
            self.end_claims_of(job);
        }
    }

    pub(super) fn put_claim(&mut self, claim: Claim) {
        let claim = Arc::new(Claim { modified: self.now, ..claim });
        self.touch_volumes().insert_claim(claim);
    }

    pub(super) fn edit_claim(&mut self, id: ClaimId, edit: impl FnOnce(&mut Claim)) {
        if let Some(claim) = self.state.claim(id) {
            let mut claim = Claim::clone(claim);
            edit(&mut claim);
            self.put_claim(claim);
        }
    }

    pub(crate) fn remove_claim(&mut self, id: ClaimId) {
        let Some(claim) = self.touch_volumes().take_claim(id) else { return };
        let node = self.state.node_of_claim(&claim);
        if let Some(volume) = claim.volume() {
            self.drop_if_abandoned(volume);
        }
        if let Some(node) = node {
            self.advance_drain(node);
        }
    }

    pub(crate) fn replan_claimants_on(&mut self, node: NodeId) {
        let here = self.state.claims_on_node(node);
        for job in here.map(|claim| claim.owner.job.clone()).collect::<BTreeSet<_>>() {
            self.replan(&job);
        }
    }

    /// Has `job` planned again, because the location of its data has changed.
    pub(super) fn replan(&mut self, job: &JobKey) {
        if self.state.job(job).is_some_and(|record| !record.current.stopped) {
            self.mark_unplanned(job);
            self.changes.push(Change::Job(job.clone()));
        }
    }
}
