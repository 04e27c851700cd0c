//! Rules of `iptables`, each marked with its owner in a comment. The rules themselves are the only record of them.
//!
//! They go in the usual chains, because only a rule there can overrule a `FORWARD` policy of `DROP`, as Docker sets.

use std::collections::BTreeMap;
use std::fmt::Write;

use tokio::process::Command;

use super::tool;

pub(super) const SAVE: &str = "iptables-save";
pub(super) const RESTORE: &str = "iptables-restore";

/// An owner, and all the rules that it is to have: each a table, and a line for it.
pub(super) type Wanted = (String, Vec<(&'static str, String)>);

/// Replaces these owners' rules, and touches no others.
pub(super) async fn set(wanted: &[Wanted]) -> Result<(), String> {
    let script = script(&tool::run(&mut Command::new(tool::find(SAVE)?), "").await?, wanted);
    if !script.is_empty() {
        tool::run(Command::new(tool::find(RESTORE)?).args(["--noflush", "--wait"]), &script).await?;
    }
    Ok(())
}

fn script(saved: &str, wanted: &[Wanted]) -> String {
    let (mut tables, mut table) = (BTreeMap::<&str, String>::new(), "");
    let is_owned =
        |rule: &str| rule.split(' ').any(|word| wanted.iter().any(|(owner, _)| owner == word.trim_matches('"')));
    for line in saved.lines() {
        table = line.strip_prefix('*').unwrap_or(table);
        if let Some(rule) = line.strip_prefix("-A ").filter(|rule| is_owned(rule)) {
            writeln!(tables.entry(table).or_default(), "-D {rule}").ok();
        }
    }
    for (owner, (table, rule)) in wanted.iter().flat_map(|(owner, rules)| rules.iter().map(move |rule| (owner, rule))) {
        writeln!(tables.entry(table).or_default(), "{rule} -m comment --comment {owner}").ok();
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
        let changed = script(saved, &[("one".into(), vec![("filter", "-A FORWARD -j C".into())])]);
        let expected = "*filter\n-A FORWARD -j C -m comment --comment one\nCOMMIT\n\
                        *nat\n-D OUTPUT -m comment --comment \"one\" -j A\nCOMMIT\n";
        assert_eq!(changed, expected);
        assert_eq!(script(saved, &[("two".into(), Vec::new())]), "");
    }
}
