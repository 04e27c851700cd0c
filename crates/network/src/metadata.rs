//! Keeps untrusted jobs from the addresses at which a cloud hands out the node's credentials.

use std::path::Path;

use drover_http::CLOUD_METADATA;
use drover_model::plugin::UNTRUSTED_DOCKER_BRIDGE_PREFIX;

use crate::NetworkError;
use crate::firewall::{self, Family, Rule, RuleSet};
use crate::host::{check_privileged, lock_bridges};

const DOCKER_RULE_OWNER: &str = "drover-metadata";

/// Rules that drop new TCP connections to those addresses. `selector` is a chain, and any match on where a packet is from.
///
/// Several clouds serve DNS at the same addresses, and send their load balancers' probes from them. So port 53 stays
/// open, and so do the replies on a connection that comes in.
pub(crate) fn rules(selector: &str, family: Family) -> Vec<Rule> {
    let subnets = CLOUD_METADATA.iter().filter(|subnet| subnet.addr().is_ipv6() == (family == Family::V6));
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

/// Blocks those addresses for the Docker networks of all untrusted namespaces, present and future. The rules stay.
///
/// It fails with [`NetworkError::NotRoot`] or [`NetworkError::NotInstalled`] on a node that cannot have a firewall.
pub async fn block_metadata_for_containers() -> Result<(), NetworkError> {
    check_privileged()?;
    let rules = rules(&format!("FORWARD -i {UNTRUSTED_DOCKER_BRIDGE_PREFIX}+"), Family::V4);
    let _lock = lock_bridges().await?;
    firewall::replace(Family::V4, &[RuleSet { owner: DOCKER_RULE_OWNER.into(), rules }]).await
}
