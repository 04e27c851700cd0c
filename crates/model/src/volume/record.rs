//! The cluster's record of a volume, of its uses, and of its move to another node.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Dynamic, HostVolume, Sharing};
use crate::{MoveId, NodeId, Stamp, VolumeId};

/// The servers' record of one volume.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub id: VolumeId,
    /// The name that a job gives as `source`.
    pub name: String,
    pub backing: Backing,
    pub status: VolumeStatus,
    /// If a completed move took the data away, the move's target. The leader keeps the node's own record in sync.
    pub moved_to: Option<VolumeId>,
    /// Whether this volume was the target of a completed move.
    pub has_arrived: bool,
    pub created: Stamp,
    pub modified: Stamp,
}

/// Where a volume's data is. Claims and the single-writer rule work on ids, and need only know which nodes reach it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Backing {
    /// A directory of one node, as that node last described it.
    Local {
        node: NodeId,
        #[serde(rename = "folder")]
        host_volume: HostVolume,
    },
    /// A directory that several nodes offer.
    Shared(Sharing),
}

/// Whether a volume can be used, or is part of a move, export or import.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum VolumeStatus {
    Ready,
    /// The volume is the source of this move. Allocations may still be placed on it until the copying begins.
    Moving(MoveId),
    /// The volume is the target of this move. If the move has failed, what was copied has yet to be removed.
    Receiving(MoveId),
    Exporting,
    Importing,
    /// A move left the volume behind, so its data is out of date. Nothing is placed on it.
    Stale,
}

impl VolumeRecord {
    /// The node of a local volume.
    pub fn node(&self) -> Option<NodeId> {
        match &self.backing {
            Backing::Local { node, .. } => Some(*node),
            Backing::Shared(_) => None,
        }
    }

    /// A local volume, as its node last described it.
    pub fn host_volume(&self) -> Option<&HostVolume> {
        match &self.backing {
            Backing::Local { host_volume: folder, .. } => Some(folder),
            Backing::Shared(_) => None,
        }
    }

    /// `None` for a static volume.
    pub fn dynamic(&self) -> Option<&Dynamic> {
        self.host_volume()?.dynamic.as_ref()
    }

    /// Whether the node's record of `moved_to` agrees with this one.
    pub fn is_node_in_sync(&self) -> bool {
        self.host_volume().is_none_or(|folder| folder.moved_to == self.moved_to)
    }

    /// `None` for a volume that a node's settings offer to every namespace.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.dynamic()?.namespace)
    }
}

/// Completes the sentence "the volume is ...".
impl fmt::Display for VolumeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ready => "ready",
            Self::Moving(_) => "being moved",
            Self::Receiving(_) => "the target of a move",
            Self::Exporting => "being exported",
            Self::Importing => "being imported",
            Self::Stale => "an old copy, left behind by a move",
        })
    }
}

/// A volume that an allocation was given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeUse {
    pub volume: VolumeId,
    pub writes: bool,
    /// Whether the allocation writes in a single-writer mode, so that no other may write.
    pub exclusive: bool,
}

/// A move of volumes from one node to another. The volumes that one allocation needs move together or not at all.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VolumeMove {
    pub id: MoveId,
    pub from: NodeId,
    pub to: NodeId,
    /// Each source, with its target.
    pub volumes: Vec<(VolumeId, VolumeId)>,
    pub stage: MoveStage,
    /// Whether the move ever reached [`MoveStage::Copying`].
    pub has_copied: bool,
    pub created: Stamp,
    pub modified: Stamp,
}

/// How far a move has got.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum MoveStage {
    /// The targets are made and checked, while the allocations that use the volumes still run.
    Preparing,
    /// Those allocations stop, and then the data is copied and verified.
    Copying,
    Complete,
    /// The move failed for this reason. The sources are unchanged, and still claimed.
    Failed(String),
    /// A user canceled the move. The sources are unchanged, and still claimed.
    Canceled,
}

impl MoveStage {
    pub fn is_active(&self) -> bool {
        matches!(self, Self::Preparing | Self::Copying)
    }
}

impl VolumeMove {
    pub fn is_active(&self) -> bool {
        self.stage.is_active()
    }
}
