//! Networks and ports.

use drover_derive::spec;

use super::Texts;

/// The mode in which tasks share their node's network.
pub const HOST_MODE: &str = "host";
/// The mode in which a group has a network of its own, on its node's bridge.
pub const BRIDGE_MODE: &str = "bridge";
/// The mode in which a group has only its own loopback.
pub const NONE_MODE: &str = "none";
/// Comes before the name of a network that CNI plugins set up.
pub const CNI_PREFIX: &str = "cni/";
/// The host network of a port that names none.
pub const DEFAULT_HOST_NETWORK: &str = "default";

#[spec(dropped = ["Device", "CIDR", "IP"])]
pub struct Network {
    /// `host`, `bridge`, `none` or `cni/NAME`.
    #[spec(default = HOST_MODE.into())]
    pub mode: String,
    /// The ports with a `static` number.
    #[spec(json_only)]
    pub reserved_ports: Vec<Port>,
    #[spec(hcl = "port")]
    pub dynamic_ports: Vec<Port>,
    #[spec(run_time)]
    pub hostname: Option<String>,
    #[spec(json = "DNS", run_time)]
    pub dns: Option<Dns>,
    #[spec(json = "CNI", run_time)]
    pub cni: Option<Cni>,
    /// Retired.
    #[spec(json = "MBits", in_place)]
    pub mbits: u32,
}

#[spec]
pub struct Port {
    #[spec(label)]
    pub label: String,
    /// The number on the node; zero to have one drawn.
    #[spec(hcl = "static")]
    pub value: u16,
    /// The number inside the task's own network; zero or -1 for the same as on the node.
    pub to: i32,
    #[spec(default = DEFAULT_HOST_NETWORK.into())]
    pub host_network: String,
    pub ignore_collision: bool,
}

#[spec]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

#[spec]
pub struct Cni {
    pub args: Texts,
}

impl Network {
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.reserved_ports.iter().chain(&self.dynamic_ports)
    }
}

impl Port {
    /// The number that it must have on the node, if it is static.
    pub fn fixed(&self) -> Option<u16> {
        (self.value != 0).then_some(self.value)
    }

    /// The number that the task listens on, if that is not the one on the node.
    pub fn mapped_to(&self) -> Option<u16> {
        u16::try_from(self.to).ok().filter(|&to| to != 0)
    }
}
