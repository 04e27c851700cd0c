//! What a task reserves on its node.

use drover_derive::spec;
use serde::{Deserialize, Serialize};

use super::{Affinity, Constraint, Network};
use crate::{Mhz, Mib};

/// A task's `resources` block.
#[spec]
pub struct Resources {
    /// Zero when `cores` are reserved instead.
    #[spec(json = "CPU", default = Mhz(100))]
    pub cpu: Mhz,
    /// Whole cores for this task alone.
    pub cores: u32,
    #[spec(json = "MemoryMB", default = Mib(300))]
    pub memory: Mib,
    /// The memory limit, if it is above what is reserved.
    #[spec(json = "MemoryMaxMB", zero_is_unset)]
    pub memory_max: Option<MemoryMax>,
    #[spec(json = "SecretsMB", zero_is_unset)]
    pub secrets: Option<Mib>,
    /// The deprecated place for a group's `network`.
    #[spec(hcl = "network")]
    pub networks: Vec<Network>,
    #[spec(hcl = "device")]
    pub devices: Vec<Device>,
    #[spec(json = "NUMA")]
    pub numa: Option<Numa>,
    /// Deprecated in favour of the group's `ephemeral_disk`.
    #[spec(json = "DiskMB", in_place)]
    pub disk: Mib,
    /// Deprecated, and ignored.
    #[spec(json = "IOPS", in_place)]
    pub iops: u32,
}

impl Resources {
    /// `memory_max`, unless it is unset or unlimited.
    pub fn memory_ceiling(&self) -> Option<Mib> {
        self.memory_max?.0.try_into().ok().map(Mib)
    }
}

/// A size in mebibytes, or [`Self::UNLIMITED`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MemoryMax(i64);

impl MemoryMax {
    pub const UNLIMITED: Self = Self(-1);
}

/// The `device` block.
#[spec]
pub struct Device {
    #[spec(label)]
    pub name: String,
    #[spec(default = 1)]
    pub count: u32,
    #[spec(hcl = "constraint")]
    pub constraints: Vec<Constraint>,
    #[spec(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
}

/// The `numa` block.
#[spec]
pub struct Numa {
    pub affinity: NumaAffinity,
    pub devices: Vec<String>,
}

/// How strictly a task's cores must share a NUMA node.
#[spec]
pub enum NumaAffinity {
    None,
    Prefer,
    Require,
}
