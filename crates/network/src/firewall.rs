//! Rules of `iptables`, each marked with its owner in a comment. The rules themselves are the only record of them.
//!
//! They go in the built-in chains, because only a rule there can overrule a `FORWARD` policy of `DROP`, as Docker sets.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::process::Command;

use crate::{NetworkError, command};

const SAVE: &str = "iptables-save";
const RESTORE: &str = "iptables-restore";
const SAVE_V6: &str = "ip6tables-save";
const RESTORE_V6: &str = "ip6tables-restore";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// A kernel without IPv6 has no tables for it.
    pub(crate) fn of_kernel() -> impl Iterator<Item = Self> {
        std::iter::once(Self::V4).chain(Path::new("/proc/sys/net/ipv6").exists().then_some(Self::V6))
    }

    fn save(self) -> Result<Command, NetworkError> {
        Ok(Command::new(command::find(if self == Self::V4 { SAVE } else { SAVE_V6 })?))
    }

    fn restore(self) -> Result<Command, NetworkError> {
        let mut restore = Command::new(command::find(if self == Self::V4 { RESTORE } else { RESTORE_V6 })?);
        restore.args(["--noflush", "--wait"]);
        Ok(restore)
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Rule {
    table: &'static str,
    /// As `iptables-restore` reads it.
    line: String,
}

impl Rule {
    pub(crate) fn filter(line: String) -> Self {
        Self { table: "filter", line }
    }

    pub(crate) fn nat(line: String) -> Self {
        Self { table: "nat", line }
    }

    pub(crate) fn mangle(line: String) -> Self {
        Self { table: "mangle", line }
    }
}

/// All the rules that one owner is to have.
pub(crate) struct RuleSet {
    pub owner: String,
    pub rules: Vec<Rule>,
}

impl RuleSet {
    pub(crate) fn empty(owner: String) -> Self {
        Self { owner, rules: Vec::new() }
    }
}

pub(crate) fn check_installed() -> Result<(), NetworkError> {
    command::find(SAVE)?;
    command::find(RESTORE).map(drop)
}

/// Replaces these owners' rules, and touches no others.
pub(crate) async fn replace(family: Family, sets: &[RuleSet]) -> Result<(), NetworkError> {
    let saved = command::run(family.save()?, "").await?;
    let script = restore_script(&saved, sets);
    if !script.is_empty() {
        command::run(family.restore()?, &script).await?;
    }
    Ok(())
}

/// How many rules an owner has.
pub(crate) async fn count(family: Family, owner: &str) -> Result<usize, NetworkError> {
    let saved = command::run(family.save()?, "").await?;
    Ok(saved.lines().filter(|rule| has_owner(rule, owner)).count())
}

fn has_owner(rule: &str, owner: &str) -> bool {
    rule.split(' ').any(|word| word.trim_matches('"') == owner)
}

/// Adds rules to the network namespace at `path`. They go away with it.
pub(crate) async fn add_inside(path: &Path, family: Family, rules: Vec<Rule>) -> Result<(), NetworkError> {
    let namespace = File::open(path).map_err(NetworkError::file("open", path))?;
    let mut restore = family.restore()?;
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe {
        restore.pre_exec(move || Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?))
    };
    command::run(restore, &restore_script("", &[RuleSet { owner: "drover-group".into(), rules }])).await.map(drop)
}

fn restore_script(saved: &str, sets: &[RuleSet]) -> String {
    let is_replaced = |rule: &&str| sets.iter().any(|set| has_owner(rule, &set.owner));
    let mut tables = BTreeMap::<&str, String>::new();
    let mut table = "";
    for line in saved.lines() {
        table = line.strip_prefix('*').unwrap_or(table);
        if let Some(rule) = line.strip_prefix("-A ").filter(is_replaced) {
            writeln!(tables.entry(table).or_default(), "-D {rule}").ok();
        }
    }
    for RuleSet { owner, rules } in sets {
        for Rule { table, line } in rules {
            writeln!(tables.entry(table).or_default(), "{line} -m comment --comment {owner}").ok();
        }
    }
    tables.into_iter().map(|(table, lines)| format!("*{table}\n{lines}COMMIT\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_owners_rules_are_replaced() {
        let saved = "*filter\n-A FORWARD -j DOCKER\nCOMMIT\n*nat\n-A OUTPUT -m comment --comment \"one\" -j A\n\
                     -A OUTPUT -m comment --comment one-more -j B\nCOMMIT\n";
        let set = RuleSet { owner: "one".into(), rules: vec![Rule::filter("-A FORWARD -j C".into())] };
        let expected = "*filter\n-A FORWARD -j C -m comment --comment one\nCOMMIT\n\
                        *nat\n-D OUTPUT -m comment --comment \"one\" -j A\nCOMMIT\n";
        assert_eq!(restore_script(saved, &[set]), expected);
        assert_eq!(restore_script(saved, &[RuleSet::empty("two".into())]), "");
    }
}
