//! Allocations' own networks: a network namespace that a mount keeps alive, and what connects it to the world.
//!
//! Every step may be repeated, so an agent that dies halfway leaves nothing that the next cannot finish or undo.
//!
//! | Module | Job |
//! |---|---|
//! | `networks` | [`Networks`]: all the networks of a node, and the modes that it offers |
//! | `namespace` | [`NetworkNamespace`]: one allocation's network, and its record on disk |
//! | `spec` | [`NetworkSpec`]: what a group asks for |
//! | `bridge` | `mode = "bridge"`: addresses, links and which firewall rules they need |
//! | `cni` | `mode = "cni/NAME"`: runs the operator's plugins |
//! | `internal` | [`internal_subnets`]: where the machine's containers and groups are |
//! | `untrusted` | The firewall for jobs outside `trusted_namespaces` |
//! | `metadata` | Its rules for the cloud's metadata service |
//! | `probe` | Whether a published port answers |
//! | `conntrack` | Deletes the UDP flows that follow an old rule |
//! | `firewall_changes` | When the firewall's rules must be read again |
//! | `netlink`, `firewall`, `command`, `host` | Links and routes; `iptables`; running a program; the machine's lock |

mod bridge;
mod cni;
mod command;
mod conntrack;
mod error;
mod firewall;
mod firewall_changes;
mod host;
mod internal;
mod metadata;
mod namespace;
mod netlink;
mod networks;
mod probe;
mod spec;
mod untrusted;

pub use self::cni::{allowed_namespaces, plugin_versions};
pub use self::error::NetworkError;
pub use self::internal::internal_subnets;
pub use self::namespace::NetworkNamespace;
pub use self::networks::{Networks, modes};
pub use self::spec::{NetworkSpec, PortMapping};
pub use self::untrusted::{UNTRUSTED_GID, check_firewall};

/// The name of the link inside a group's network.
pub const INTERFACE: &str = "eth0";
