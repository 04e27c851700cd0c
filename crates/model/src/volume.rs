//! Folders that a node offers to jobs by name.

use std::path::PathBuf;

use drover_derive::spec;
use serde::{Deserialize, Serialize};

use crate::job::{Texts, Volume};
use crate::node::NodeInfo;
use crate::{Timestamp, VolumeId};

/// The one plugin, which makes a folder.
pub const MKDIR: &str = "mkdir";
/// The one attachment mode.
pub const FILE_SYSTEM: &str = "file-system";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostVolume {
    pub path: PathBuf,
    pub read_only: bool,
    /// `None` for one that the node's settings name.
    pub dynamic: Option<Dynamic>,
}

/// A volume that was made on request. Its node keeps this record, so it lasts as long as the data does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Dynamic {
    pub id: VolumeId,
    /// Only jobs of this namespace may use it.
    pub namespace: String,
    /// The ways in which it may be used; any, if empty.
    pub modes: Vec<AccessMode>,
    pub parameters: Texts,
    pub created: Timestamp,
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

/// What a group's `volume` block asks of a node.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub source: String,
    pub namespace: String,
    pub writes: bool,
    pub mode: Option<AccessMode>,
}

/// Why a node cannot meet a [`Claim`], as what it has instead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unmet {
    #[error("no such volume")]
    Absent,
    #[error("that volume in another namespace")]
    Foreign,
    #[error("that volume read-only")]
    ReadOnly,
    #[error("that volume only as {}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or "))]
    OtherModes(Vec<AccessMode>),
}

impl Volume {
    /// What copy number `copy` of a job in `namespace` asks for.
    pub fn claim(&self, namespace: &str, copy: u32) -> Claim {
        let mode = self.access_mode.as_ref().and_then(|mode| mode.parse().ok());
        Claim {
            source: if self.per_alloc { format!("{}[{copy}]", self.source) } else { self.source.clone() },
            namespace: namespace.to_owned(),
            writes: !self.read_only && mode != Some(AccessMode::ReaderOnly),
            mode,
        }
    }
}

impl Claim {
    pub fn on<'a>(&self, node: &'a NodeInfo) -> Result<&'a HostVolume, Unmet> {
        let volume = node.volumes.get(&self.source).ok_or(Unmet::Absent)?;
        match &volume.dynamic {
            Some(dynamic) if dynamic.namespace != self.namespace => Err(Unmet::Foreign),
            Some(Dynamic { modes, .. })
                if !modes.is_empty() && !modes.iter().any(|&mode| self.is_content_with(mode)) =>
            {
                Err(Unmet::OtherModes(modes.clone()))
            }
            _ if volume.read_only && self.writes => Err(Unmet::ReadOnly),
            _ => Ok(volume),
        }
    }

    fn is_content_with(&self, offered: AccessMode) -> bool {
        match self.mode {
            Some(mode) => mode == offered,
            None => !self.writes || matches!(offered, AccessMode::Writer | AccessMode::MultiWriter),
        }
    }

    /// Whether the two cannot be met on one node at one time.
    pub fn excludes(&self, other: &Self) -> bool {
        let sole = [self.mode, other.mode].contains(&Some(AccessMode::SingleWriter));
        self.source == other.source && self.writes && other.writes && sole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_met_only_in_the_volumes_namespace_and_in_a_mode_that_it_offers() {
        let modes = vec![AccessMode::ReaderOnly];
        let (id, parameters, created) = Default::default();
        let dynamic = Some(Dynamic { id, namespace: "shop".into(), modes: modes.clone(), parameters, created });
        let volumes = [("made", false, dynamic), ("certs", true, None)];
        let volumes = volumes
            .map(|(name, read_only, dynamic)| (name.into(), HostVolume { path: "/v".into(), read_only, dynamic }));
        let node = NodeInfo { volumes: volumes.into(), ..NodeInfo::default() };
        let unmet = |source: &str, namespace: &str, writes| {
            Claim { source: source.into(), namespace: namespace.into(), writes, mode: None }.on(&node).err()
        };
        assert_eq!([unmet("made", "shop", false), unmet("certs", "any", false)], [None, None]);
        assert_eq!(unmet("made", "other", false), Some(Unmet::Foreign));
        assert_eq!(unmet("made", "shop", true), Some(Unmet::OtherModes(modes)));
        assert_eq!(unmet("certs", "any", true), Some(Unmet::ReadOnly));
        assert_eq!(unmet("gone", "any", false), Some(Unmet::Absent));
    }
}
