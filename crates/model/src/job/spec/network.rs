//! Networks and ports.

use drover_derive::spec;

use super::Texts;

/// The mode in which tasks share their node's network.
pub const HOST_MODE: &str = "host";
/// The mode in which a group has a network of its own, on its node's bridge.
pub const BRIDGE_MODE: &str = "bridge";
/// The mode in which a group has only its own loopback.
pub const NONE_MODE: &str = "none";
/// The prefix of a mode that names a network which CNI plugins set up.
pub const CNI_PREFIX: &str = "cni/";
/// The host network of a port that names none.
pub const DEFAULT_HOST_NETWORK: &str = "default";

/// The `network` block.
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
    /// Deprecated, and ignored.
    #[spec(json = "MBits", in_place)]
    pub mbits: u32,
}

/// The `port` block.
#[spec]
pub struct Port {
    #[spec(label)]
    pub label: String,
    /// The port number on the host; zero for a dynamic port.
    #[spec(hcl = "static")]
    pub value: u16,
    /// The port number inside the task's own network; zero or -1 for the same as on the host.
    pub to: i32,
    #[spec(default = DEFAULT_HOST_NETWORK.into())]
    pub host_network: String,
    pub ignore_collision: bool,
}

/// The resolver settings of a group's network.
#[spec]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

impl Dns {
    /// These settings, with each list that is empty taken from `fallback`.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        let pick = |own: Vec<String>, fallback| if own.is_empty() { fallback } else { own };
        Self {
            servers: pick(self.servers, fallback.servers),
            searches: pick(self.searches, fallback.searches),
            options: pick(self.options, fallback.options),
        }
    }
}

/// Extra arguments for CNI plugins.
#[spec]
pub struct Cni {
    pub args: Texts,
}

impl Network {
    /// The static ports, then the dynamic ones.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.reserved_ports.iter().chain(&self.dynamic_ports)
    }
}

impl Port {
    /// The port number on the host, if the port is static.
    pub fn static_port(&self) -> Option<u16> {
        (self.value != 0).then_some(self.value)
    }

    /// The port number that the task listens on, if it differs from the one on the host.
    pub fn mapped_to(&self) -> Option<u16> {
        u16::try_from(self.to).ok().filter(|&to| to != 0)
    }
}
