//! Keeps untrusted jobs from cloud metadata, and from the unpublished ports of tasks on other networks of the machine.
//!
//! Their bridges are known by their names, and their CNI groups by their addresses. A task in the host network has a
//! supplementary group that it cannot drop, and the firewall matches on the groups of a socket's owner.
//!
//! An agent has one set of these rules, for as long as it has an untrusted allocation.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use drover_model::AllocId;
use drover_model::plugin::UNTRUSTED_DOCKER_BRIDGE_PREFIX;
use ipnet::IpNet;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};

use crate::bridge::{self, EXPECTED, UNTRUSTED_PREFIX};
use crate::firewall::{self, Family, Rule, RuleCounts, RuleSet};
use crate::host::{check_privileged, lock_bridges};
use crate::{NetworkError, internal, metadata};

/// The supplementary group of untrusted tasks in the host network. Debian and systemd both leave this id unallocated,
/// and it fits in the 16 bits that a container's id mapping often has.
pub const UNTRUSTED_GID: u32 = 65529;

/// Fails unless this process can add firewall rules.
pub fn check_firewall() -> Result<(), NetworkError> {
    check_privileged()?;
    firewall::check_installed()
}

pub(crate) struct UntrustedFirewall {
    rule_owner: String,
    default_bridge: String,
    /// The allocations that need the rules, each with the address of its own network if it has one.
    allocs: Mutex<BTreeMap<AllocId, Option<IpAddr>>>,
    /// It is locked during a pass.
    last_pass: tokio::sync::Mutex<LastPass>,
}

#[derive(Default)]
struct LastPass {
    began: Option<Instant>,
    rules: BTreeMap<Family, Vec<Rule>>,
}

/// What the rules depend on.
struct Layout<'a> {
    default_bridge: &'a str,
    /// The subnets inside the machine that drover did not create: those of CNI plugins and of Docker's other networks.
    foreign_subnets: BTreeSet<IpNet>,
    /// The addresses of untrusted groups.
    addresses: Vec<IpAddr>,
}

impl UntrustedFirewall {
    pub(crate) fn new(state_dir: &Path, default_bridge: String) -> Self {
        let hash = digest(&SHA256, state_dir.as_os_str().as_bytes());
        let rule_owner = format!("drover-untrusted-{}", hex::encode(&hash.as_ref()[..6]));
        Self { rule_owner, default_bridge, allocs: Mutex::default(), last_pass: Default::default() }
    }

    /// Notes an untrusted allocation, for the next [`Self::reconcile`].
    pub(crate) fn insert(&self, alloc: AllocId, address: Option<IpAddr>) {
        self.allocs.lock().insert(alloc, address);
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.allocs.lock().is_empty()
    }

    /// Removes the rules with the last allocation that needs them. After a failure it can be tried again.
    pub(crate) async fn remove(&self, alloc: AllocId) -> Result<(), NetworkError> {
        let Some(address) = self.allocs.lock().remove(&alloc) else { return Ok(()) };
        if self.is_needed() {
            return Ok(());
        }
        self.reconcile().await.inspect_err(|_| self.insert(alloc, address))
    }

    /// Makes the rules what they should be. Callers that wait for the same pass share it.
    pub(crate) async fn reconcile(&self) -> Result<(), NetworkError> {
        let asked = Instant::now();
        let mut last = self.last_pass.lock().await;
        if last.began > Some(asked) {
            return Ok(());
        }
        let began = Instant::now();
        let layout = self.layout().await?;
        for family in Family::of_kernel() {
            let rules = layout.as_ref().map(|layout| layout.rules(family)).unwrap_or_default();
            let set = RuleSet { owner: self.rule_owner.clone(), rules };
            let is_unchanged = last.rules.get(&family) == Some(&set.rules);
            if is_unchanged && RuleCounts::read(family).await?.has_all(&set) {
                continue;
            }
            if is_unchanged {
                tracing::warn!("the firewall's rules for untrusted jobs were changed, and are added again");
            }
            let _lock = lock_bridges().await?;
            firewall::replace(family, std::slice::from_ref(&set)).await?;
            last.rules.insert(family, set.rules);
        }
        last.began = Some(began);
        Ok(())
    }

    /// `None` if no rules are needed.
    async fn layout(&self) -> Result<Option<Layout<'_>>, NetworkError> {
        if !self.is_needed() {
            return Ok(None);
        }
        let addresses = self.allocs.lock().values().copied().flatten().collect();
        let routes = internal::internal_routes().await?;
        let foreign = routes.into_iter().filter(|(link, _)| !bridge::is_known_interface(link, &self.default_bridge));
        let foreign_subnets = foreign.map(|(_, subnet)| subnet).collect();
        Ok(Some(Layout { default_bridge: &self.default_bridge, foreign_subnets, addresses }))
    }
}

impl Layout<'_> {
    /// The bridges carry no routed IPv6, but every interface on them has a link-local address.
    fn rules(&self, family: Family) -> Vec<Rule> {
        let unexpected = format!("-m conntrack ! {EXPECTED}");
        let from_task = format!("OUTPUT -m owner --gid-owner {UNTRUSTED_GID} --suppl-groups");
        let from_bridges = [UNTRUSTED_PREFIX, UNTRUSTED_DOCKER_BRIDGE_PREFIX].map(|name| format!("FORWARD -i {name}+"));
        let interfaces = bridge::interface_patterns(self.default_bridge);

        let mut rules = metadata::rules(&from_task, family);
        rules.extend(from_bridges.iter().flat_map(|from| metadata::rules(from, family)));
        for interface in &interfaces {
            rules.push(Rule::filter(format!("-I {from_task} -o {interface} {unexpected} -j REJECT")));
        }
        for subnet in self.foreign_subnets.iter().filter(|subnet| Family::of(subnet.addr()) == family) {
            // The node's own address in that subnet is reached over loopback.
            rules.push(Rule::filter(format!("-I {from_task} -d {subnet} ! -o lo {unexpected} -j REJECT")));
            for from in &from_bridges {
                rules.push(Rule::mangle(format!("-I {from} -d {subnet} {unexpected} -j DROP")));
            }
            for address in self.addresses.iter().filter(|&address| subnet.contains(address)) {
                let drop = |interface| format!("-I FORWARD -s {address} -o {interface} {unexpected} -j DROP");
                rules.extend(interfaces.iter().map(drop).map(Rule::mangle));
            }
        }
        rules
    }
}
