//! Connects a group's network to the bridge of its job's namespace.
//!
//! Each namespace has a bridge of its own, so no frame passes between two of them, with or without `br_netfilter`. The
//! bridges have one subnet and one gateway address, and the node has a route to each group.
//!
//! All agents on a machine share the bridges, and the kernel keeps their books: a link is named for the address that it
//! serves. The first group makes a bridge, and the last one removes it.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use drover_model::DEFAULT_NAMESPACE;
use drover_model::isolation::Isolation;
use drover_protocol::secret::digest;
use serde::{Deserialize, Serialize};

use super::{DOCKER_BRIDGE_PREFIX, INTERFACE, Mapping, NetworkNamespace, firewall, tool};

const LOCK_FILE: &str = "/run/drover-bridge.lock";
const LOCK_RETRY: Duration = Duration::from_millis(5);
/// Starts the hardware address of everything made here, which tells our bridge from one that the operator made.
const MARK: &str = "02:64";
const LINK_PREFIX: &str = "drv";
/// Starts the name of the bridge of any namespace but the default one. A hash fills the rest of its 15 bytes.
const NAMESPACE_PREFIX: &str = "drn";
/// The bridge of Docker's default network.
const DOCKER_BRIDGE: &str = "docker0";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Bridge {
    name: String,
    /// The lowest address of the subnet.
    base: Ipv4Addr,
    /// From 8 to 30.
    prefix: u8,
    /// The name of the default namespace's bridge, unless this is that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    default_bridge: Option<String>,
}

/// An interface, as `ip` describes it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Link {
    ifname: String,
    master: String,
    address: String,
    addr_info: Vec<Assigned>,
}

#[derive(Deserialize)]
struct Assigned {
    local: IpAddr,
}

impl Link {
    /// The address of the group at its other end.
    fn serves(&self) -> Option<Ipv4Addr> {
        u32::from_str_radix(self.ifname.strip_prefix(LINK_PREFIX)?, 16).ok().map(Ipv4Addr::from_bits)
    }
}

impl Bridge {
    pub(super) fn new(config: &Isolation, namespace: &str) -> Self {
        let (base, prefix) = config.bridge_subnet;
        let configured = config.bridge_name.clone();
        if namespace == DEFAULT_NAMESPACE {
            return Self { name: configured, base, prefix, default_bridge: None };
        }
        let hash = digest(format!("{configured} {base}/{prefix} {namespace}").as_bytes());
        let name = format!("{NAMESPACE_PREFIX}{}", hex::encode(&hash.0[..6]));
        Self { name, base, prefix, default_bridge: Some(configured) }
    }

    pub(super) async fn connect(&self, plot: &NetworkNamespace, mappings: &[Mapping]) -> Result<Ipv4Addr, String> {
        if let Some(mapping) = mappings.iter().find(|mapping| mapping.ip.is_ipv6()) {
            return Err(format!("the bridge has only IPv4, and the node gives out ports at {}", mapping.ip));
        }
        let _turn = turn().await?;
        let links = links().await?;
        let address = self.free_address(&links, BuildHasherDefault::<DefaultHasher>::new().hash_one(plot.id))?;
        let (Self { name, prefix, .. }, gateway) = (self, self.gateway());
        let link = format!("{LINK_PREFIX}{:08x}", address.to_bits());
        let inside = format!(
            "link add name {INTERFACE} address {} up type veth peer name {link} netns {}\n\
             address add {address}/{prefix} dev {INTERFACE}",
            hardware(address),
            std::process::id()
        );
        tool::ip(Some(&plot.namespace()), &format!("{inside}\nroute add default via {gateway}")).await?;
        if !links.iter().any(|link| link.ifname == *name) {
            tool::ip(None, &format!("link add name {name} address {} type bridge", hardware(gateway))).await?;
        }
        // Only the default bridge has the route to the whole subnet, which groups of release 0.2 rely on.
        let on_link = if self.default_bridge.is_none() { *prefix } else { 32 };
        let outside = format!(
            "address replace {gateway}/{on_link} dev {name}\nlink set dev {name} up\n\
             link set dev {link} master {name} up\nlink set dev {link} type bridge_slave hairpin on\n\
             route replace {address}/32 dev {name} src {gateway}"
        );
        tool::ip(None, &outside).await?;
        let ports = mappings.iter().flat_map(|mapping| port_rules(mapping, address));
        firewall::set(&[(self.owner(), self.rules()), (owner(plot), ports.collect())]).await?;
        for setting in ["ip_forward", &format!("conf/{name}/route_localnet")] {
            let path = format!("/proc/sys/net/ipv4/{setting}");
            if !fs::read_to_string(&path).is_ok_and(|value| value.trim() == "1") {
                fs::write(&path, "1").map_err(|error| format!("cannot set {path}: {error}"))?;
            }
        }
        Ok(address)
    }

    pub(super) async fn disconnect(&self, plot: &NetworkNamespace) -> Result<(), String> {
        let _turn = turn().await?;
        if plot.has_namespace() {
            // It may never have been made.
            tool::ip(Some(&plot.namespace()), &format!("link delete dev {INTERFACE}")).await.ok();
        }
        let links = links().await?;
        // After a reboot another group may have the address. A route that stays is replaced by its next user.
        if let Some(IpAddr::V4(address)) = plot.address()
            && !links.iter().any(|link| link.serves() == Some(address))
        {
            tool::ip(None, &format!("route delete {address}/32 dev {}", self.name)).await.ok();
        }
        let is_ours = links.iter().any(|link| link.ifname == self.name && link.address.starts_with(MARK));
        if is_ours && !links.iter().any(|link| link.master == self.name) {
            tool::ip(None, &format!("link delete dev {}", self.name)).await?;
        }
        let is_used = links.iter().any(|link| link.master == self.name && link.serves().is_some());
        let owners = [owner(plot)].into_iter().chain((!is_used).then(|| self.owner()));
        firewall::set(&owners.map(|owner| (owner, Vec::new())).collect::<Vec<_>>()).await
    }

    fn gateway(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.base.to_bits() + 1)
    }

    fn size(&self) -> u32 {
        1 << (32 - self.prefix)
    }

    fn holds(&self, address: Ipv4Addr) -> bool {
        address.to_bits().wrapping_sub(self.base.to_bits()) < self.size()
    }

    /// The search starts at `seed`, so that an address is seldom used again while others still remember its last holder.
    fn free_address(&self, links: &[Link], seed: u64) -> Result<Ipv4Addr, String> {
        let subnet = format!("{}/{}", self.base, self.prefix);
        let overlaps =
            |link: &&Link| link.addr_info.iter().any(|it| matches!(it.local, IpAddr::V4(ip) if self.holds(ip)));
        let is_ours = |link: &Link| {
            link.ifname == *self.default_bridge.as_ref().unwrap_or(&self.name)
                || (link.ifname.starts_with(NAMESPACE_PREFIX) && link.address == hardware(self.gateway()))
        };
        if let Some(other) = links.iter().filter(overlaps).find(|link| !is_ours(link)) {
            return Err(format!(
                "the interface {} uses {subnet} already: choose another bridge_network_subnet",
                other.ifname
            ));
        }
        let taken: Vec<_> = links.iter().filter_map(Link::serves).collect();
        // The lowest two and the highest are not for groups.
        let count = self.size() - 3;
        let first = (seed % u64::from(count)) as u32;
        let all = (0..count).map(|step| Ipv4Addr::from_bits(self.base.to_bits() + 2 + (first + step) % count));
        { all }.find(|address| !taken.contains(address)).ok_or_else(|| format!("every address of {subnet} is in use"))
    }

    fn owner(&self) -> String {
        match self.default_bridge {
            None => format!("drover-bridge-{}", self.gateway()),
            Some(_) => format!("drover-bridge-{}", self.name),
        }
    }

    /// Those that accept come after the operator's own, which so have the first word.
    fn rules(&self) -> Vec<(&'static str, String)> {
        let (name, subnet) = (&self.name, format!("{}/{}", self.base, self.prefix));
        let invited = "--ctstate RELATED,ESTABLISHED,DNAT";
        let uninvited = format!("-m conntrack ! {invited} -j DROP");
        // These are in `mangle`, so that no rule that Docker puts at the top of `filter` comes before them.
        let mut rules = vec![("mangle", format!("-A FORWARD -s {subnet} ! -i {name} -o {name} {uninvited}"))];
        for dockers in [DOCKER_BRIDGE, &format!("{DOCKER_BRIDGE_PREFIX}+")] {
            rules.push(("mangle", format!("-A FORWARD -i {dockers} -o {name} {uninvited}")));
            rules.push(("mangle", format!("-A FORWARD -i {name} -o {dockers} {uninvited}")));
        }
        rules.extend([
            ("filter", format!("-A FORWARD -i {name} -j ACCEPT")),
            ("filter", format!("-A FORWARD -o {name} -m conntrack {invited} -j ACCEPT")),
            // Ports at a loopback address take `route_localnet`, which would open the node's loopback to the bridge.
            ("filter", format!("-I INPUT -i {name} -d 127.0.0.0/8 {uninvited}")),
            ("filter", format!("-I INPUT -i {name} -s 127.0.0.0/8 -j DROP")),
            ("nat", format!("-A POSTROUTING -s {subnet} ! -d {subnet} -m addrtype --dst-type UNICAST -j MASQUERADE")),
            // Answers to these would otherwise not pass the node, which must undo the mapping.
            ("nat", format!("-A POSTROUTING -s {subnet} -o {name} -m conntrack --ctstate DNAT -j MASQUERADE")),
            ("nat", format!("-A POSTROUTING -s 127.0.0.0/8 -o {name} -j MASQUERADE")),
        ]);
        rules
    }
}

fn owner(plot: &NetworkNamespace) -> String {
    format!("drover-{}", plot.id)
}

/// A port's own address comes before any other group's claim to all addresses.
fn port_rules(&Mapping { ip, everywhere, outer, inner }: &Mapping, address: Ipv4Addr) -> Vec<(&'static str, String)> {
    let chains = if ip.is_loopback() { &["OUTPUT"][..] } else { &["OUTPUT", "PREROUTING"] };
    let mut rules = Vec::new();
    for (chain, protocol) in chains.iter().flat_map(|chain| [(chain, "tcp"), (chain, "udp")]) {
        let mapping = format!("-p {protocol} --dport {outer} -j DNAT --to-destination {address}:{inner}");
        rules.push(("nat", format!("-I {chain} -d {ip} {mapping}")));
        rules.extend(everywhere.then(|| ("nat", format!("-A {chain} -m addrtype --dst-type LOCAL {mapping}"))));
    }
    rules
}

/// It follows from the address, so no neighbour's memory of it goes stale.
fn hardware(address: Ipv4Addr) -> String {
    address.octets().iter().fold(MARK.to_owned(), |text, octet| format!("{text}:{octet:02x}"))
}

async fn links() -> Result<Vec<Link>, String> {
    serde_json::from_str(&tool::ip(None, "address show").await?)
        .map_err(|error| format!("cannot read what ip says: {error}"))
}

/// Keeps all other groups off the bridge, of this agent or another, until it is dropped.
async fn turn() -> Result<impl Sized, String> {
    static OWN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let own = OWN.lock().await;
    let cannot = |error| format!("cannot lock {LOCK_FILE}: {error}");
    let file = File::options().create(true).append(true).mode(0o600).open(LOCK_FILE).map_err(cannot)?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok((file, own)),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
            Err(TryLockError::Error(error)) => return Err(cannot(error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_given_once_and_never_from_a_subnet_that_another_interface_has() {
        let bridge = Bridge { name: "b".into(), base: [10, 0, 0, 8].into(), prefix: 29, default_bridge: None };
        let serving = |last: u8| Link { ifname: format!("drv0a0000{last:02x}"), ..Link::default() };
        let mut links = Vec::from([10, 11, 13, 14].map(serving));
        assert_eq!(bridge.free_address(&links, 3), Ok([10, 0, 0, 12].into()));
        links.push(serving(12));
        assert_eq!(bridge.free_address(&links, 3).unwrap_err(), "every address of 10.0.0.8/29 is in use");
        let addr_info = vec![Assigned { local: [10, 0, 0, 9].into() }];
        let other = Link { ifname: "nomad".into(), addr_info, ..Link::default() };
        assert!(bridge.free_address(&[other], 0).unwrap_err().starts_with("the interface nomad uses 10.0.0.8/29"));
    }
}
