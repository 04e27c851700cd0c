//! Volumes: the folders that nodes offer, what jobs ask of them, and the cluster's records of both.

mod claim;
mod record;
mod request;

use std::path::PathBuf;

use drover_derive::spec;
use serde::{Deserialize, Serialize};

pub use self::claim::{Claim, Claimed, Owner, OwnerIndex};
pub use self::record::{Backing, MoveStage, VolumeMove, VolumeRecord, VolumeStatus, VolumeUse};
pub use self::request::{Unmet, VolumeRequest};
use crate::job::Texts;
use crate::{Format, NodeId, Timestamp, VolumeId};

/// The one plugin, which makes a folder.
pub const MKDIR: &str = "mkdir";
/// The one attachment mode.
pub const FILE_SYSTEM: &str = "file-system";

/// A folder, as its node describes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostVolume {
    pub path: PathBuf,
    pub read_only: bool,
    /// `None` for one that the node's settings name.
    pub dynamic: Option<Dynamic>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sharing: Option<Sharing>,
    /// The volume that its data was moved to. The node keeps this, since a backup that is restored may not know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<VolumeId>,
}

/// What makes the folders of one name on several nodes one volume.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    /// The node's `host_volume` block says `shared = true`.
    Declared,
    /// The folder is at this place of a network file system, as in `nfs filer:/export/db`.
    Network(String),
}

impl HostVolume {
    /// The id of the volume that `node` offers as `name`. Every server derives the same one for a static volume.
    pub fn id(&self, node: NodeId, name: &str) -> VolumeId {
        match (&self.dynamic, &self.sharing) {
            (Some(dynamic), _) => dynamic.id,
            (None, None) => VolumeId::derived(&["local", &node.to_string(), name]),
            (None, Some(Sharing::Declared)) => VolumeId::derived(&["shared", name]),
            (None, Some(Sharing::Network(place))) => VolumeId::derived(&["network", place, name]),
        }
    }

    pub fn is_registered(&self) -> bool {
        self.dynamic.as_ref().is_some_and(|dynamic| dynamic.registered)
    }

    pub(crate) fn format(&self) -> Format {
        Format::three_if(self.sharing.is_some() || self.moved_to.is_some() || self.is_registered())
    }

    pub(crate) fn downgrade(&mut self) {
        (self.sharing, self.moved_to) = (None, None);
        if let Some(dynamic) = &mut self.dynamic {
            dynamic.registered = false;
        }
    }
}

/// A volume that was made on request. Its node keeps this record, so it lasts as long as the data does.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Dynamic {
    pub id: VolumeId,
    /// Only jobs of this namespace may use it.
    pub namespace: String,
    /// The ways in which it may be used; any, if empty.
    pub modes: Vec<AccessMode>,
    pub parameters: Texts,
    pub created: Timestamp,
    /// Its folder was there before, so deleting the volume leaves the folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub registered: bool,
}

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
