//! From where the node connects to an address that a job names, for an artifact or a check.
//!
//! The agent reaches its machine's loopback and every group on it. A job outside `trusted_namespaces` gets no further
//! through the agent than its own tasks would.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use drover_model::job::{DOCKER, HOST_MODE, Task};
use ipnet::Ipv4Net;
use rustix::thread::LinkNameSpaceType;
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::Command;

use crate::allocation::Allocation;
use crate::site::Site;

const UNTRUSTED: &str = "the job's namespace is not in the node's `trusted_namespaces`";

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum NetworkAccess {
    #[default]
    Node,
    /// From inside the group's own network namespace, which is mounted at this path.
    Group(PathBuf),
    /// From the node, but not to its loopback or its bridge. The container's own network does not exist until it starts.
    Container { bridge: Ipv4Net },
}

impl NetworkAccess {
    pub(crate) fn of(site: &Site, work: &Allocation) -> Self {
        let shares_nodes = |task: &Task| {
            task.driver != DOCKER || task.config.get("network_mode").is_some_and(|mode| mode == HOST_MODE)
        };
        if site.config.trusts(&work.job.namespace) {
            Self::Node
        } else if work.group().own_network().is_some() {
            Self::Group(site.ground.plot(work.id()).namespace())
        } else if work.group().tasks.iter().any(shares_nodes) {
            Self::Node
        } else {
            let (base, prefix) = site.config.isolation.bridge_subnet;
            Self::Container { bridge: Ipv4Net::new(base, prefix).unwrap_or_default() }
        }
    }

    /// Refuses addresses that only the node could reach, where no namespace does that.
    pub(crate) fn check(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        let Self::Container { bridge } = self else { return Ok(()) };
        let is_inside = |ip: IpAddr| {
            ip.is_loopback() || ip.is_unspecified() || matches!(ip, IpAddr::V4(ip) if bridge.contains(&ip))
        };
        if addresses.iter().any(|address| is_inside(address.ip().to_canonical())) {
            let why = format!("that address is inside the node, and {UNTRUSTED}");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        Ok(())
    }

    /// Tries the addresses in turn.
    pub(crate) async fn connect(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        self.check(addresses)?;
        let Self::Group(namespace) = self else { return TcpStream::connect(addresses).await };
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for &address in addresses {
            match async { socket_in(namespace, address)?.connect(address).await }.await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        Err(io::Error::new(failure.kind(), format!("{failure}, from the group's own network, since {UNTRUSTED}")))
    }

    /// Has a program run where [`Self::connect`] connects from. Its addresses must pass [`Self::check`] too.
    pub(crate) fn confine(&self, command: &mut Command) -> io::Result<()> {
        if let Self::Group(path) = self {
            let namespace = File::open(path)?;
            // SAFETY: it makes one system call.
            unsafe { command.pre_exec(move || join(&namespace)) };
        }
        Ok(())
    }
}

/// Moves the calling thread into a network namespace.
pub(crate) fn join(namespace: &File) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// A socket stays in the namespace where it was made. A thread that ends at once makes it, so that none of the agent's
/// stays inside.
fn socket_in(namespace: &Path, address: SocketAddr) -> io::Result<TcpSocket> {
    let make = || {
        join(&File::open(namespace)?)?;
        if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
    };
    std::thread::scope(|scope| scope.spawn(make).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_gets_nothing_from_the_nodes_loopback_or_bridge() {
        let access = NetworkAccess::Container { bridge: "172.26.64.0/20".parse().unwrap() };
        let passes = |ip: &str| access.check(&[SocketAddr::new(ip.parse().unwrap(), 80)]).is_ok();
        assert!(["192.0.2.1", "172.26.80.1", "2001:db8::1"].into_iter().all(passes));
        assert!(!["127.0.0.2", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", "172.26.70.3"].into_iter().any(passes));
    }
}
