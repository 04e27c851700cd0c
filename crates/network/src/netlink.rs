//! Links, addresses and routes, over netlink. Each call says which `ip` command it matches.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::Duration;

use futures_util::{TryFutureExt, TryStreamExt};
use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::{Handle, LinkBridge, LinkBridgePort, LinkUnspec, LinkVeth, RouteMessageBuilder};
use rustix::thread::LinkNameSpaceType;
use tokio::sync::oneshot;

use crate::NetworkError;

const TIME_MAX: Duration = Duration::from_secs(60);

const PAIRS: [InfoKind; 3] = [InfoKind::Veth, InfoKind::Netkit, InfoKind::Tun];

pub(crate) type MacAddress = [u8; 6];

/// A network interface.
#[derive(Default)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub kind: LinkKind,
    /// The index of the bridge that it is a port of.
    pub bridge: Option<u32>,
    pub mac: Vec<u8>,
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum LinkKind {
    Bridge,
    /// One end of a pair, whose other end is in a container or a virtual machine: a veth or a tap.
    Pair,
    #[default]
    Other,
}

/// A route that leaves by one link.
pub(crate) struct Route {
    /// `None` for a default route.
    pub destination: Option<IpNet>,
    /// The link's index.
    pub link: u32,
}

impl Route {
    fn parse(message: RouteMessage) -> Option<Self> {
        let prefix = message.header.destination_prefix_length;
        let mut destination = None;
        let mut link = None;
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(ip)) => destination = IpNet::new(ip.into(), prefix).ok(),
                RouteAttribute::Destination(RouteAddress::Inet6(ip)) => {
                    destination = IpNet::new(ip.into(), prefix).ok()
                }
                RouteAttribute::Oif(index) => link = Some(index),
                _ => {}
            }
        }
        (message.header.kind == RouteType::Unicast).then_some(Self { destination, link: link? })
    }
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self { index: message.header.index, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Controller(index) => link.bridge = Some(index),
                LinkAttribute::Address(mac) => link.mac = mac,
                LinkAttribute::LinkInfo(info) if info.contains(&LinkInfo::Kind(InfoKind::Bridge)) => {
                    link.kind = LinkKind::Bridge;
                }
                LinkAttribute::LinkInfo(info)
                    if PAIRS.iter().any(|kind| info.contains(&LinkInfo::Kind(kind.clone()))) =>
                {
                    link.kind = LinkKind::Pair;
                }
                _ => {}
            }
        }
        link
    }
}

/// A netlink socket in one network namespace.
///
/// The socket has a thread of its own. The kernel does a request's work in the call that sends it, and may wait
/// seconds there for its lock on all links, which must not hold up one of the runtime's threads.
pub(crate) struct Netlink {
    handle: Handle,
    _thread_exits_on_drop: oneshot::Sender<()>,
}

impl Netlink {
    /// In the agent's own namespace.
    pub(crate) async fn host() -> Result<Self, NetworkError> {
        Self::open(None).await
    }

    /// In the namespace that is mounted at `path`.
    pub(crate) async fn inside(path: &Path) -> Result<Self, NetworkError> {
        Self::open(Some(open_namespace(path)?)).await
    }

    async fn open(namespace: Option<File>) -> Result<Self, NetworkError> {
        let (report, opened) = oneshot::channel();
        let (keep_alive, released) = oneshot::channel();
        let serve = move || match connect(namespace) {
            Ok((runtime, connection, handle)) => {
                report.send(Ok(handle)).ok();
                runtime.block_on(futures_util::future::select(connection, released));
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let opening = async {
            std::thread::Builder::new().name("netlink".into()).spawn(serve)?;
            opened.await.map_err(io::Error::other)?
        };
        let failed = |cause| NetworkError::Netlink { action: "open", subject: "a netlink socket".into(), cause };
        Ok(Self { handle: opening.await.map_err(failed)?, _thread_exits_on_drop: keep_alive })
    }

    /// `ip -4 address show`, with the links that have no address too.
    pub(crate) async fn links(&self) -> Result<Vec<Link>, NetworkError> {
        let links = self.handle.link().get().execute().map_ok(Link::from).try_collect();
        let mut links: Vec<Link> = request("list", "the links", links).await?;
        let addresses: Vec<_> =
            request("list", "the addresses", self.handle.address().get().execute().try_collect()).await?;
        for message in addresses {
            let index = message.header.index;
            // The library skips a link that it cannot decode, and that link's addresses must still count as in use.
            let position = links.iter().position(|link| link.index == index).unwrap_or_else(|| {
                links.push(Link { index, name: format!("#{index}"), ..Link::default() });
                links.len() - 1
            });
            links[position].addresses.extend(message.attributes.iter().filter_map(|attribute| match attribute {
                AddressAttribute::Local(IpAddr::V4(address)) => Some(address),
                _ => None,
            }));
        }
        Ok(links)
    }

    /// `ip route show table all`, for IPv4 and IPv6.
    pub(crate) async fn routes(&self) -> Result<Vec<Route>, NetworkError> {
        let mut routes = Vec::new();
        for family in [RouteMessageBuilder::<Ipv4Addr>::new().build(), RouteMessageBuilder::<Ipv6Addr>::new().build()] {
            let messages = self.handle.route().get(family).execute().try_collect::<Vec<_>>();
            routes.extend(request("list", "the routes", messages).await?.into_iter().filter_map(Route::parse));
        }
        Ok(routes)
    }

    /// `ip link add NAME address MAC type bridge`
    pub(crate) async fn add_bridge(&self, name: &str, mac: MacAddress) -> Result<(), NetworkError> {
        let bridge = LinkBridge::new(name).address(mac.into()).build();
        request("add the bridge", name, self.handle.link().add(bridge).execute()).await
    }

    /// `ip link add NAME type veth peer name PEER address MAC netns PATH`
    pub(crate) async fn add_veth(
        &self,
        name: &str,
        peer: &str,
        mac: MacAddress,
        path: &Path,
    ) -> Result<(), NetworkError> {
        let namespace = open_namespace(path)?;
        let far_end = LinkUnspec::new_with_name(peer).address(mac.into()).setns_by_fd(namespace.as_raw_fd()).build();
        let pair = LinkVeth::new(name, peer).set_info_data(InfoData::Veth(InfoVeth::Peer(far_end))).build();
        request("add the link", name, self.handle.link().add(pair).execute()).await
    }

    /// `ip link set NAME up`
    pub(crate) async fn set_up(&self, name: &str) -> Result<(), NetworkError> {
        let change = LinkUnspec::new_with_name(name).up().build();
        request("bring up", name, self.handle.link().set(change).execute()).await
    }

    /// `ip link set NAME master BRIDGE up`, and then `type bridge_slave hairpin on`
    pub(crate) async fn add_to_bridge(&self, name: &str, bridge: &str) -> Result<(), NetworkError> {
        let index = self.index(name).await?;
        let join = LinkUnspec::new_with_index(index).controller(self.index(bridge).await?).up().build();
        request("add a port to", bridge, self.handle.link().set(join).execute()).await?;
        let hairpin = LinkBridgePort::new(index).hairpin(true).build();
        request("set hairpin mode on", name, self.handle.link().set_port(hairpin).execute()).await
    }

    /// `ip link delete NAME`
    pub(crate) async fn delete_link(&self, name: &str) -> Result<(), NetworkError> {
        request("delete the link", name, self.handle.link().del(self.index(name).await?).execute()).await
    }

    /// `ip address replace ADDRESS/PREFIX dev NAME`
    pub(crate) async fn replace_address(&self, name: &str, address: Ipv4Addr, prefix: u8) -> Result<(), NetworkError> {
        let mut change = self.handle.address().add(self.index(name).await?, address.into(), prefix).replace();
        // The library adds a broadcast address, and `ip` does not.
        change.message_mut().attributes.retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
        request("give an address to", name, change.execute()).await
    }

    /// `ip route add default via GATEWAY`
    pub(crate) async fn add_default_route(&self, gateway: Ipv4Addr) -> Result<(), NetworkError> {
        let route = route().gateway(gateway).build();
        request("add a default route via", gateway, self.handle.route().add(route).execute()).await
    }

    /// `ip route replace ADDRESS/32 dev NAME src SOURCE`
    pub(crate) async fn replace_route(
        &self,
        address: Ipv4Addr,
        name: &str,
        source: Ipv4Addr,
    ) -> Result<(), NetworkError> {
        let route = host_route(address, self.index(name).await?).pref_source(source).build();
        request("add a route to", address, self.handle.route().add(route).replace().execute()).await
    }

    /// `ip route delete ADDRESS/32 dev NAME`
    pub(crate) async fn delete_route(&self, address: Ipv4Addr, name: &str) -> Result<(), NetworkError> {
        let route = host_route(address, self.index(name).await?).build();
        request("delete the route to", address, self.handle.route().del(route).execute()).await
    }

    async fn index(&self, name: &str) -> Result<u32, NetworkError> {
        let mut found = std::pin::pin!(self.handle.link().get().match_name(name).execute());
        let first = found.try_next().and_then(async |link| link.ok_or(rtnetlink::Error::RequestFailed));
        Ok(request("find the link", name, first).await?.header.index)
    }
}

type Connection = rtnetlink::proto::Connection<rtnetlink::packet_route::RouteNetlinkMessage>;

/// Moves the calling thread into `namespace` for good, and opens a socket there.
fn connect(namespace: Option<File>) -> io::Result<(tokio::runtime::Runtime, Connection, Handle)> {
    if let Some(namespace) = namespace {
        rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (connection, handle, _) = runtime.block_on(async { rtnetlink::new_connection() })?;
    Ok((runtime, connection, handle))
}

fn open_namespace(path: &Path) -> Result<File, NetworkError> {
    File::open(path).map_err(NetworkError::file("open", path))
}

/// `boot` is the protocol that `ip` gives a route, so it also matches the routes of release 0.2.
fn route() -> RouteMessageBuilder<Ipv4Addr> {
    RouteMessageBuilder::<Ipv4Addr>::new().protocol(RouteProtocol::Boot)
}

fn host_route(address: Ipv4Addr, link: u32) -> RouteMessageBuilder<Ipv4Addr> {
    route().destination_prefix(address, 32).output_interface(link).scope(RouteScope::Link)
}

async fn request<T>(
    action: &'static str,
    subject: impl ToString,
    response: impl Future<Output = Result<T, rtnetlink::Error>>,
) -> Result<T, NetworkError> {
    let cause = match tokio::time::timeout(TIME_MAX, response).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(rtnetlink::Error::NetlinkError(refusal))) => refusal.to_io(),
        Ok(Err(other)) => io::Error::other(other),
        Err(elapsed) => elapsed.into(),
    };
    Err(NetworkError::Netlink { action, subject: subject.to_string(), cause })
}
