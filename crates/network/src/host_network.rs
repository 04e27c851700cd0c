//! Keeps an untrusted job's tasks in the host network from cloud metadata, and from other tasks' unpublished ports.
//!
//! Such a task has a supplementary group that it cannot drop, and the firewall matches on the groups of a socket's owner.
//! An agent has one set of these rules, for as long as any of its allocations needs it.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use drover_model::AllocId;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};

use crate::firewall::{self, Family, Rule, RuleSet};
use crate::host::{check_privileged, lock_bridges};
use crate::{NetworkError, bridge, metadata};

/// The supplementary group of those tasks. Debian and systemd both leave this id unallocated, and it fits in the 16 bits
/// that a container's id mapping often has.
pub const UNTRUSTED_GID: u32 = 65529;

/// Fails unless this process can add firewall rules.
pub fn check_firewall() -> Result<(), NetworkError> {
    check_privileged()?;
    firewall::check_installed()
}

pub(crate) struct HostFirewall {
    rule_owner: String,
    /// The allocations that need the rules.
    allocs: Mutex<BTreeSet<AllocId>>,
    /// Whether this process has added the rules. It is locked while they change.
    is_installed: tokio::sync::Mutex<bool>,
}

impl HostFirewall {
    /// `allocs` are those that an earlier agent with this state directory had added.
    pub(crate) fn new(state_dir: &Path, allocs: BTreeSet<AllocId>) -> Self {
        let hash = digest(&SHA256, state_dir.as_os_str().as_bytes());
        let rule_owner = format!("drover-host-{}", hex::encode(&hash.as_ref()[..6]));
        Self { rule_owner, allocs: Mutex::new(allocs), is_installed: false.into() }
    }

    /// Returns once the rules are in force.
    pub(crate) async fn add(&self, alloc: AllocId, default_bridge: &str) -> Result<(), NetworkError> {
        check_firewall()?;
        self.allocs.lock().insert(alloc);
        let mut is_installed = self.is_installed.lock().await;
        if !*is_installed {
            self.replace(|family| rules(default_bridge, family)).await?;
            *is_installed = true;
        }
        Ok(())
    }

    /// Removes the rules with the last allocation that needs them.
    pub(crate) async fn remove(&self, alloc: AllocId) -> Result<(), NetworkError> {
        if !self.allocs.lock().contains(&alloc) {
            return Ok(());
        }
        let mut is_installed = self.is_installed.lock().await;
        let is_last = self.allocs.lock().iter().all(|&other| other == alloc);
        if is_last {
            *is_installed = false;
            self.replace(|_| Vec::new()).await?;
        }
        self.allocs.lock().remove(&alloc);
        Ok(())
    }

    async fn replace(&self, rules: impl Fn(Family) -> Vec<Rule>) -> Result<(), NetworkError> {
        let _lock = lock_bridges().await?;
        for family in Family::of_kernel() {
            firewall::replace(family, &[RuleSet { owner: self.rule_owner.clone(), rules: rules(family) }]).await?;
        }
        Ok(())
    }
}

/// The bridges carry no routed IPv6, but every interface on them has a link-local address.
fn rules(default_bridge: &str, family: Family) -> Vec<Rule> {
    let from_task = format!("OUTPUT -m owner --gid-owner {UNTRUSTED_GID} --suppl-groups");
    let reject = |interface| format!("-I {from_task} -o {interface} -m conntrack ! {} -j REJECT", bridge::EXPECTED);
    let to_bridges = bridge::interface_patterns(default_bridge).into_iter().map(reject).map(Rule::filter);
    to_bridges.chain(metadata::rules(&from_task, family)).collect()
}
