//! Rules of `iptables`, each marked with its owner in a comment. The rules themselves are the only record of them.
//!
//! They go in the built-in chains, because only a rule there can overrule a `FORWARD` policy of `DROP`, as Docker sets.

use std::collections::{BTreeMap, BTreeSet, HashMap};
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

    pub(crate) fn is_mangle(&self) -> bool {
        self.table == "mangle"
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

/// How many rules there are, by owner and table.
pub(crate) struct RuleCounts(HashMap<(String, String), usize>);

impl RuleCounts {
    pub(crate) async fn read(family: Family) -> Result<Self, NetworkError> {
        let saved = command::run(family.save()?, "").await?;
        let mut counts = HashMap::new();
        let mut table = "";
        for line in saved.lines() {
            table = line.strip_prefix('*').unwrap_or(table);
            if let Some(owner) = line.split_once(" --comment ").and_then(|(_, rest)| rest.split(' ').next()) {
                *counts.entry((owner.trim_matches('"').to_owned(), table.to_owned())).or_default() += 1;
            }
        }
        Ok(Self(counts))
    }

    /// `iptables-save` spells a rule its own way, so only numbers are compared, in the tables that the set uses.
    pub(crate) fn has_all(&self, set: &RuleSet) -> bool {
        let wanted = |table| set.rules.iter().filter(|rule| rule.table == table).count();
        let tables: BTreeSet<_> = set.rules.iter().map(|rule| rule.table).collect();
        tables.into_iter().all(|table| self.0.get(&(set.owner.clone(), table.to_owned())) == Some(&wanted(table)))
    }
}

/// Whether `iptables` keeps its rules in nftables, and not in the legacy tables.
pub(crate) async fn is_nftables() -> bool {
    let Ok(mut save) = Family::V4.save() else { return false };
    save.arg("--version");
    command::run(save, "").await.is_ok_and(|version| version.contains("nf_tables"))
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
