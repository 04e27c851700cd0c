//! Whether a port that a group's network publishes on its node answers.

use std::fmt;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a node found when it tried a published port.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PortProbe {
    pub label: String,
    /// Where the port is on the node.
    pub address: SocketAddr,
    /// The port inside the group's network.
    pub to: u16,
    /// `None` if it answers.
    pub fault: Option<PortFault>,
}

/// Why a published port does not answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PortFault {
    NotListening,
    /// A task listens, but only on the group's own loopback.
    LoopbackOnly,
    /// The node's firewall has lost the group's rules.
    RulesMissing,
    /// A task listens, and a connection from the node fails with this error.
    Blocked(String),
}

impl fmt::Display for PortProbe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { label, address, to, fault } = self;
        write!(f, "port {label:?} ({address}) ")?;
        let Some(fault) = fault else { return f.write_str("answers") };
        f.write_str("does not answer: ")?;
        match fault {
            PortFault::NotListening => write!(f, "nothing listens on port {to} in the group's network"),
            PortFault::LoopbackOnly => write!(f, "its task listens on port {to} only at localhost, and not at 0.0.0.0"),
            PortFault::RulesMissing => f.write_str("the node's firewall has lost its rules; the agent's log says more"),
            PortFault::Blocked(cause) => {
                write!(f, "its task listens, but the node's firewall lets no connection through: {cause}")
            }
        }
    }
}
