//! Why a network cannot be set up or removed.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("the agent does not run as root")]
    NotRoot,
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(transparent)]
    ReadRecord(io::Error),
    #[error("cannot make a namespace: {0}")]
    CreateNamespace(io::Error),
    #[error("cannot {action} {subject}: {cause}")]
    Netlink { action: &'static str, subject: String, cause: io::Error },

    #[error("`{0}` is not installed")]
    NotInstalled(&'static str),
    #[error("cannot run {program}: {cause}")]
    Run { program: String, cause: io::Error },
    #[error("{program} took over {limit:?}")]
    TimedOut { program: String, limit: Duration },
    #[error("{program} failed: {output}")]
    Failed { program: String, output: String },

    #[error("the bridge has only IPv4, and the node gives out ports at {0}")]
    BridgeIpv6(IpAddr),
    #[error("the interface {interface} uses {subnet} already: choose another bridge_network_subnet")]
    SubnetInUse { interface: String, subnet: String },
    #[error("every address of {subnet} is in use")]
    SubnetFull { subnet: String },

    #[error("the node has no CNI network {0:?}")]
    NoCniNetwork(String),
    #[error(
        "the CNI network {0:?} is only for `trusted_namespaces`, and those in its file's `drover.allowed_namespaces`"
    )]
    CniNamespaceNotAllowed(String),
    #[error("the CNI plugin {0:?} is not in the node's cni_path")]
    NoCniPlugin(String),
    #[error("the CNI argument {0} holds a `;`")]
    CniArgument(String),
    #[error("the CNI argument {0:?} could pass for one that the node sets, so it is only for `trusted_namespaces`")]
    ReservedCniArgument(String),
    #[error("a CNI plugin's result: {0}")]
    CniResult(serde_json::Error),
}

impl NetworkError {
    /// For `map_err`.
    pub(crate) fn file(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.as_ref().to_owned(), cause }
    }
}
