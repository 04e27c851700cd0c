//! Claims: which data belongs to which index of which group.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::alloc::alloc_name;
use crate::job::{Group, JobKind, Volume};
use crate::{AllocId, ClaimId, JobKey, NodeId, Stamp, VolumeId};

/// Ties one index of a group to its data. A claim outlasts allocations, `job stop` and the job's garbage collection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub id: ClaimId,
    pub owner: Owner,
    pub data: Claimed,
    /// The latest allocation that was given the data.
    pub alloc: AllocId,
    pub created: Stamp,
    pub modified: Stamp,
}

/// The index of a group that holds a claim.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub job: JobKey,
    pub group: Arc<str>,
    pub index: OwnerIndex,
}

/// Which of a group's allocations holds a claim.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OwnerIndex {
    Number(u32),
    /// The allocations of a system job all have index 0, and differ by node.
    Node(NodeId),
}

/// The data that a claim is on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Claimed {
    Volume {
        id: VolumeId,
        source: String,
        /// Whether a task has run on the volume, or may have. Until then the claim ends with its allocation.
        used: bool,
    },
    /// A sticky disk. `holders` are the allocations that may have its data, newest first. They are kept from garbage
    /// collection.
    Disk { holders: Vec<AllocId> },
    /// A sticky disk that could not be reached, so that its replacement started empty.
    LeftBehind { holders: Vec<AllocId> },
}

impl Owner {
    /// The name of the owner's allocations, as in `db.main[0]`.
    pub fn name(&self) -> String {
        alloc_name(&self.job, &self.group, self.number())
    }

    /// The index of the owner's allocations.
    pub fn number(&self) -> u32 {
        match self.index {
            OwnerIndex::Number(number) => number,
            OwnerIndex::Node(_) => 0,
        }
    }
}

impl Claim {
    /// The claimed volume; `None` for a sticky disk.
    pub fn volume(&self) -> Option<VolumeId> {
        match self.data {
            Claimed::Volume { id, .. } => Some(id),
            Claimed::Disk { .. } | Claimed::LeftBehind { .. } => None,
        }
    }

    /// The allocations that may have a sticky disk's data; empty for a volume.
    pub fn holders(&self) -> &[AllocId] {
        match &self.data {
            Claimed::Volume { .. } => &[],
            Claimed::Disk { holders } | Claimed::LeftBehind { holders } => holders,
        }
    }

    /// Whether `group`, in a job of this kind, asks for the claimed data.
    pub fn is_wanted_by(&self, kind: JobKind, group: &Group) -> bool {
        match &self.data {
            Claimed::Volume { source, .. } => {
                let mut same = group.volumes.values().filter(|volume| volume.source_of(self.owner.number()) == *source);
                // Ignore whether the group writes: making a volume read-only for a while must not release the claim.
                let keeps_data = |volume: &Volume| kind == JobKind::Service || volume.sticky;
                same.any(|volume| !volume.disposable && keeps_data(volume))
            }
            Claimed::Disk { .. } => group.ephemeral_disk.is_kept(),
            Claimed::LeftBehind { .. } => true,
        }
    }
}
