//! Keeps untrusted jobs from the addresses at which a cloud hands out the node's credentials.

use std::path::Path;

use drover_http::CLOUD_METADATA;

use crate::NetworkError;
use crate::firewall::{self, Family, Rule};

/// Rules that drop new TCP connections to those addresses. `selector` is a chain, and any match on where a packet is from.
///
/// Several clouds serve DNS at the same addresses, and send their load balancers' probes from them. So port 53 stays
/// open, and so do the replies on a connection that comes in.
pub(crate) fn rules(selector: &str, family: Family) -> Vec<Rule> {
    let subnets = CLOUD_METADATA.iter().filter(|subnet| Family::of(subnet.addr()) == family);
    let rule = |subnet| format!("-I {selector} -d {subnet} -p tcp ! --dport 53 -m conntrack --ctstate NEW -j DROP");
    subnets.map(rule).map(Rule::mangle).collect()
}

/// For a CNI network. The rules are inside its namespace, since a plugin's link need not pass the node's firewall.
pub(crate) async fn block_inside(namespace: &Path) -> Result<(), NetworkError> {
    for family in Family::of_kernel() {
        firewall::add_inside(namespace, family, rules("OUTPUT", family)).await?;
    }
    Ok(())
}
