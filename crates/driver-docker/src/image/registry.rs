//! Tells a registry that only the node can reach from one that its tasks could reach too.
//!
//! Docker pulls from the node's own network. So a job could otherwise have it send requests to the node's loopback, or
//! to another namespace's unpublished ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::Ipv4Net;

use super::name::DOCKER_HUB;

const HTTPS_PORT: u16 = 443;
/// The metadata services of Amazon, over IPv6, and of Alibaba. Those of other clouds are link-local.
const METADATA_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200))];

/// Whether a registry, given as `HOST[:PORT]`, has an address that is inside the node or on one of its `bridges`.
///
/// A name that the node cannot resolve is left to Docker, which may reach it through a proxy.
pub(crate) async fn is_inside_node(registry: &str, bridges: &[Ipv4Net]) -> bool {
    if registry == DOCKER_HUB {
        return false;
    }
    let addresses = tokio::net::lookup_host((host_of(registry), HTTPS_PORT)).await;
    addresses.into_iter().flatten().any(|address| is_internal(address.ip().to_canonical(), bridges))
}

fn host_of(registry: &str) -> &str {
    match registry.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next().unwrap_or_default(),
        None => registry.split(':').next().unwrap_or_default(),
    }
}

fn is_internal(ip: IpAddr, bridges: &[Ipv4Net]) -> bool {
    let is_on_link = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || bridges.iter().any(|bridge| bridge.contains(&ip)),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    is_on_link || ip.is_loopback() || ip.is_unspecified() || METADATA_ADDRESSES.contains(&ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_loopback_and_the_bridges_are_inside_however_they_are_written() {
        let bridges = ["172.17.0.0/16".parse().unwrap()];
        for registry in
            ["localhost", "127.0.0.9:5000", "[::1]:5000", "[::ffff:7f00:1]", "0.0.0.0:80", "172.17.0.2:9000"]
        {
            assert!(is_inside_node(registry, &bridges).await, "{registry}");
        }
        assert!(!is_inside_node("192.0.2.1:5000", &bridges).await);
    }
}
