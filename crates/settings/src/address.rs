//! The addresses that an agent listens on, advertises and joins.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use drover_hcl::{Diagnostic, Node};

use crate::section::Section;
use crate::value::{FromNode, Result, error_at};

const HTTP_PORT: u16 = 4646;
const RPC_PORT: u16 = 4647;
/// Nomad's Serf port. Join addresses written for Nomad name it, and are taken to mean [`RPC_PORT`].
const GOSSIP_PORT: u16 = 4648;

/// What the settings need to know of the machine.
pub(crate) struct Host {
    pub(crate) name: String,
    /// Each address, with the name of its interface.
    pub(crate) addresses: Vec<(String, IpAddr)>,
}

/// Why a text cannot be an address to join or to advertise.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAddress {
    #[error("{0} is not an address that others can dial")]
    Unspecified(IpAddr),
    #[error("`{0}` is not a host, or a host and port")]
    Malformed(String),
    #[error("drover cannot discover servers through a cloud or a program; list their addresses")]
    AutoJoin,
}

/// One address at which the API is served.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HttpListener {
    pub address: SocketAddr,
    pub tls: bool,
}

/// The addresses as written, before defaults fill the gaps.
#[derive(Default)]
pub(crate) struct Addresses {
    bind: Option<IpAddr>,
    pub(crate) http: Endpoint,
    pub(crate) rpc: Endpoint,
}

#[derive(Default)]
pub(crate) struct Endpoint {
    listen: Vec<IpAddr>,
    port: Option<u16>,
    advertise: Option<(String, Option<u16>)>,
}

impl Addresses {
    pub(crate) fn read(&mut self, section: &mut Section<'_>, host: &Host) {
        let one_ip = |node: &Node| host.ip(node, &host.expand(node)?);
        section.set_with("bind_addr", &mut self.bind, |node| one_ip(node).map(Some));
        section.block("addresses", |addresses| {
            addresses.set_with("http", &mut self.http.listen, |node| {
                host.expand(node)?.split_whitespace().map(|word| host.ip(node, word)).collect()
            });
            addresses.set_with("rpc", &mut self.rpc.listen, |node| Ok(vec![one_ip(node)?]));
            addresses.ignore("serf");
        });
        section.block("ports", |ports| {
            ports.set("http", &mut self.http.port);
            ports.set("rpc", &mut self.rpc.port);
            ports.ignore("serf");
        });
        section.block("advertise", |advertise| {
            let read = |node: &Node| split_port(&host.expand(node)?).map(Some).map_err(|error| error_at(node, error));
            advertise.set_with("http", &mut self.http.advertise, read);
            advertise.set_with("rpc", &mut self.rpc.advertise, read);
            advertise.ignore("serf");
        });
    }

    pub(crate) fn bind_ip(&self) -> IpAddr {
        self.bind.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub(crate) fn http_sockets(&self) -> Vec<SocketAddr> {
        self.sockets(&self.http, HTTP_PORT)
    }

    pub(crate) fn rpc_socket(&self) -> SocketAddr {
        self.sockets(&self.rpc, RPC_PORT)[0]
    }

    /// The addresses to listen on, of which there is always at least one.
    fn sockets(&self, endpoint: &Endpoint, default_port: u16) -> Vec<SocketAddr> {
        let fallback = [self.bind_ip()];
        let ips = if endpoint.listen.is_empty() { &fallback[..] } else { &endpoint.listen };
        ips.iter().map(|&ip| SocketAddr::new(ip, endpoint.port.unwrap_or(default_port))).collect()
    }
}

impl Endpoint {
    /// `host:port` for others to dial, given where the agent listens.
    pub(crate) fn advertised(&self, key: &str, listening: SocketAddr, host: &Host) -> Result<String> {
        if let Some((name, port)) = &self.advertise {
            return Ok(with_port(name, port.unwrap_or(listening.port())));
        }
        let ip = if listening.ip().is_unspecified() { host.private_ip() } else { Some(listening.ip()) };
        ip.map(|ip| SocketAddr::new(ip, listening.port()).to_string()).ok_or_else(|| {
            Diagnostic::general(format!(
                "the agent listens on {}, and has no private address to advertise",
                listening.ip()
            ))
            .help(format!("set `advertise {{ {key} = \"ADDRESS\" }}`"))
        })
    }
}

impl Host {
    /// The first address for which `wanted` holds, preferring IPv4.
    fn find(&self, wanted: impl Fn(&str, IpAddr) -> bool) -> Option<IpAddr> {
        let usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local());
        let found = self.addresses.iter().filter(|(interface, ip)| usable(ip) && wanted(interface, *ip));
        found.map(|&(_, ip)| ip).min_by_key(IpAddr::is_ipv6)
    }

    fn private_ip(&self) -> Option<IpAddr> {
        // A container bridge has a private address too, but no other machine can reach it.
        let is_bridge =
            |name: &str| ["docker", "br-", "cni", "nomad", "virbr"].iter().any(|prefix| name.starts_with(prefix));
        self.find(|interface, ip| is_private(ip) && !is_bridge(interface))
    }

    /// The text of an address, with each `{{ ... }}` replaced by what it asks for.
    fn expand(&self, node: &Node) -> Result<String> {
        let text = String::from_node(node)?;
        let mut pieces = text.split("{{");
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (template, after) =
                piece.split_once("}}").ok_or_else(|| error_at(node, "this `{{` is never closed"))?;
            let ip = match template.split_whitespace().collect::<Vec<_>>()[..] {
                ["GetPrivateIP"] => self.private_ip(),
                ["GetPublicIP"] => self.find(|_, ip| !is_private(ip) && !ip.is_loopback()),
                ["GetInterfaceIP", name] => self.find(|interface, _| interface == name.trim_matches(['"', '`'])),
                _ => {
                    return Err(error_at(node, "drover cannot evaluate this address template")
                        .help("use GetPrivateIP, GetPublicIP or GetInterfaceIP \"name\", or write the address"));
                }
            };
            expanded += &ip.ok_or_else(|| error_at(node, "this machine has no such address"))?.to_string();
            expanded += after;
        }
        Ok(expanded)
    }

    fn ip(&self, node: &Node, text: &str) -> Result<IpAddr> {
        let text = if text == "localhost" { "127.0.0.1" } else { text.trim_matches(['[', ']']) };
        text.parse()
            .map_err(|_| error_at(node, format!("`{text}` is not an IP address")).help("ports go in the `ports` block"))
    }
}

fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [100, 64..=127, ..]),
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}

fn split_port(address: &str) -> std::result::Result<(String, Option<u16>), BadAddress> {
    let (name, port) = match address.rsplit_once(':') {
        Some((name, port)) if name.ends_with(']') || !name.contains(':') => (name, Some(port)),
        _ => (address, None),
    };
    let name = name.trim_matches(['[', ']']);
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
    match (name.parse::<IpAddr>(), port.map(str::parse).transpose()) {
        (Ok(ip), _) if ip.is_unspecified() => Err(BadAddress::Unspecified(ip)),
        (ip, Ok(port)) if is_name || ip.is_ok() => Ok((name.to_owned(), port)),
        _ => Err(BadAddress::Malformed(address.to_owned())),
    }
}

fn with_port(name: &str, port: u16) -> String {
    if name.contains(':') { format!("[{name}]:{port}") } else { format!("{name}:{port}") }
}

/// The `host:port` to dial for an address as `retry_join` or `servers` gives it.
pub fn join_address(address: &str) -> std::result::Result<String, BadAddress> {
    if address.contains('=') {
        return Err(BadAddress::AutoJoin);
    }
    let (name, port) = split_port(address)?;
    Ok(with_port(&name, port.filter(|&port| port != GOSSIP_PORT).unwrap_or(RPC_PORT)))
}
