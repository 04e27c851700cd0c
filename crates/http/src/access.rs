//! From where the node connects to an address that a job names, for an artifact or a check.
//!
//! The agent can reach its machine's loopback and every group on it. A job outside `trusted_namespaces` must get no
//! further through the agent than its own tasks would.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use ipnet::IpNet;
use tokio::net::TcpStream;

const UNTRUSTED: &str = "the job's namespace is not in the node's `trusted_namespaces`";

/// The network that a connection is made from, and the addresses that it may go to.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum NetworkAccess {
    /// From the machine's own network, to any address. Only this kind may use a proxy.
    #[default]
    Node,
    /// From inside a group's network namespace, which is mounted at this path.
    #[cfg(target_os = "linux")]
    Group(std::path::PathBuf),
    /// From the node, but not to its containers and groups, as for an untrusted task in the host network.
    Host(InternalSubnets),
    /// From the node, but not to its loopback or to its containers and groups. It stands in for a container's network,
    /// which does not exist until the container starts.
    Container(InternalSubnets),
}

type SubnetLookup = dyn Fn() -> BoxFuture<'static, io::Result<Vec<IpNet>>> + Send + Sync;

/// Lists the subnets of a node's containers and groups. It is asked for each connection, since networks come and go.
#[derive(Clone)]
pub struct InternalSubnets(Arc<SubnetLookup>);

impl InternalSubnets {
    pub fn new<F>(lookup: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Vec<IpNet>>> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(lookup())))
    }

    /// A list that never changes.
    pub fn fixed(subnets: Vec<IpNet>) -> Self {
        Self::new(move || std::future::ready(Ok(subnets.clone())))
    }
}

impl std::fmt::Debug for InternalSubnets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("InternalSubnets").finish_non_exhaustive()
    }
}

impl PartialEq for InternalSubnets {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

fn forbidden(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, format!("that address is {what}, and {UNTRUSTED}"))
}

impl NetworkAccess {
    /// Unless the access is the node's own, refuses cloud metadata, and what only the node could reach.
    pub async fn check(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        let ips = || addresses.iter().map(|address| address.ip().to_canonical());
        if *self != Self::Node && ips().any(is_cloud_metadata) {
            return Err(forbidden("link-local or a cloud's metadata service"));
        }
        let (Self::Host(InternalSubnets(lookup)) | Self::Container(InternalSubnets(lookup))) = self else {
            return Ok(());
        };
        let subnets = lookup().await?;
        let is_internal = ips().any(|ip| subnets.iter().any(|subnet| subnet.contains(&ip)));
        let is_denied_loopback = matches!(self, Self::Container(_)) && ips().any(is_local);
        if is_internal || is_denied_loopback {
            return Err(forbidden("inside the node"));
        }
        Ok(())
    }

    /// Checks the addresses, and tries them in turn.
    pub async fn connect(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        self.check(addresses).await?;
        match self {
            Self::Node => TcpStream::connect(addresses).await,
            #[cfg(target_os = "linux")]
            Self::Group(namespace) => netns::connect(namespace, addresses).await,
            Self::Host(_) | Self::Container(_) => {
                let stream = TcpStream::connect(addresses).await?;
                // A network may have been created at that address while the connection was being tried.
                self.check(addresses).await.map(|()| stream)
            }
        }
    }

    /// Makes a program run in the network that [`Self::connect`] connects from. The caller must still
    /// [`check`](Self::check) the addresses that the program will use.
    #[cfg(target_os = "linux")]
    pub fn confine(&self, command: &mut tokio::process::Command) -> io::Result<()> {
        if let Self::Group(path) = self {
            let namespace = std::fs::File::open(path)?;
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(move || netns::enter(&namespace)) };
        }
        Ok(())
    }
}

/// Whether a connection to `ip` stays on this machine. The kernel takes the unspecified address for loopback.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}

/// The addresses at which a cloud hands out its machine's credentials.
pub const CLOUD_METADATA: [IpNet; 8] = [
    // Most clouds use a link-local address.
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    // Alibaba, Azure and Oracle.
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)), 32),
    // Amazon twice, and Google.
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)), 128),
];

pub(crate) fn is_cloud_metadata(ip: IpAddr) -> bool {
    CLOUD_METADATA.iter().any(|subnet| subnet.contains(&ip.to_canonical()))
}

#[cfg(target_os = "linux")]
mod netns {
    use std::fs::File;
    use std::io;
    use std::net::SocketAddr;
    use std::os::fd::AsFd;
    use std::path::Path;

    use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
    use tokio::net::{TcpSocket, TcpStream};

    use super::UNTRUSTED;

    pub(super) async fn connect(namespace: &Path, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for &address in addresses {
            match async { socket_in(namespace, address)?.connect(address).await }.await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        Err(io::Error::new(failure.kind(), format!("{failure}, from the group's own network, since {UNTRUSTED}")))
    }

    /// Moves the calling thread into a network namespace.
    pub(super) fn enter(namespace: &File) -> io::Result<()> {
        Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// A socket stays in the namespace where it was created. A short-lived thread creates it, so that none of the
    /// runtime's threads is left inside.
    fn socket_in(namespace: &Path, address: SocketAddr) -> io::Result<TcpSocket> {
        let create = || {
            enter(&File::open(namespace)?)?;
            if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
        };
        std::thread::scope(|scope| scope.spawn(create).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn passes(access: &NetworkAccess, ip: &str) -> bool {
        access.check(&[SocketAddr::new(ip.parse().unwrap(), 80)]).await.is_ok()
    }

    #[tokio::test]
    async fn a_container_gets_nothing_from_the_nodes_loopback_or_bridges() {
        let subnets = ["172.26.64.0/20", "2001:db8:1::/64"].map(|subnet| subnet.parse().unwrap());
        let access = NetworkAccess::Container(InternalSubnets::fixed(subnets.into()));
        for ip in ["192.0.2.1", "172.26.80.1", "2001:db8::1"] {
            assert!(passes(&access, ip).await, "{ip}");
        }
        for ip in ["127.0.0.2", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", "::ffff:172.26.70.3", "2001:db8:1::2"] {
            assert!(!passes(&access, ip).await, "{ip}");
        }
    }

    #[tokio::test]
    async fn a_task_in_the_host_network_gets_the_loopback_but_not_the_bridges_or_metadata() {
        let access = NetworkAccess::Host(InternalSubnets::fixed(vec!["172.26.64.0/20".parse().unwrap()]));
        for (ip, expected) in [("127.0.0.1", true), ("192.0.2.1", true), ("172.26.70.3", false), ("169.254.0.1", false)]
        {
            assert_eq!(passes(&access, ip).await, expected, "{ip}");
        }
    }

    #[tokio::test]
    async fn a_container_gets_nothing_while_the_subnets_cannot_be_listed() {
        let failing = InternalSubnets::new(|| async { Err(io::ErrorKind::TimedOut.into()) });
        assert!(!passes(&NetworkAccess::Container(failing), "192.0.2.1").await);
    }

    #[tokio::test]
    async fn only_the_nodes_own_access_passes_a_metadata_address() {
        assert!(passes(&NetworkAccess::Node, "169.254.0.1").await);
        assert!(!passes(&NetworkAccess::Container(InternalSubnets::fixed(Vec::new())), "169.254.0.1").await);
        #[cfg(target_os = "linux")]
        assert!(!passes(&NetworkAccess::Group("namespace".into()), "169.254.0.1").await);
    }

    #[test]
    fn metadata_addresses_are_recognised() {
        let is_metadata = |text: &str| is_cloud_metadata(text.parse().unwrap());
        assert!(["169.254.0.1", "::ffff:169.254.0.1", "fe80::1"].into_iter().all(is_metadata));
        assert!(!["127.0.0.1", "10.0.0.1", "::1"].into_iter().any(is_metadata));
    }
}
