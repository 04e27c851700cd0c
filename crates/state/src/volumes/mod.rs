//! Volumes, the claims on them and on sticky disks, and their moves. All of these need format 3.
//!
//! - `records` keeps a record for each volume that nodes describe.
//! - `claims` ties each index of a group to its data, from its first placement until a user ends the claim.
//! - `renames` finds the group that takes over the claims of a removed group.
//! - `disks` tracks a sticky disk from one allocation to the next.
//! - `fence` says how long an allocation that was lost with its node must be assumed to be running.
//! - `moves` and `commands` apply the requests of users and drains.

mod claims;
mod commands;
mod disks;
mod fence;
mod moves;
mod records;
mod renames;

use std::borrow::Cow;
use std::sync::Arc;

use drover_model::volume::{Claim, Owner, VolumeMove, VolumeRecord, VolumeStatus};
use drover_model::{AllocId, ClaimId, Format, Index, JobKey, MoveId, NodeId, VolumeId};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

pub use self::commands::{Transfer, VolumeCommand, VolumeRejection};
pub use self::fence::Fence;
pub use self::moves::{TargetFault, Unmovable};
use crate::multi_index::MultiIndex;
use crate::{State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredVolumes", into = "StoredVolumes")]
pub(crate) struct Volumes {
    records: OrdMap<VolumeId, Arc<VolumeRecord>>,
    /// The nodes whose latest description has each volume.
    offers: MultiIndex<VolumeId, NodeId>,
    by_name: MultiIndex<String, VolumeId>,
    /// The local volumes of each node, whether or not it still offers them.
    by_node: MultiIndex<NodeId, VolumeId>,
    /// The volumes that are being moved, exported or imported, or whose node has yet to learn of a move.
    busy: OrdSet<VolumeId>,
    claims: OrdMap<ClaimId, Arc<Claim>>,
    claims_by_owner: MultiIndex<Owner, ClaimId>,
    claims_by_job: MultiIndex<JobKey, ClaimId>,
    claims_by_volume: MultiIndex<VolumeId, ClaimId>,
    claims_by_holder: MultiIndex<AllocId, ClaimId>,
    moves: OrdMap<MoveId, Arc<VolumeMove>>,
    moves_by_source: MultiIndex<VolumeId, MoveId>,
    pub(crate) modified: Index,
}

/// The table without the indexes that can be rebuilt on loading.
#[derive(Serialize, Deserialize)]
struct StoredVolumes {
    volumes: Vec<(Arc<VolumeRecord>, Vec<NodeId>)>,
    claims: Vec<Arc<Claim>>,
    moves: Vec<Arc<VolumeMove>>,
    modified: Index,
}

impl From<Volumes> for StoredVolumes {
    fn from(table: Volumes) -> Self {
        let with_nodes = |record: &Arc<VolumeRecord>| (record.clone(), table.offers.members(&record.id).collect());
        Self {
            volumes: table.records.values().map(with_nodes).collect(),
            claims: table.claims.values().cloned().collect(),
            moves: table.moves.values().cloned().collect(),
            modified: table.modified,
        }
    }
}

impl From<StoredVolumes> for Volumes {
    fn from(stored: StoredVolumes) -> Self {
        let mut table = Self { modified: stored.modified, ..Self::default() };
        for volume_move in stored.moves {
            table.insert_move(volume_move);
        }
        for (record, nodes) in stored.volumes {
            for node in nodes {
                table.offers.insert(&record.id, node);
            }
            table.insert_record(record);
        }
        for claim in stored.claims {
            table.insert_claim(claim);
        }
        table
    }
}

impl Volumes {
    pub(crate) fn is_unused(&self) -> bool {
        self.modified == Index(0)
    }

    fn insert_record(&mut self, record: Arc<VolumeRecord>) {
        self.take_record(record.id);
        self.by_name.insert(&record.name, record.id);
        if let Some(node) = record.node() {
            self.by_node.insert(&node, record.id);
        }
        let is_idle = matches!(record.status, VolumeStatus::Ready | VolumeStatus::Stale) && record.is_node_in_sync();
        if !is_idle {
            self.busy.insert(record.id);
        }
        self.records.insert(record.id, record);
    }

    fn take_record(&mut self, id: VolumeId) -> Option<Arc<VolumeRecord>> {
        let record = self.records.remove(&id)?;
        self.by_name.remove(&record.name, id);
        if let Some(node) = record.node() {
            self.by_node.remove(&node, id);
        }
        self.busy.remove(&id);
        Some(record)
    }

    /// Adds a move, or replaces it with a later stage of itself.
    fn insert_move(&mut self, volume_move: Arc<VolumeMove>) {
        for (source, _) in &volume_move.volumes {
            self.moves_by_source.insert(source, volume_move.id);
        }
        self.moves.insert(volume_move.id, volume_move);
    }

    fn remove_move(&mut self, id: MoveId) {
        let Some(volume_move) = self.moves.remove(&id) else { return };
        for (source, _) in &volume_move.volumes {
            self.moves_by_source.remove(source, id);
        }
    }

    fn insert_claim(&mut self, claim: Arc<Claim>) {
        self.take_claim(claim.id);
        self.claims_by_owner.insert(&claim.owner, claim.id);
        self.claims_by_job.insert(&claim.owner.job, claim.id);
        if let Some(volume) = claim.volume() {
            self.claims_by_volume.insert(&volume, claim.id);
        }
        for holder in claim.holders() {
            self.claims_by_holder.insert(holder, claim.id);
        }
        self.claims.insert(claim.id, claim);
    }

    fn take_claim(&mut self, id: ClaimId) -> Option<Arc<Claim>> {
        let claim = self.claims.remove(&id)?;
        self.claims_by_owner.remove(&claim.owner, id);
        self.claims_by_job.remove(&claim.owner.job, id);
        if let Some(volume) = claim.volume() {
            self.claims_by_volume.remove(&volume, id);
        }
        for holder in claim.holders() {
            self.claims_by_holder.remove(holder, id);
        }
        Some(claim)
    }
}

impl State {
    /// Whether the cluster keeps records of volumes and claims yet.
    pub fn has_volume_records(&self) -> bool {
        self.format() >= Format::Three
    }

    /// This state with the records that it has, or will have once every server is upgraded.
    pub fn with_volume_records(&self) -> Cow<'_, Self> {
        if self.has_volume_records() {
            return Cow::Borrowed(self);
        }
        let mut state = self.clone();
        Txn::new(&mut state, self.latest).record_existing_volumes();
        Cow::Owned(state)
    }
}

impl Txn<'_> {
    /// Creates the records and claims for existing volumes and allocations, when the cluster reaches format 3.
    pub(crate) fn record_existing_volumes(&mut self) {
        let now = self.now;
        let nodes: Vec<_> = self.state.nodes(..).filter(|node| !node.info.volumes.is_empty()).cloned().collect();
        for node in nodes {
            // Format 2 showed a volume with its node's `CreateIndex`.
            self.now = node.created;
            self.record_volumes(None, &node.info);
        }
        self.now = now;
        let has_data = |alloc: &&Arc<drover_model::alloc::Alloc>| {
            let group = self.state.group_of(alloc);
            group.is_some_and(|(_, group)| !group.volumes.is_empty() || group.ephemeral_disk.is_kept())
        };
        let mut allocs: Vec<_> = self.state.allocs(..).filter(has_data).cloned().collect();
        // Adopt the live or latest allocation last, so that the index's claim ends up on its data.
        allocs.sort_by_key(|alloc| (alloc.is_live() && !alloc.is_canary(), alloc.created.index));
        for alloc in allocs {
            self.adopt(&alloc);
        }
        let jobs: Vec<_> = self.state.volumes.claims.values().map(|claim| claim.owner.job.clone()).collect();
        for job in jobs.into_iter().collect::<std::collections::BTreeSet<_>>() {
            self.end_unwanted_claims(&job);
        }
    }

    fn touch_volumes(&mut self) -> &mut Volumes {
        self.state.volumes.modified = self.now.index;
        &mut self.state.volumes
    }
}
