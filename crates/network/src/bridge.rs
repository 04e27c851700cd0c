//! Connects a group's network to the bridge of its job's namespace.
//!
//! Each namespace has a bridge of its own, so no frame passes between two of them, with or without `br_netfilter`. The
//! bridges have one subnet and one gateway address, and the node has a route to each group.
//!
//! All agents on a machine share the bridges, and the kernel is the only record of which addresses are taken: each
//! veth is named for the address at its far end. The first group creates a bridge, and the last one removes it.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use drover_model::isolation::Isolation;
use drover_model::plugin::DOCKER_BRIDGE_PREFIX;
use drover_model::{AllocId, DEFAULT_NAMESPACE};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::conntrack::{self, Flow};
use crate::firewall::{self, Family, Rule, RuleCounts, RuleSet};
use crate::host::lock_bridges;
use crate::netlink::{Link, MacAddress, Netlink};
use crate::spec::{Published, PublishedPort};
use crate::{INTERFACE, NetworkError};

/// Starts the MAC address of everything created here, which tells drover's bridge from one that the operator made.
const MAC_PREFIX: [u8; 2] = [0x02, 0x64];
const VETH_PREFIX: &str = "drv";
/// Starts the name of the bridge of any namespace but the default one. A hash fills the rest of its 15 bytes.
const NAMESPACE_PREFIX: &str = "drn";
/// Starts the name of the bridge of an untrusted namespace, so that one firewall rule matches them all.
pub(crate) const UNTRUSTED_PREFIX: &str = "drnx";
const INTERFACE_NAME_BYTES_MAX: usize = 15;
const KNOWN_PREFIXES: [&str; 3] = [NAMESPACE_PREFIX, VETH_PREFIX, DOCKER_BRIDGE_PREFIX];
/// The bridge of Docker's default network.
const DOCKER_BRIDGE: &str = "docker0";
/// Matches the packets of a connection that is already open, or that came through a published port.
pub(crate) const EXPECTED: &str = "--ctstate RELATED,ESTABLISHED,DNAT";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Bridge {
    name: String,
    /// The lowest address of the subnet.
    base: Ipv4Addr,
    /// From 8 to 30.
    prefix: u8,
    /// The name of the default namespace's bridge, unless this is that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    default_bridge: Option<String>,
}

impl Bridge {
    pub(crate) fn new(config: &Isolation, job_namespace: &str, is_trusted: bool) -> Self {
        let (base, prefix) = config.bridge_subnet;
        let configured = config.bridge_name.clone();
        if job_namespace == DEFAULT_NAMESPACE && is_trusted {
            return Self { name: configured, base, prefix, default_bridge: None };
        }
        let hash = digest(&SHA256, format!("{configured} {base}/{prefix} {job_namespace}").as_bytes());
        let prefix_of_name = if is_trusted { NAMESPACE_PREFIX } else { UNTRUSTED_PREFIX };
        let mut name = format!("{prefix_of_name}{}", hex::encode(hash));
        name.truncate(INTERFACE_NAME_BYTES_MAX);
        Self { name, base, prefix, default_bridge: Some(configured) }
    }

    /// Links the network namespace at `path` to the bridge, publishes its ports, and returns its address.
    pub(crate) async fn connect(
        &self,
        alloc: AllocId,
        path: &Path,
        published: &Published,
    ) -> Result<Ipv4Addr, NetworkError> {
        if let Some(port) = published.ports.iter().find(|port| port.host_ip.is_ipv6()) {
            return Err(NetworkError::BridgeIpv6(port.host_ip));
        }
        let _lock = lock_bridges().await?;
        let host = Netlink::host().await?;
        let links = host.links().await?;
        let address = self.free_address(&links, BuildHasherDefault::<DefaultHasher>::new().hash_one(alloc))?;
        let gateway = self.gateway();
        let veth = veth_name(address);
        host.add_veth(&veth, INTERFACE, mac_address(address), path).await?;

        let inside = Netlink::inside(path).await?;
        inside.set_up(INTERFACE).await?;
        inside.replace_address(INTERFACE, address, self.prefix).await?;
        inside.add_default_route(gateway).await?;

        if !links.iter().any(|link| link.name == self.name) {
            host.add_bridge(&self.name, mac_address(gateway)).await?;
        }
        // Only the default bridge has the route to the whole subnet, which groups of release 0.2 rely on.
        let on_link = if self.default_bridge.is_none() { self.prefix } else { 32 };
        host.replace_address(&self.name, gateway, on_link).await?;
        host.set_up(&self.name).await?;
        host.add_to_bridge(&veth, &self.name).await?;
        host.replace_route(address, &self.name, gateway).await?;

        let group = BridgeGroup { alloc, bridge: self.clone(), address, published: published.clone() };
        firewall::replace(Family::V4, &group.rule_sets()).await?;
        self.enable_routing()?;
        if !published.ports.is_empty() {
            delete_misrouted_flows(vec![group], &links).await;
        }
        Ok(address)
    }

    fn enable_routing(&self) -> Result<(), NetworkError> {
        enable_sysctl("ip_forward")?;
        enable_sysctl(&format!("conf/{}/route_localnet", self.name))
    }

    /// Undoes all or part of [`Self::connect`]. There is no `path` after a reboot.
    pub(crate) async fn disconnect(
        &self,
        alloc: AllocId,
        path: Option<&Path>,
        address: Option<IpAddr>,
    ) -> Result<(), NetworkError> {
        let _lock = lock_bridges().await?;
        if let Some(path) = path
            && let Ok(inside) = Netlink::inside(path).await
        {
            // The link may never have been created.
            inside.delete_link(INTERFACE).await.ok();
        }
        let host = Netlink::host().await?;
        let links = host.links().await?;
        // After a reboot another group may have the address. A route that stays is replaced by its next user.
        if let Some(IpAddr::V4(address)) = address
            && !links.iter().any(|link| veth_address(link) == Some(address))
        {
            host.delete_route(address, &self.name).await.ok();
        }
        let bridge = links.iter().find(|link| link.name == self.name);
        let is_port = |link: &&Link| bridge.is_some_and(|bridge| link.bridge == Some(bridge.index));
        let bridge_ports: Vec<_> = links.iter().filter(is_port).collect();
        if bridge.is_some_and(|bridge| bridge.mac.starts_with(&MAC_PREFIX)) && bridge_ports.is_empty() {
            host.delete_link(&self.name).await?;
        }
        let mut unwanted = vec![RuleSet::empty(alloc_rule_owner(alloc))];
        if !bridge_ports.iter().any(|link| veth_address(link).is_some()) {
            unwanted.push(RuleSet::empty(self.rule_owner()));
        }
        firewall::replace(Family::V4, &unwanted).await?;
        // The next holder of the group's ports may be in the host network, and then adds no rule of its own.
        if let (Some(address), Some(_)) = (address, path) {
            conntrack::delete_udp(move |flow| *flow.reply.source.ip() == address).await;
        }
        Ok(())
    }

    fn subnet(&self) -> String {
        format!("{}/{}", self.base, self.prefix)
    }

    fn gateway(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.base.to_bits() + 1)
    }

    fn subnet_size(&self) -> u32 {
        1 << (32 - self.prefix)
    }

    fn contains(&self, address: Ipv4Addr) -> bool {
        address.to_bits().wrapping_sub(self.base.to_bits()) < self.subnet_size()
    }

    /// Whether `link` is the bridge of one of the namespaces that share this subnet.
    fn shares_subnet_with(&self, link: &Link) -> bool {
        let is_default = link.name == *self.default_bridge.as_ref().unwrap_or(&self.name);
        let is_of_namespace = link.name.starts_with(NAMESPACE_PREFIX) && link.mac == mac_address(self.gateway());
        is_default || is_of_namespace
    }

    /// The search starts at `seed`, so that an address is seldom reused while others still remember its last holder.
    fn free_address(&self, links: &[Link], seed: u64) -> Result<Ipv4Addr, NetworkError> {
        let overlaps = |link: &Link| link.addresses.iter().any(|&address| self.contains(address));
        if let Some(other) = links.iter().find(|link| overlaps(link) && !self.shares_subnet_with(link)) {
            return Err(NetworkError::SubnetInUse { interface: other.name.clone(), subnet: self.subnet() });
        }
        let taken: Vec<_> = links.iter().filter_map(veth_address).collect();
        // The lowest two and the highest are the network's, the gateway's and for broadcast.
        let count = self.subnet_size() - 3;
        let first = (seed % u64::from(count)) as u32;
        (0..count)
            .map(|step| Ipv4Addr::from_bits(self.base.to_bits() + 2 + (first + step) % count))
            .find(|address| !taken.contains(address))
            .ok_or_else(|| NetworkError::SubnetFull { subnet: self.subnet() })
    }

    fn rule_owner(&self) -> String {
        match self.default_bridge {
            None => format!("drover-bridge-{}", self.gateway()),
            Some(_) => format!("drover-bridge-{}", self.name),
        }
    }

    /// Rules that accept are appended, so that the operator's own rules come first.
    fn rules(&self) -> Vec<Rule> {
        let name = &self.name;
        let subnet = self.subnet();
        let drop_unexpected = format!("-m conntrack ! {EXPECTED} -j DROP");
        // These are in `mangle`, so that no rule that Docker puts at the top of `filter` comes before them.
        let mut rules = vec![Rule::mangle(format!("-A FORWARD -s {subnet} ! -i {name} -o {name} {drop_unexpected}"))];
        for docker_bridge in [DOCKER_BRIDGE, &format!("{DOCKER_BRIDGE_PREFIX}+")] {
            rules.push(Rule::mangle(format!("-A FORWARD -i {docker_bridge} -o {name} {drop_unexpected}")));
            rules.push(Rule::mangle(format!("-A FORWARD -i {name} -o {docker_bridge} {drop_unexpected}")));
        }
        rules.extend([
            Rule::filter(format!("-A FORWARD -i {name} -j ACCEPT")),
            Rule::filter(format!("-A FORWARD -o {name} -m conntrack {EXPECTED} -j ACCEPT")),
            // Ports at a loopback address take `route_localnet`, which would open the node's loopback to the bridge.
            Rule::filter(format!("-I INPUT -i {name} -d 127.0.0.0/8 {drop_unexpected}")),
            Rule::filter(format!("-I INPUT -i {name} -s 127.0.0.0/8 -j DROP")),
            Rule::nat(format!("-A POSTROUTING -s {subnet} ! -d {subnet} -m addrtype --dst-type UNICAST -j MASQUERADE")),
            // Replies to these would otherwise bypass the node, which must undo the port mapping.
            Rule::nat(format!("-A POSTROUTING -s {subnet} -o {name} -m conntrack --ctstate DNAT -j MASQUERADE")),
            Rule::nat(format!("-A POSTROUTING -s 127.0.0.0/8 -o {name} -j MASQUERADE")),
        ]);
        rules
    }
}

/// A group that is connected to a bridge, and all that its firewall rules depend on.
#[derive(Clone)]
pub(crate) struct BridgeGroup {
    pub alloc: AllocId,
    pub bridge: Bridge,
    pub address: Ipv4Addr,
    pub published: Published,
}

impl BridgeGroup {
    /// The rules of the group's bridge, and those of its own ports.
    pub(crate) fn rule_sets(&self) -> [RuleSet; 2] {
        let Published { ports, is_trusted, is_adopted } = &self.published;
        // An upgrade must not cut the connections that a running group could make before it.
        let bridge_rules = self.bridge.rules().into_iter().filter(|rule| !(*is_adopted && rule.is_mangle())).collect();
        let port_rules = ports.iter().flat_map(|port| port_rules(port, self.address, *is_trusted)).collect();
        [
            RuleSet { owner: self.bridge.rule_owner(), rules: bridge_rules },
            RuleSet { owner: alloc_rule_owner(self.alloc), rules: port_rules },
        ]
    }

    /// Whether a flow began under other rules than the group's: it comes to one of the group's ports and is led
    /// elsewhere, or it leaves the machine from the group and is not masqueraded.
    fn is_misrouted(&self, Flow { original, reply }: &Flow, node_addresses: &[Ipv4Addr]) -> bool {
        let to = *original.destination.ip();
        let is_to_node = to.is_loopback() || node_addresses.contains(&to);
        let is_to_port = |port: &PublishedPort| {
            port.host_port == original.destination.port() && (port.host_ip == to || port.on_all_addresses && is_to_node)
        };
        let leaves = *original.source.ip() == self.address && !is_to_node && !self.bridge.contains(to);
        (self.published.ports.iter().any(is_to_port) && *reply.source.ip() != self.address)
            || (leaves && *reply.destination.ip() == self.address)
    }
}

/// Adds again the rules that these groups have lost. The caller holds the lock on the bridges.
pub(crate) async fn repair(mut groups: Vec<BridgeGroup>) -> Result<(), NetworkError> {
    let counts = RuleCounts::read(Family::V4).await?;
    // Where groups differ on their bridge's rules, the later one's replace the earlier one's.
    groups.sort_by_key(|group| !group.published.is_adopted);
    let mut lost = BTreeMap::new();
    groups.retain(|group| {
        let own: Vec<_> = group.rule_sets().into_iter().filter(|set| !counts.has_all(set)).collect();
        let is_damaged = !own.is_empty();
        lost.extend(own.into_iter().map(|set| (set.owner.clone(), set)));
        is_damaged
    });
    if groups.is_empty() {
        return Ok(());
    }
    firewall::replace(Family::V4, &Vec::from_iter(lost.into_values())).await?;
    tracing::warn!("the firewall's rules for {} bridge group(s) were changed, and are added again", groups.len());
    groups.iter().try_for_each(|group| group.bridge.enable_routing())?;
    delete_misrouted_flows(groups, &Netlink::host().await?.links().await?).await;
    Ok(())
}

async fn delete_misrouted_flows(groups: Vec<BridgeGroup>, links: &[Link]) {
    let node_addresses: Vec<_> = links.iter().flat_map(|link| &link.addresses).copied().collect();
    conntrack::delete_udp(move |flow| groups.iter().any(|group| group.is_misrouted(flow, &node_addresses))).await;
}

/// The interfaces that lead to groups and containers, as `iptables` matches them.
pub(crate) fn interface_patterns(default_bridge: &str) -> Vec<String> {
    let prefixes = KNOWN_PREFIXES.map(|prefix| format!("{prefix}+"));
    [default_bridge, DOCKER_BRIDGE].map(str::to_owned).into_iter().chain(prefixes).collect()
}

/// Whether one of the [`interface_patterns`] matches `name`.
pub(crate) fn is_known_interface(name: &str, default_bridge: &str) -> bool {
    [default_bridge, DOCKER_BRIDGE].contains(&name) || KNOWN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn alloc_rule_owner(alloc: AllocId) -> String {
    format!("drover-{alloc}")
}

/// The rule for a port's own address is inserted first, so that it wins over another group's rule for all addresses.
fn port_rules(port: &PublishedPort, address: Ipv4Addr, is_trusted: bool) -> Vec<Rule> {
    let PublishedPort { host_ip, on_all_addresses, host_port, container_port } = *port;
    let chains = if host_ip.is_loopback() { &["OUTPUT"][..] } else { &["OUTPUT", "PREROUTING"] };
    // The agent's API and Consul listen on loopback, and whoever took their port would be sent their callers' tokens.
    let except = if is_trusted { "" } else { "! -d 127.0.0.0/8 " };
    let mut rules = Vec::new();
    for chain in chains {
        for protocol in ["tcp", "udp"] {
            let dnat = format!("-p {protocol} --dport {host_port} -j DNAT --to-destination {address}:{container_port}");
            rules.push(Rule::nat(format!("-I {chain} -d {host_ip} {dnat}")));
            if on_all_addresses {
                rules.push(Rule::nat(format!("-A {chain} {except}-m addrtype --dst-type LOCAL {dnat}")));
            }
        }
    }
    rules
}

fn veth_name(address: Ipv4Addr) -> String {
    format!("{VETH_PREFIX}{:08x}", address.to_bits())
}

/// The address of the group at the far end of `link`, if that is one of drover's veths.
fn veth_address(link: &Link) -> Option<Ipv4Addr> {
    u32::from_str_radix(link.name.strip_prefix(VETH_PREFIX)?, 16).ok().map(Ipv4Addr::from_bits)
}

/// Derived from the IP address, so that neighbours' ARP caches stay right when the address is reused.
fn mac_address(address: Ipv4Addr) -> MacAddress {
    let [a, b, c, d] = address.octets();
    [MAC_PREFIX[0], MAC_PREFIX[1], a, b, c, d]
}

/// It reads first, since `/proc/sys` is often read-only in a container that has the setting already.
fn enable_sysctl(setting: &str) -> Result<(), NetworkError> {
    let path = format!("/proc/sys/net/ipv4/{setting}");
    if fs::read_to_string(&path).is_ok_and(|value| value.trim() == "1") {
        return Ok(());
    }
    fs::write(&path, "1").map_err(NetworkError::file("set", &path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_given_once_and_never_from_a_subnet_that_another_interface_has() {
        let bridge = Bridge { name: "b".into(), base: [10, 0, 0, 8].into(), prefix: 29, default_bridge: None };
        let free = |links: &[Link]| bridge.free_address(links, 3).map_err(|error| error.to_string());
        let veth = |last: u8| Link { name: format!("drv0a0000{last:02x}"), ..Link::default() };
        assert_eq!(free(&[10, 11, 13, 14].map(veth)), Ok([10, 0, 0, 12].into()));
        assert_eq!(free(&[10, 11, 12, 13, 14].map(veth)).unwrap_err(), "every address of 10.0.0.8/29 is in use");
        let other = Link { name: "nomad".into(), addresses: vec![[10, 0, 0, 9].into()], ..Link::default() };
        assert!(free(&[other]).unwrap_err().starts_with("the interface nomad uses 10.0.0.8/29"));
    }

    #[test]
    fn only_flows_that_miss_a_groups_rules_are_misrouted() {
        let bridge = Bridge { name: "b".into(), base: [10, 0, 0, 0].into(), prefix: 24, default_bridge: None };
        let port =
            PublishedPort { host_ip: [192, 0, 2, 1].into(), on_all_addresses: true, host_port: 53, container_port: 7 };
        let published = Published { ports: vec![port], is_trusted: true, is_adopted: false };
        let group = BridgeGroup { alloc: AllocId::default(), bridge, address: [10, 0, 0, 2].into(), published };
        for (ends, expected) in [
            (["192.0.2.9:1", "192.0.2.1:53", "10.0.0.3:7", "192.0.2.9:1"], true),
            (["127.0.0.1:1", "127.0.0.1:53", "127.0.0.1:53", "127.0.0.1:1"], true),
            (["192.0.2.9:1", "192.0.2.1:53", "10.0.0.2:7", "192.0.2.9:1"], false),
            (["192.0.2.1:1", "192.0.2.9:53", "192.0.2.9:53", "192.0.2.1:1"], false),
            (["10.0.0.2:1", "192.0.2.9:9", "192.0.2.9:9", "10.0.0.2:1"], true),
            (["10.0.0.2:1", "192.0.2.9:9", "192.0.2.9:9", "192.0.2.1:1"], false),
        ] {
            let [a, b, c, d] = ends.map(|end| end.parse().unwrap());
            let tuple = |source, destination| conntrack::Tuple { source, destination };
            let flow = Flow { original: tuple(a, b), reply: tuple(c, d) };
            assert_eq!(group.is_misrouted(&flow, &[[192, 0, 2, 1].into()]), expected, "{ends:?}");
        }
    }
}
