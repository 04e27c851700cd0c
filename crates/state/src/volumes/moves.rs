//! The stages of a volume move. The leader's mover copies the data, and records its progress here.
//!
//! Until a move is completed, the claims stay on the sources, and the move neither writes to nor removes them.

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::JobKind;
use drover_model::node::Node;
use drover_model::plan::MoveOrder;
use drover_model::volume::{Backing, Dynamic, HostVolume, MoveStage, VolumeMove, VolumeRecord, VolumeStatus};
use drover_model::{AllocId, Format, JobKey, MoveId, NodeId, VolumeId};

use super::VolumeRejection;
use crate::{State, Txn};

/// How many moves that have ended are remembered for one volume.
const HISTORY_MAX: usize = 8;

/// A source, and the record of its target.
type Pair = (VolumeId, VolumeRecord);

/// Why a volume cannot be moved to a node.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Unmovable {
    #[error("it is shared, so every node that offers it has its data")]
    Shared,
    #[error("it is on that node already")]
    SameNode,
    #[error("its node no longer offers it")]
    NotOffered,
    #[error("there is no node {}", .0.short())]
    NoSuchNode(NodeId),
    #[error("node {0} is down")]
    NodeDown(String),
    #[error("node {0} must be upgraded")]
    NodeTooOld(String),
    #[error("node {0} is not eligible, so its work could not start there")]
    NodeIneligible(String),
    #[error("allocation {} uses it, which is system or batch work and does not move", .0.short())]
    UsedByNonService(AllocId),
    #[error("it is not used by exactly one namespace, so the other node needs a `host_volume` of that name")]
    NoSingleNamespace,
    #[error("the volume of that name on {node} {fault}")]
    UnfitTarget { node: String, fault: TargetFault },
}

/// Why a node's existing volume cannot be the target of a move.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum TargetFault {
    #[error("is not on record")]
    Unknown,
    #[error("is shared")]
    Shared,
    #[error("is still being deleted")]
    BeingDeleted,
    #[error("is read-only")]
    ReadOnly,
    #[error("is in use")]
    InUse,
    #[error("has another namespace or other capabilities")]
    OtherSettings,
    #[error("has another namespace")]
    OtherNamespace,
    #[error("is an old copy, which `drover volume delete {}` removes", .0.short())]
    Stale(VolumeId),
    #[error("is {0}")]
    Busy(VolumeStatus),
}

impl State {
    pub fn volume_move(&self, id: MoveId) -> Option<&Arc<VolumeMove>> {
        self.volumes.moves.get(&id)
    }

    pub fn volume_moves(&self) -> impl Iterator<Item = &Arc<VolumeMove>> {
        self.volumes.moves.values()
    }

    /// The moves that had `volume` as a source.
    pub fn moves_of(&self, volume: VolumeId) -> impl Iterator<Item = &Arc<VolumeMove>> {
        self.volumes.moves_by_source.members(&volume).filter_map(|id| self.volume_move(id))
    }

    /// Whether a new allocation may be given `volume`.
    pub fn takes_users(&self, volume: &VolumeRecord) -> bool {
        match volume.status {
            VolumeStatus::Ready => true,
            VolumeStatus::Moving(id) => {
                self.volume_move(id).is_some_and(|volume_move| volume_move.stage == MoveStage::Preparing)
            }
            _ => false,
        }
    }

    /// `volume`, and the other local volumes that must stay on the same node because one index has claimed both.
    pub fn volumes_moving_with(&self, volume: VolumeId) -> BTreeSet<VolumeId> {
        let node = self.volume(volume).and_then(|volume| volume.node());
        let mut found = BTreeSet::from([volume]);
        let mut pending = vec![volume];
        while let Some(next) = pending.pop() {
            let others =
                self.claims_on(next).flat_map(|claim| self.claims_of(&claim.owner)).filter_map(|claim| claim.volume());
            let beside = others.filter(|&other| self.volume(other).is_some_and(|volume| volume.node() == node));
            pending.extend(beside.filter(|&other| found.insert(other)));
        }
        found
    }

    /// Checks that the volumes and both nodes allow `order`.
    pub fn check_move(&self, order: MoveOrder) -> Result<(), VolumeRejection> {
        self.pairs_for(order).map(drop)
    }

    fn pairs_for(&self, order: MoveOrder) -> Result<Vec<Pair>, VolumeRejection> {
        let pair = |id| {
            let source = self.ready_volume(id)?;
            let unmovable = |why| VolumeRejection::Unmovable { name: source.name.clone(), why };
            Ok((id, self.target_for(source, order).map_err(unmovable)?))
        };
        self.ready_volume(order.volume)?;
        self.volumes_moving_with(order.volume).into_iter().map(pair).collect()
    }

    fn target_for(&self, source: &VolumeRecord, order: MoveOrder) -> Result<VolumeRecord, Unmovable> {
        let from = source.node().ok_or(Unmovable::Shared)?;
        if from == order.to {
            return Err(Unmovable::SameNode);
        }
        let to = self.node_for_move(order.to)?;
        self.node_for_move(from)?;
        if self.nodes_offering(source.id).next().is_none() {
            return Err(Unmovable::NotOffered);
        } else if !to.eligible {
            return Err(Unmovable::NodeIneligible(to.info.name.clone()));
        }
        let stays = |alloc: &&Arc<Alloc>| {
            !alloc.has_ended() && self.group_of(alloc).is_some_and(|(kind, _)| kind != JobKind::Service)
        };
        if let Some(alloc) = self.allocs_using(source.id).find(stays) {
            return Err(Unmovable::UsedByNonService(alloc.id));
        }
        let status = VolumeStatus::Receiving(order.id);
        match to.info.volumes.get(&source.name) {
            Some(host_volume) => Ok(VolumeRecord { status, ..self.existing_target(source, to, host_volume)?.clone() }),
            None => {
                let id = VolumeId::derived(&[&order.id.to_string(), &source.id.to_string()]);
                let dynamic = Dynamic { id, registered: false, ..self.dynamic_like(source)? };
                let host_volume = HostVolume { dynamic: Some(dynamic), ..HostVolume::default() };
                let backing = Backing::Local { node: order.to, host_volume };
                Ok(VolumeRecord { id, status, backing, has_arrived: false, ..source.clone() })
            }
        }
    }

    fn node_for_move(&self, id: NodeId) -> Result<&Node, Unmovable> {
        match self.node(id) {
            None => Err(Unmovable::NoSuchNode(id)),
            Some(node) if !self.node_is_up(id) => Err(Unmovable::NodeDown(node.info.name.clone())),
            Some(node) if node.info.format() < Format::Three => Err(Unmovable::NodeTooOld(node.info.name.clone())),
            Some(node) => Ok(node),
        }
    }

    /// Checks the target node's existing volume of the same name, since a node can have only one. The mover checks that
    /// it is empty.
    fn existing_target(
        &self,
        source: &VolumeRecord,
        to: &Node,
        host_volume: &HostVolume,
    ) -> Result<&VolumeRecord, Unmovable> {
        let unfit = |fault| Unmovable::UnfitTarget { node: to.info.name.clone(), fault };
        let target = self.volume(host_volume.id(to.id(), &source.name));
        let target = target.ok_or_else(|| unfit(TargetFault::Unknown))?;
        let terms =
            |volume: &VolumeRecord| volume.dynamic().map(|dynamic| (dynamic.namespace.clone(), dynamic.modes.clone()));
        let is_used = || self.allocs_using(target.id).any(|alloc| !alloc.has_stopped());
        let fault = match target.status {
            VolumeStatus::Ready if target.node().is_none() => TargetFault::Shared,
            VolumeStatus::Ready if !target.is_node_in_sync() => TargetFault::BeingDeleted,
            VolumeStatus::Ready if host_volume.read_only => TargetFault::ReadOnly,
            VolumeStatus::Ready if self.claims_on(target.id).next().is_some() || is_used() => TargetFault::InUse,
            VolumeStatus::Ready if source.dynamic().is_some() && terms(source) != terms(target) => {
                TargetFault::OtherSettings
            }
            VolumeStatus::Ready
                if self
                    .users_namespaces(source)
                    .any(|namespace| target.namespace().is_some_and(|own| own != namespace)) =>
            {
                TargetFault::OtherNamespace
            }
            VolumeStatus::Ready => return Ok(target),
            VolumeStatus::Stale => TargetFault::Stale(target.id),
            status => TargetFault::Busy(status),
        };
        Err(unfit(fault))
    }

    fn users_namespaces(&self, volume: &VolumeRecord) -> impl Iterator<Item = &str> {
        let running = self.allocs_using(volume.id).filter(|alloc| !alloc.has_ended()).map(|alloc| &alloc.job);
        running.chain(self.claims_on(volume.id).map(|claim| &claim.owner.job)).map(|job| &*job.namespace)
    }

    /// The settings of a dynamic volume that can replace `source`.
    fn dynamic_like(&self, source: &VolumeRecord) -> Result<Dynamic, Unmovable> {
        if let Some(dynamic) = source.dynamic() {
            return Ok(dynamic.clone());
        }
        let namespaces: Vec<_> = self.users_namespaces(source).collect::<BTreeSet<_>>().into_iter().collect();
        match namespaces[..] {
            [only] => Ok(Dynamic { namespace: only.into(), created: self.latest.at, ..Dynamic::default() }),
            _ => Err(Unmovable::NoSingleNamespace),
        }
    }

    /// Whether a volume is being moved off `node`, or a pending plan may be about to order a move for its drain.
    pub(crate) fn has_volumes_leaving(&self, node: &Node, moves_volumes: bool) -> bool {
        let awaits_plan = |(name, host_volume): (&String, &HostVolume)| {
            let mut claims = self.claims_on(host_volume.id(node.id(), name));
            host_volume.sharing.is_none()
                && claims.any(|claim| self.job(&claim.owner.job).is_some_and(|job| job.unplanned))
        };
        let is_under_way =
            self.volume_moves().any(|volume_move| volume_move.is_active() && volume_move.from == node.id());
        let may_be_ordered = || moves_volumes && node.info.volumes.iter().any(awaits_plan);
        is_under_way || may_be_ordered()
    }
}

impl Txn<'_> {
    pub(crate) fn start_move(&mut self, order: MoveOrder) -> Result<(), VolumeRejection> {
        let pairs = self.state.pairs_for(order)?;
        let from = self.state.volume(order.volume).and_then(|volume| volume.node());
        let from = from.ok_or(VolumeRejection::NoSuchVolume(order.volume))?;
        let mut ended: Vec<_> =
            self.state.moves_of(order.volume).map(|volume_move| (volume_move.created.index, volume_move.id)).collect();
        ended.sort();
        for (_, id) in ended.into_iter().rev().skip(HISTORY_MAX - 1) {
            self.touch_volumes().remove_move(id);
        }
        self.put_move(VolumeMove {
            id: order.id,
            from,
            to: order.to,
            volumes: pairs.iter().map(|(source, target)| (*source, target.id)).collect(),
            stage: MoveStage::Preparing,
            has_copied: false,
            created: self.now,
            modified: self.now,
        });
        for (source, target) in pairs {
            self.set_volume_status(source, VolumeStatus::Moving(order.id));
            let created = self.state.volume(target.id).map_or(self.now, |known| known.created);
            self.put_volume(VolumeRecord { created, ..target });
        }
        Ok(())
    }

    pub(super) fn begin_copy(&mut self, id: MoveId) -> Result<(), VolumeRejection> {
        let moving = self.advance_move(id, MoveStage::Copying, |stage| *stage == MoveStage::Preparing)?;
        let users = moving.volumes.iter().flat_map(|&(source, _)| self.state.allocs_using(source));
        // Batch or system work may have arrived since the move began. The mover waits for that to end by itself.
        let is_service = |alloc: &Alloc| self.state.group_of(alloc).is_some_and(|(kind, _)| kind == JobKind::Service);
        for user in users.filter(|alloc| alloc.is_live() && is_service(alloc)).cloned().collect::<Vec<_>>() {
            self.stop_alloc(user.id, StopCause::VolumeMoved);
            self.replan(&user.job);
        }
        Ok(())
    }

    pub(super) fn complete_move(&mut self, id: MoveId) -> Result<(), VolumeRejection> {
        let moved = self.advance_move(id, MoveStage::Complete, |stage| *stage == MoveStage::Copying)?;
        self.switch_to_targets(&moved);
        Ok(())
    }

    fn switch_to_targets(&mut self, moved: &VolumeMove) {
        for &(source, target) in &moved.volumes {
            self.transfer_claims(source, target);
            self.edit_volume(source, |volume| {
                volume.status = VolumeStatus::Stale;
                volume.moved_to = Some(target);
            });
            self.edit_volume(target, |volume| {
                volume.status = VolumeStatus::Ready;
                volume.has_arrived = true;
            });
        }
        self.advance_drain(moved.from);
    }

    /// Applies a move that a node has on record and the state lacks, which happens after an older backup is restored.
    pub(super) fn recover_move(&mut self, id: VolumeId, moved_to: Option<VolumeId>) {
        if let Some(VolumeStatus::Moving(under_way)) = self.state.volume(id).map(|volume| volume.status) {
            let is_same_move = |volume_move: &Arc<VolumeMove>| {
                volume_move.volumes.iter().any(|&pair| Some(pair) == moved_to.map(|to| (id, to)))
            };
            if !self.state.volume_move(under_way).is_some_and(is_same_move) {
                self.abort_move(under_way, MoveStage::Failed("a backup was restored".into())).ok();
            } else if let Ok(moved) = self.advance_move(under_way, MoveStage::Complete, MoveStage::is_active) {
                self.switch_to_targets(&moved);
            }
        }
        let status = if moved_to.is_some() { VolumeStatus::Stale } else { VolumeStatus::Ready };
        self.edit_volume(id, |volume| {
            volume.status = status;
            volume.moved_to = moved_to;
        });
        self.follow_moves(id);
    }

    /// Passes the claims on a stale copy along its recorded moves, to the latest copy.
    pub(super) fn follow_moves(&mut self, source: VolumeId) {
        let mut seen = BTreeSet::from([source]);
        let mut last = source;
        let next = |id| Some(self.state.volume(self.state.volume(id)?.moved_to?)?.id);
        while let Some(target) = next(last).filter(|&target| seen.insert(target)) {
            last = target;
        }
        if last != source {
            self.transfer_claims(source, last);
            self.edit_volume(last, |volume| volume.has_arrived = true);
        }
    }

    pub(super) fn abort_move(&mut self, id: MoveId, ending: MoveStage) -> Result<(), VolumeRejection> {
        let failed = self.advance_move(id, ending, MoveStage::is_active)?;
        for &(source, _) in &failed.volumes {
            self.set_volume_status(source, VolumeStatus::Ready);
            let jobs: BTreeSet<JobKey> = self.state.claims_on(source).map(|claim| claim.owner.job.clone()).collect();
            for job in &jobs {
                self.replan(job);
            }
        }
        self.advance_drain(failed.from);
        Ok(())
    }

    pub(super) fn discarded(&mut self, id: VolumeId, is_empty: bool) {
        let Some(VolumeStatus::Receiving(of_move)) = self.state.volume(id).map(|volume| volume.status) else { return };
        if self.state.volume_move(of_move).is_some_and(|volume_move| volume_move.is_active()) {
            return;
        }
        self.set_volume_status(id, if is_empty { VolumeStatus::Ready } else { VolumeStatus::Stale });
        self.drop_if_abandoned(id);
    }

    fn advance_move(
        &mut self,
        id: MoveId,
        stage: MoveStage,
        may_follow: impl FnOnce(&MoveStage) -> bool,
    ) -> Result<VolumeMove, VolumeRejection> {
        let found = self
            .state
            .volume_move(id)
            .filter(|volume_move| may_follow(&volume_move.stage))
            .ok_or(VolumeRejection::MoveEnded)?;
        let has_copied = found.has_copied || stage == MoveStage::Copying;
        let advanced = VolumeMove { stage, has_copied, modified: self.now, ..VolumeMove::clone(found) };
        self.put_move(advanced.clone());
        Ok(advanced)
    }

    fn put_move(&mut self, record: VolumeMove) {
        self.touch_volumes().insert_move(Arc::new(record));
    }
}
