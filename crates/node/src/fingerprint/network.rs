//! The addresses at which tasks are given ports.

use std::net::{IpAddr, SocketAddr};

use drover_hooks::InterfaceAddress;
use drover_model::node::{DEFAULT_HOST_NETWORK, HostAddress};
use ipnet::IpNet;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::{FingerprintError, MachineConfig};

/// The default network has one address: most programs listen on all of them, so a port can be given only once.
pub(super) fn choose_addresses(
    machine: &MachineConfig,
    mut found: Vec<InterfaceAddress>,
    routes: &str,
) -> Result<Vec<HostAddress>, FingerprintError> {
    let routed = default_route(routes);
    found.retain(|found| !matches!(found.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    found.sort_by_key(|found| {
        (Some(&*found.device) != routed, found.ip.is_loopback(), found.ip.is_ipv6() != machine.prefer_ipv6)
    });
    let on = |found: &InterfaceAddress, interface: &Option<String>| {
        interface.as_ref().is_none_or(|name| *name == found.device)
    };
    let address = |found: &InterfaceAddress, network: &str, reserved_ports| HostAddress {
        network: network.to_owned(),
        device: found.device.clone(),
        ip: found.ip,
        reserved_ports,
    };
    let mut addresses = Vec::new();
    for network in &machine.host_networks {
        let bad = |cidr: &String| FingerprintError::BadCidr { network: network.name.clone(), cidr: cidr.clone() };
        let block =
            network.cidr.as_ref().map(|cidr| cidr.trim().parse::<IpNet>().map_err(|_| bad(cidr))).transpose()?;
        let fits = |found: &&InterfaceAddress| {
            on(found, &network.interface) && block.is_none_or(|block| block.contains(&found.ip))
        };
        let before = addresses.len();
        addresses.extend(
            found.iter().filter(fits).map(|found| address(found, &network.name, network.reserved_ports.clone())),
        );
        if addresses.len() == before {
            tracing::warn!("host network {:?} has no address on this machine", network.name);
        }
    }
    if !addresses.iter().any(|address| address.network == DEFAULT_HOST_NETWORK) {
        match (found.iter().find(|found| on(found, &machine.network_interface)), &machine.network_interface) {
            (Some(found), _) => addresses.insert(0, address(found, DEFAULT_HOST_NETWORK, Vec::new())),
            (None, Some(name)) => return Err(FingerprintError::NoAddress(name.clone())),
            (None, None) => {}
        }
    }
    Ok(addresses)
}

/// The interface of the default route with the lowest metric, from the text of `/proc/net/route`.
fn default_route(routes: &str) -> Option<&str> {
    let defaults = routes.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [device, "00000000", _, _, _, _, metric, "00000000", ..] => Some((metric.parse::<u32>().ok()?, device)),
        _ => None,
    });
    defaults.min().map(|(_, device)| device)
}

/// Whether some program holds this port, for TCP or UDP. The probe binds and never listens, so it answers no client.
pub(crate) fn is_port_taken(address: SocketAddr) -> bool {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let bind = |kind| {
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        // Connections of the port's last holder that are in TIME_WAIT do not count.
        rustix::net::sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        rustix::net::bind(&socket, &address)
    };
    [SocketType::STREAM, SocketType::DGRAM].into_iter().any(|kind| bind(kind) == Err(Errno::ADDRINUSE))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fingerprint::HostNetwork;

    fn chosen(machine: &MachineConfig) -> Result<Vec<String>, FingerprintError> {
        let all = [
            ("lo", "127.0.0.1"),
            ("vpn", "10.8.0.2"),
            ("eth0", "fe80::1"),
            ("eth0", "fd00::5"),
            ("eth0", "192.168.1.5"),
        ];
        let found = all.map(|(device, ip)| InterfaceAddress { device: device.into(), ip: ip.parse().unwrap() });
        let routes = "Iface\tDestination\nvpn\t00000000\t0100080A\t0003\t0\t0\t600\t00000000\t0\n\
                      eth0\t00000000\t0101A8C0\t0003\t0\t0\t100\t00000000\t0\n";
        Ok(choose_addresses(machine, found.into(), routes)?
            .iter()
            .map(|found| format!("{} {}", found.network, found.ip))
            .collect())
    }

    #[test]
    fn ports_are_given_at_the_default_routes_address_and_those_of_host_networks() {
        let inner = HostNetwork { name: "inner".into(), cidr: Some("10.0.0.0/8".into()), ..HostNetwork::default() };
        let machine = MachineConfig { host_networks: vec![inner], ..MachineConfig::default() };
        assert_eq!(chosen(&machine).unwrap(), ["default 192.168.1.5", "inner 10.8.0.2"]);
        assert_eq!(
            chosen(&MachineConfig { prefer_ipv6: true, ..MachineConfig::default() }).unwrap(),
            ["default fd00::5"]
        );
    }

    #[test]
    fn a_named_interface_must_exist() {
        let on =
            |name: &str| chosen(&MachineConfig { network_interface: Some(name.into()), ..MachineConfig::default() });
        assert_eq!(on("lo").unwrap(), ["default 127.0.0.1"]);
        assert!(matches!(on("eth9"), Err(FingerprintError::NoAddress(name)) if name == "eth9"));
    }

    #[test]
    fn a_port_is_taken_while_it_is_listened_on() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(is_port_taken(listener.local_addr().unwrap()));
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        assert!(is_port_taken(socket.local_addr().unwrap()));
    }
}
