//! What the settings say about the machine.

use std::ops::RangeInclusive;

use drover_model::node::Reserved;
use drover_model::{Mhz, Mib};

/// Each value that is set replaces what would be measured.
#[derive(Debug, Clone)]
pub struct MachineConfig {
    pub cpu: Option<Mhz>,
    pub memory: Option<Mib>,
    pub disk: Option<Mib>,
    /// The cores that tasks may be given for themselves; without it, all that the agent may run on.
    pub reservable_cores: Option<Vec<u16>>,
    pub reserved: Reserved,
    /// Where ports are given by default; without it, the interface of the default route.
    pub network_interface: Option<String>,
    pub prefer_ipv6: bool,
    pub host_networks: Vec<HostNetwork>,
    pub dynamic_ports: RangeInclusive<u16>,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            cpu: None,
            memory: None,
            disk: None,
            reservable_cores: None,
            reserved: Reserved::default(),
            network_interface: None,
            prefer_ipv6: false,
            host_networks: Vec::new(),
            dynamic_ports: drover_model::node::Capacity::default().dynamic_ports,
        }
    }
}

/// The addresses that are on `interface` and within `cidr`, as far as either is given.
#[derive(Debug, Clone, Default)]
pub struct HostNetwork {
    pub name: String,
    pub interface: Option<String>,
    pub cidr: Option<String>,
    pub reserved_ports: Vec<RangeInclusive<u16>>,
}
