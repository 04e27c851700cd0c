//! Privileges that a task gets only where the node's settings grant them.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A node grants these for each driver apart, and a task is placed only where all that it needs are granted.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Privilege {
    /// A privileged container, or a namespace that is shared with the node.
    Privileged,
    /// Paths outside the allocation's directory, devices and named volumes.
    HostPaths,
    Capability(Capability),
    /// An OCI runtime, by its name in Docker.
    Runtime(String),
}

impl Privilege {
    /// What to write in the driver's `plugin` block to grant it.
    pub fn setting(&self) -> String {
        match self {
            Self::Privileged => "allow_privileged = true".into(),
            Self::HostPaths => "volumes { enabled = true }".into(),
            Self::Capability(capability) => format!("\"{capability}\" in allow_caps"),
            Self::Runtime(runtime) => format!("{runtime:?} in allow_runtimes"),
        }
    }
}

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Privileged => f.write_str("privileged access"),
            Self::HostPaths => f.write_str("host paths"),
            Self::Capability(capability) => write!(f, "the capability {capability}"),
            Self::Runtime(runtime) => write!(f, "the runtime {runtime:?}"),
        }
    }
}

/// One of Linux's capabilities.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Capability(u8);

/// A name in `cap_add`, `cap_drop` or `allow_caps` that Linux does not have.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a Linux capability")]
pub struct UnknownCapability(pub String);

impl Capability {
    /// The names, in the order of their numbers.
    #[rustfmt::skip]
    pub const NAMES: [&str; 41] = [
        "chown", "dac_override", "dac_read_search", "fowner", "fsetid", "kill", "setgid", "setuid", "setpcap",
        "linux_immutable", "net_bind_service", "net_broadcast", "net_admin", "net_raw", "ipc_lock", "ipc_owner",
        "sys_module", "sys_rawio", "sys_chroot", "sys_ptrace", "sys_pacct", "sys_admin", "sys_boot", "sys_nice",
        "sys_resource", "sys_time", "sys_tty_config", "mknod", "lease", "audit_write", "audit_control", "setfcap",
        "mac_override", "mac_admin", "syslog", "wake_alarm", "block_suspend", "audit_read", "perfmon", "bpf",
        "checkpoint_restore",
    ];

    pub fn number(self) -> u8 {
        self.0
    }

    pub fn all() -> BTreeSet<Self> {
        (0..Self::NAMES.len() as u8).map(Self).collect()
    }

    /// The default set: what a task has without `cap_add` and `cap_drop`, and what a node grants without `allow_caps`.
    pub fn usual() -> BTreeSet<Self> {
        let names = "audit_write chown dac_override fowner fsetid kill mknod net_bind_service setfcap setgid setpcap \
                     setuid sys_chroot";
        names.split_whitespace().flat_map(str::parse).collect()
    }

    /// Reads a list in which `all` stands for every one.
    pub fn named(names: &[String]) -> Result<BTreeSet<Self>, UnknownCapability> {
        let mut named = BTreeSet::new();
        for name in names {
            if name.trim().eq_ignore_ascii_case("all") {
                named.extend(Self::all());
            } else {
                named.insert(name.parse()?);
            }
        }
        Ok(named)
    }
}

/// Reads a name in any letter case, with or without `CAP_`.
impl FromStr for Capability {
    type Err = UnknownCapability;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase();
        let number = Self::NAMES.iter().position(|known| *known == name.strip_prefix("cap_").unwrap_or(&name));
        number.map(|number| Self(number as u8)).ok_or_else(|| UnknownCapability(text.to_owned()))
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.get(usize::from(self.0)) {
            Some(name) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}

/// What a task's `cap_add` and `cap_drop` ask for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CapabilityRequest {
    /// The capabilities that the task names, and so cannot do without.
    pub added: BTreeSet<Capability>,
    dropped: BTreeSet<Capability>,
}

impl CapabilityRequest {
    /// As in Docker, a name wins over `all`, and otherwise adding wins over dropping.
    pub fn new(add: &[String], drop: &[String]) -> Result<Self, UnknownCapability> {
        let mut added = Capability::named(add)?;
        let dropped = Capability::named(drop)?;
        if added == Capability::all() {
            added = &added - &dropped;
        }
        Ok(Self { added, dropped })
    }

    /// What the task runs with: the added ones, and the usual ones that it keeps and the node grants.
    pub fn effective(&self, granted: &BTreeSet<Privilege>) -> BTreeSet<Capability> {
        let kept = &Capability::usual() - &self.dropped;
        let kept = kept.into_iter().filter(|&capability| granted.contains(&Privilege::Capability(capability)));
        kept.chain(self.added.iter().copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn effective(add: &[&str], drop: &[&str], granted: BTreeSet<Capability>) -> Vec<String> {
        let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect::<Vec<_>>();
        let granted = granted.into_iter().map(Privilege::Capability).collect();
        let asked = CapabilityRequest::new(&owned(add), &owned(drop)).unwrap();
        asked.effective(&granted).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_name_wins_over_all() {
        assert_eq!(effective(&["CAP_NET_RAW"], &["ALL"], Capability::all()), ["net_raw"]);
        let but_one = effective(&["all"], &["sys_admin"], Capability::all());
        assert_eq!((but_one.len(), but_one.contains(&"sys_admin".into())), (40, false));
    }

    #[test]
    fn a_usual_capability_that_the_node_does_not_grant_is_left_out() {
        assert_eq!(effective(&[], &[], Capability::usual()).len(), 13);
        assert_eq!(effective(&[], &[], ["kill".parse().unwrap(), "bpf".parse().unwrap()].into()), ["kill"]);
    }
}
