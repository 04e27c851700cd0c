//! Disks and volumes.

use drover_derive::spec;

use crate::Mib;
use crate::job::Nanos;

/// The `ephemeral_disk` block: the space of an allocation's directory.
#[spec]
pub struct EphemeralDisk {
    #[spec(json = "SizeMB", default = Mib(300))]
    pub size: Mib,
    pub sticky: bool,
    pub migrate: bool,
}

impl EphemeralDisk {
    /// Whether an allocation's data passes to its replacement.
    pub fn is_kept(&self) -> bool {
        self.sticky || self.migrate
    }
}

/// A group's `volume` block.
#[spec]
pub struct Volume {
    #[spec(label)]
    pub name: String,
    #[spec(hcl = "type", json = "Type")]
    pub kind: VolumeKind,
    pub source: String,
    pub read_only: bool,
    pub sticky: bool,
    pub per_alloc: bool,
    /// Whether the data is not worth waiting for, so that the group makes no claim on the volume.
    #[spec(since = 3, servers_only, in_place)]
    pub disposable: bool,
    pub access_mode: Option<String>,
    pub attachment_mode: Option<String>,
    pub mount_options: Option<MountOptions>,
}

/// A volume's `type`.
#[spec]
pub enum VolumeKind {
    Host,
    Csi,
}

/// The `mount_options` of a CSI volume.
#[spec]
pub struct MountOptions {
    #[spec(json = "FSType")]
    pub fs_type: Option<String>,
    pub mount_flags: Vec<String>,
}

/// A task's `volume_mount` block.
#[spec]
pub struct VolumeMount {
    pub volume: String,
    pub destination: String,
    pub read_only: bool,
    pub propagation_mode: Propagation,
    #[spec(json = "SELinuxLabel")]
    pub selinux_label: Option<String>,
}

/// A mount's `propagation_mode`.
#[spec]
pub enum Propagation {
    Private,
    #[spec(word = "host-to-task")]
    HostToTask,
    Bidirectional,
}

/// A task's `csi_plugin` block.
#[spec]
pub struct CsiPlugin {
    #[spec(json = "ID")]
    pub id: String,
    #[spec(hcl = "type", json = "Type")]
    pub kind: String,
    pub mount_dir: Option<String>,
    pub stage_publish_base_dir: Option<String>,
    #[spec(zero_is_unset)]
    pub health_timeout: Option<Nanos>,
}
