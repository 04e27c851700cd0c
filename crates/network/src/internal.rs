//! Finds the subnets that lie inside the machine, whoever has set them up: drover, Docker or a CNI plugin.

use ipnet::IpNet;

use crate::NetworkError;
use crate::netlink::{Link, LinkKind, Netlink, Route};

/// The subnets of the machine's containers and groups, as its routes are now. It needs no privilege.
pub async fn internal_subnets() -> Result<Vec<IpNet>, NetworkError> {
    Ok(internal_routes().await?.into_iter().map(|(_, subnet)| subnet).collect())
}

/// The same, each with the name of its link.
pub(crate) async fn internal_routes() -> Result<Vec<(String, IpNet)>, NetworkError> {
    let host = Netlink::host().await?;
    // Routes come first, so that the link of each is in the list of links.
    let routes = host.routes().await?;
    Ok(select(&host.links().await?, &routes))
}

fn select(links: &[Link], routes: &[Route]) -> Vec<(String, IpNet)> {
    // A machine that is itself a container has a veth, or a bridge of veths, as its way out.
    let is_uplink = |link: &Link| routes.iter().any(|route| route.link == link.index && route.destination.is_none());
    // A bridge with a network card, a bond or a VLAN among its ports is the operator's LAN.
    let has_outside_port =
        |bridge: &Link| links.iter().any(|port| port.bridge == Some(bridge.index) && port.kind != LinkKind::Pair);
    let is_internal = |link: &Link, destination: IpNet| match link.kind {
        LinkKind::Bridge => !has_outside_port(link),
        // Plugins such as `ptp` and Calico route each address straight to its veth.
        LinkKind::Pair => destination.prefix_len() == destination.max_prefix_len(),
        LinkKind::Other => false,
    };
    let internal = routes.iter().filter_map(|route| {
        let link = links.iter().find(|link| link.index == route.link)?;
        let subnet = route.destination.filter(|&destination| is_internal(link, destination) && !is_uplink(link))?;
        Some((link.name.clone(), subnet))
    });
    internal.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridge_to_the_lan_and_the_way_out_are_not_internal() {
        let link = |index, kind, bridge| Link { index, kind, bridge, ..Link::default() };
        let links = [
            link(1, LinkKind::Bridge, None),
            link(2, LinkKind::Pair, Some(1)),
            link(3, LinkKind::Bridge, None),
            link(4, LinkKind::Other, Some(3)),
            link(5, LinkKind::Pair, None),
            link(6, LinkKind::Pair, None),
        ];
        let routes = [(1, "10.1.0.0/16"), (3, "10.3.0.0/16"), (5, "10.5.0.9/32"), (6, "10.6.0.1/32"), (6, "default")];
        let routes = routes.map(|(link, destination)| Route { link, destination: destination.parse().ok() });
        let internal: Vec<_> = select(&links, &routes).iter().map(|(_, subnet)| subnet.to_string()).collect();
        assert_eq!(internal, ["10.1.0.0/16", "10.5.0.9/32"]);
    }
}
