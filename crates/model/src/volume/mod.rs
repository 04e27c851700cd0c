//! Host volumes: the directories that nodes offer, what jobs ask of them, and the cluster's records of both.

mod claim;
mod record;
mod request;

use std::path::PathBuf;

use drover_derive::spec;
use serde::{Deserialize, Serialize};

pub use self::claim::{Claim, Claimed, Owner, OwnerIndex};
pub use self::record::{Backing, MoveStage, VolumeMove, VolumeRecord, VolumeStatus, VolumeUse};
pub use self::request::{VolumeMismatch, VolumeRequest};
use crate::job::Texts;
use crate::{Format, NodeId, Timestamp, VolumeId};

/// The only volume plugin, which makes a directory.
pub const MKDIR: &str = "mkdir";
/// The only attachment mode.
pub const FILE_SYSTEM: &str = "file-system";

/// A host volume, as its node describes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostVolume {
    pub path: PathBuf,
    pub read_only: bool,
    /// `None` for a static volume, which the node's settings declare.
    pub dynamic: Option<Dynamic>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sharing: Option<Sharing>,
    /// The volume that the data was moved to. The node records this too, since a restored backup may predate the move.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<VolumeId>,
}

/// Why the directories of one name on several nodes count as one volume.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    /// The node's `host_volume` block says `shared = true`.
    Declared,
    /// The directory is at this location on a network file system, as in `nfs filer:/export/db`.
    Network(String),
}

impl HostVolume {
    /// The id of the volume that `node` offers as `name`. Every server derives the same one for a static volume.
    pub fn id(&self, node: NodeId, name: &str) -> VolumeId {
        match (&self.dynamic, &self.sharing) {
            (Some(dynamic), _) => dynamic.id,
            (None, None) => VolumeId::derived(&["local", &node.to_string(), name]),
            (None, Some(Sharing::Declared)) => VolumeId::derived(&["shared", name]),
            (None, Some(Sharing::Network(location))) => VolumeId::derived(&["network", location, name]),
        }
    }

    /// Whether `volume register` made the volume from a directory that already existed.
    pub fn is_registered(&self) -> bool {
        self.dynamic.as_ref().is_some_and(|dynamic| dynamic.registered)
    }

    /// The oldest format that can express this description.
    pub(crate) fn format(&self) -> Format {
        Format::three_if(self.sharing.is_some() || self.moved_to.is_some() || self.is_registered())
    }

    /// Drops what format 2 cannot express.
    pub(crate) fn downgrade(&mut self) {
        self.sharing = None;
        self.moved_to = None;
        if let Some(dynamic) = &mut self.dynamic {
            dynamic.registered = false;
        }
    }
}

/// A dynamic host volume: one that was made on request. Its node keeps this record, so it lasts as long as the data.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Dynamic {
    pub id: VolumeId,
    /// Only jobs of this namespace may use it.
    pub namespace: String,
    /// The access modes that are allowed; any, if empty.
    pub modes: Vec<AccessMode>,
    pub parameters: Texts,
    pub created: Timestamp,
    /// Whether the directory existed before, so that deleting the volume leaves it in place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub registered: bool,
}

/// A volume's `access_mode`.
#[spec]
pub enum AccessMode {
    #[spec(word = "single-node-writer")]
    Writer,
    #[spec(word = "single-node-reader-only")]
    ReaderOnly,
    /// One allocation at a time may write.
    #[spec(word = "single-node-single-writer")]
    SingleWriter,
    #[spec(word = "single-node-multi-writer")]
    MultiWriter,
}
