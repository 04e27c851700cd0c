//! What a group asks of volumes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AccessMode, Dynamic, HostVolume};
use crate::job::{Group, JobKind, Volume, VolumeMount};
use crate::node::NodeInfo;

/// What a group's `volume` block asks of a node.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct VolumeRequest {
    pub source: String,
    pub namespace: String,
    pub writes: bool,
    pub mode: Option<AccessMode>,
}

/// Why a node cannot meet a [`VolumeRequest`]. Each message completes "the node has ...".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum VolumeMismatch {
    #[error("no such volume")]
    Absent,
    #[error("that volume in another namespace")]
    Foreign,
    #[error("only an old copy of that volume")]
    MovedAway,
    #[error("that volume read-only")]
    ReadOnly,
    #[error("that volume only as {}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or "))]
    OtherModes(Vec<AccessMode>),
}

impl Volume {
    /// The `access_mode`, if it is one that host volumes have.
    pub fn mode(&self) -> Option<AccessMode> {
        self.access_mode.as_ref()?.parse().ok()
    }

    fn is_writable(&self) -> bool {
        !self.read_only && self.mode() != Some(AccessMode::ReaderOnly)
    }

    /// The name of the volume that the allocation with this index uses.
    pub fn source_of(&self, index: u32) -> String {
        if self.per_alloc { format!("{}[{index}]", self.source) } else { self.source.clone() }
    }

    /// What the allocation with this index, of a job in `namespace`, asks for.
    pub fn request(&self, namespace: &str, index: u32) -> VolumeRequest {
        VolumeRequest {
            source: self.source_of(index),
            namespace: namespace.to_owned(),
            writes: self.is_writable(),
            mode: self.mode(),
        }
    }
}

impl VolumeRequest {
    /// The volume of `node` that meets the request.
    pub fn on<'a>(&self, node: &'a NodeInfo) -> Result<&'a HostVolume, VolumeMismatch> {
        let volume = node.volumes.get(&self.source).ok_or(VolumeMismatch::Absent)?;
        match &volume.dynamic {
            Some(dynamic) if dynamic.namespace != self.namespace => Err(VolumeMismatch::Foreign),
            Some(Dynamic { modes, .. }) if !modes.is_empty() && !modes.iter().any(|&mode| self.accepts(mode)) => {
                Err(VolumeMismatch::OtherModes(modes.clone()))
            }
            _ if volume.moved_to.is_some() => Err(VolumeMismatch::MovedAway),
            _ if volume.read_only && self.writes => Err(VolumeMismatch::ReadOnly),
            _ => Ok(volume),
        }
    }

    fn accepts(&self, offered: AccessMode) -> bool {
        match self.mode {
            Some(mode) => mode == offered,
            None => !self.writes || matches!(offered, AccessMode::Writer | AccessMode::MultiWriter),
        }
    }
}

impl Group {
    /// Whether the group's tasks can write to `volume`. If none mounts it, they may still use its path on the node.
    pub fn writes(&self, volume: &Volume) -> bool {
        let may_match = |mount: &&VolumeMount| mount.volume == volume.name || mount.volume.contains("${");
        let mut mounts = self.tasks.iter().flat_map(|task| &task.volume_mounts).filter(may_match).peekable();
        let is_only_read = mounts.peek().is_some() && mounts.all(|mount| mount.read_only);
        volume.is_writable() && !is_only_read
    }

    /// Whether each allocation may be the only writer of `volume`, and so must never run beside its replacement.
    pub fn is_sole_writer(&self, kind: JobKind, volume: &Volume) -> bool {
        let is_alone = self.count == 1 && !kind.is_system();
        let is_unshared = is_alone || volume.per_alloc || volume.mode() == Some(AccessMode::SingleWriter);
        is_unshared && self.writes(volume)
    }

    /// Whether an allocation's use of `volume` ties its replacements to the same one.
    pub fn claims(&self, kind: JobKind, volume: &Volume) -> bool {
        let owns_data = kind == JobKind::Service && self.writes(volume);
        let keeps_data = owns_data || volume.sticky;
        keeps_data && !volume.disposable && !kind.is_system()
    }

    /// A volume that forbids two allocations of one index to run side by side, as a canary or `overlap` would have
    /// them.
    pub fn unshareable_volume(&self, kind: JobKind) -> Option<&Volume> {
        let allows_more = |volume: &Volume| volume.mode() == Some(AccessMode::MultiWriter);
        self.volumes.values().find(|volume| self.is_sole_writer(kind, volume) && !allows_more(volume))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_met_only_in_the_volumes_namespace_and_in_a_mode_that_it_offers() {
        let modes = vec![AccessMode::ReaderOnly];
        let dynamic = Some(Dynamic { namespace: "shop".into(), modes: modes.clone(), ..Dynamic::default() });
        let volumes = [("made", false, dynamic), ("certs", true, None)];
        let volumes = volumes.map(|(name, read_only, dynamic)| {
            (name.into(), HostVolume { path: "/v".into(), read_only, dynamic, ..HostVolume::default() })
        });
        let node = NodeInfo { volumes: volumes.into(), ..NodeInfo::default() };
        let unmet = |source: &str, namespace: &str, writes| {
            VolumeRequest { source: source.into(), namespace: namespace.into(), writes, mode: None }.on(&node).err()
        };
        assert_eq!([unmet("made", "shop", false), unmet("certs", "any", false)], [None, None]);
        assert_eq!(unmet("made", "other", false), Some(VolumeMismatch::Foreign));
        assert_eq!(unmet("made", "shop", true), Some(VolumeMismatch::OtherModes(modes)));
        assert_eq!(unmet("certs", "any", true), Some(VolumeMismatch::ReadOnly));
        assert_eq!(unmet("gone", "any", false), Some(VolumeMismatch::Absent));
    }
}
