//! A record for each volume that nodes describe, and who uses it.

use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::job::{Group, JobKind};
use drover_model::node::NodeInfo;
use drover_model::volume::{AccessMode, Backing, Claimed, HostVolume, Sharing, VolumeRecord, VolumeStatus, VolumeUse};
use drover_model::{Format, NodeId, VolumeId};

use crate::{Change, State, Txn};

impl State {
    pub fn volume(&self, id: VolumeId) -> Option<&Arc<VolumeRecord>> {
        self.volumes.records.get(&id)
    }

    /// The volumes whose ids lie in `ids`, in order of id.
    pub fn volumes(&self, ids: impl RangeBounds<VolumeId>) -> impl Iterator<Item = &Arc<VolumeRecord>> {
        self.volumes.records.range(ids).map(|(_, record)| record)
    }

    pub fn volumes_named(&self, name: &str) -> impl Iterator<Item = &Arc<VolumeRecord>> + use<'_> {
        self.volumes.by_name.members(&name.to_owned()).filter_map(|id| self.volume(id))
    }

    /// The volumes on which the leader has work to do.
    pub fn busy_volumes(&self) -> impl Iterator<Item = &Arc<VolumeRecord>> {
        self.volumes.busy.iter().filter_map(|&id| self.volume(id))
    }

    /// The nodes that offer a volume, whether they are up or not.
    pub fn nodes_offering(&self, id: VolumeId) -> impl Iterator<Item = NodeId> + use<'_> {
        self.volumes.offers.members(&id)
    }

    /// The allocations that were given a volume and have not been collected.
    pub fn allocs_using(&self, id: VolumeId) -> impl Iterator<Item = &Arc<Alloc>> {
        self.exclusive_writers(id).chain(self.allocs.by_volume.members(&(id, false)).filter_map(|id| self.alloc(id)))
    }

    /// Those of them that write in a single-writer mode.
    pub fn exclusive_writers(&self, id: VolumeId) -> impl Iterator<Item = &Arc<Alloc>> {
        self.allocs.by_volume.members(&(id, true)).filter_map(|id| self.alloc(id))
    }

    /// The kind of job and the group that `alloc` runs.
    pub fn group_of(&self, alloc: &Alloc) -> Option<(JobKind, &Group)> {
        let job = &self.version(alloc.revision)?.job;
        Some((job.kind, job.group(&alloc.group)?))
    }

    /// The volumes that `alloc` gets on its node.
    pub(crate) fn volumes_for(&self, alloc: &Alloc) -> Box<[VolumeUse]> {
        let (Some((_, group)), Some(node)) = (self.group_of(alloc), self.node(alloc.node)) else {
            return Box::default();
        };
        let given = |volume: &drover_model::job::Volume| {
            let source = volume.source_of(alloc.index);
            let writes = group.writes(volume);
            let exclusive = writes && volume.mode() == Some(AccessMode::SingleWriter);
            Some(VolumeUse { volume: node.info.volumes.get(&source)?.id(node.id(), &source), writes, exclusive })
        };
        group.volumes.values().filter_map(given).collect()
    }
}

impl Txn<'_> {
    /// Updates the volume records for a node's new description.
    pub(crate) fn record_volumes(&mut self, before: Option<&NodeInfo>, after: &NodeInfo) {
        let node = after.id;
        for (name, host_volume) in &after.volumes {
            if before.and_then(|before| before.volumes.get(name)) != Some(host_volume) {
                self.add_offer(node, name, host_volume);
            }
        }
        let Some(before) = before else { return };
        for (name, old) in &before.volumes {
            let old_id = old.id(node, name);
            let new = after.volumes.get(name);
            if new.is_some_and(|new| new.id(node, name) == old_id) {
                continue;
            }
            if let Some(new) = new.filter(|new| is_same_data(before, old, new)) {
                self.merge_volume(old_id, new.id(node, name));
            }
            self.withdraw_offer(old_id, node);
        }
    }

    fn add_offer(&mut self, node: NodeId, name: &str, host_volume: &HostVolume) {
        let id = host_volume.id(node, name);
        let backing = match &host_volume.sharing {
            Some(sharing) if host_volume.dynamic.is_none() => Backing::Shared(sharing.clone()),
            _ => Backing::Local { node, host_volume: host_volume.clone() },
        };
        let known = self.state.volume(id).cloned();
        self.put_volume(VolumeRecord {
            id,
            name: name.to_owned(),
            backing,
            status: known.as_ref().map_or(VolumeStatus::Ready, |known| known.status),
            moved_to: known.as_ref().and_then(|known| known.moved_to),
            has_arrived: known.as_ref().is_some_and(|known| known.has_arrived),
            created: known.as_ref().map_or(self.now, |known| known.created),
            modified: self.now,
        });
        self.touch_volumes().offers.insert(&id, node);
        let described = known.as_ref().and_then(|known| known.host_volume()?.moved_to);
        if host_volume.moved_to != described && host_volume.moved_to != known.as_ref().and_then(|known| known.moved_to)
        {
            self.recover_move(id, host_volume.moved_to);
        }
        if known.is_none() {
            let sources = self.state.volumes_named(name).filter(|source| source.moved_to == Some(id));
            for source in sources.map(|source| source.id).collect::<Vec<_>>() {
                self.follow_moves(source);
            }
        }
    }

    fn withdraw_offer(&mut self, id: VolumeId, node: NodeId) {
        self.touch_volumes().offers.remove(&id, node);
        self.drop_if_abandoned(id);
    }

    /// Withdraws a removed node's volumes. The node may come back, so its dynamic volumes stay on record until it is
    /// purged.
    pub(crate) fn withdraw_volumes(&mut self, info: &NodeInfo) {
        for (name, host_volume) in &info.volumes {
            let id = host_volume.id(info.id, name);
            self.touch_volumes().offers.remove(&id, info.id);
            if host_volume.dynamic.is_none() {
                self.drop_if_abandoned(id);
            }
        }
    }

    /// Forgets the volumes that a collected node had, when it is purged.
    pub(crate) fn drop_volumes_of(&mut self, node: NodeId) {
        let left: Vec<_> = self.state.volumes.by_node.members(&node).collect();
        for id in left {
            self.drop_if_abandoned(id);
        }
    }

    /// Removes the record of a volume that no node offers, unless it is still claimed, or its directory must stay
    /// unused if the node comes back.
    pub(super) fn drop_if_abandoned(&mut self, id: VolumeId) {
        let state = &*self.state;
        let Some(record) = state.volume(id) else { return };
        let may_return_unfit = record.status != VolumeStatus::Ready
            && record.node().is_some_and(|node| state.node(node).is_some() || state.enrolment(node).is_some());
        if state.nodes_offering(id).next().is_none() && state.claims_on(id).next().is_none() && !may_return_unfit {
            self.remove_volume(id);
        }
    }

    pub(super) fn remove_volume(&mut self, id: VolumeId) {
        if self.touch_volumes().take_record(id).is_none() {
            return;
        }
        let ended = self.state.moves_of(id).filter(|volume_move| !volume_move.is_active());
        for ended in ended.map(|volume_move| volume_move.id).collect::<Vec<_>>() {
            self.state.volumes.remove_move(ended);
        }
    }

    pub(super) fn put_volume(&mut self, record: VolumeRecord) {
        let record = Arc::new(VolumeRecord { modified: self.now, ..record });
        self.touch_volumes().insert_record(record);
    }

    pub(super) fn set_volume_status(&mut self, id: VolumeId, status: VolumeStatus) {
        self.edit_volume(id, |volume| volume.status = status);
    }

    pub(super) fn edit_volume(&mut self, id: VolumeId, edit: impl FnOnce(&mut VolumeRecord)) {
        let Some(record) = self.state.volume(id).cloned() else { return };
        let mut edited = VolumeRecord::clone(&record);
        edit(&mut edited);
        self.put_volume(edited);
        self.changes.push(Change::Volume(record));
    }

    /// Moves the claims and users of `old` to `new`, which has turned out to be the same directory.
    fn merge_volume(&mut self, old: VolumeId, new: VolumeId) {
        self.transfer_claims(old, new);
        let users: Vec<_> = self.state.allocs_using(old).map(|alloc| alloc.id).collect();
        for user in users {
            self.edit_alloc(user, |alloc| {
                for used in alloc.volumes.iter_mut().filter(|used| used.volume == old) {
                    used.volume = new;
                }
            });
        }
    }

    pub(super) fn transfer_claims(&mut self, old: VolumeId, new: VolumeId) {
        for claim in self.state.claims_on(old).cloned().collect::<Vec<_>>() {
            self.edit_claim(claim.id, |claim| {
                if let Claimed::Volume { id, .. } = &mut claim.data {
                    *id = new;
                }
            });
            self.replan(&claim.owner.job);
        }
    }
}

/// Whether a static volume that is now described as shared has the same data that it had as a local one.
///
/// That holds if an operator has written `shared = true`, or if an older node could not detect a network file system.
/// In every other case a mount has come or gone, and the directory now shows other files.
fn is_same_data(before: &NodeInfo, old: &HostVolume, new: &HostVolume) -> bool {
    let is_static = old.dynamic.is_none() && new.dynamic.is_none();
    let predates_sharing = before.format() < Format::Three;
    let is_now_shared = new.sharing == Some(Sharing::Declared) || predates_sharing;
    is_static && is_now_shared && old.path == new.path
}
