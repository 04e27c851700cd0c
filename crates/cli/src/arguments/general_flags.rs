//! Which commands use the general flags. The grammar takes those anywhere, so a command that would drop one refuses it.

use anyhow::{Result, bail};
use drover_terminal::Output;

use super::go_flags::ParsedLine;

/// The most that a command makes of the general flags.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Uses {
    Nothing,
    /// The command reads job files, which take their namespace from the flag, and asks no agent.
    Namespace,
    /// The same, but Nomad's command asks an agent, so scripts pass the flags for that.
    NamespaceAndWarns,
    /// The command asks an agent about what no namespace holds.
    Agent,
    AgentAndNamespace,
}

/// Each name stands for the commands below it too, and the longest that fits counts. A command that is not listed
/// uses nothing.
const COMMANDS: &[(Uses, &[&str])] = &[
    (Uses::AgentAndNamespace, &["job", "alloc", "deployment", "eval", "scaling", "service", "var", "volume", "fleet"]),
    (Uses::AgentAndNamespace, &["run", "stop", "start", "plan", "inspect", "action", "logs", "fs", "exec"]),
    (Uses::AgentAndNamespace, &["status", "why", "ui", "top", "events", "import"]),
    (Uses::AgentAndNamespace, &["acl policy apply", "node pool jobs", "operator api"]),
    (Uses::Agent, &["node", "namespace", "acl", "server", "system", "operator", "monitor", "agent-info", "doctor"]),
    (Uses::NamespaceAndWarns, &["job validate", "validate"]),
    (Uses::Namespace, &["up"]),
    (Uses::Nothing, &["init", "job init", "var init", "volume init", "node pool init", "fmt", "config"]),
    (Uses::Nothing, &["fleet verify", "fleet version", "fleet fd-forward"]),
    (Uses::Nothing, &["operator gossip", "operator snapshot inspect"]),
    (Uses::Nothing, &["agent", "simulate", "completion", "manual", "version"]),
    (Uses::Nothing, &["keeper", "docker-helper", "lock-supervisor"]),
];

/// Flags that scripts for Nomad or fleetctl pass, and that ask for something which drover does not do.
const WITHOUT_EFFECT: [(&str, &[&str]); 3] = [
    ("fleet", &["debug", "etcd-key-prefix", "request-timeout", "sudo"]),
    ("var put", &["verbose"]),
    ("var lock", &["verbose"]),
];

/// Any command may have an error to show.
const FOR_ALL: [&str; 2] = ["no-color", "force-color"];

fn uses(command: &str) -> Option<Uses> {
    let is_under = |name: &str| command.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '));
    let listed = COMMANDS.iter().flat_map(|(uses, names)| names.iter().map(move |name| (*uses, name)));
    listed.filter(|(_, name)| is_under(name)).max_by_key(|(_, name)| name.len()).map(|(uses, _)| uses)
}

/// `command` is the full name, as in `node pool list`. Variables are not checked, since they are set for many commands.
pub(crate) fn check(command: &str, line: &ParsedLine, err: Output) -> Result<()> {
    let ignored = WITHOUT_EFFECT.iter().filter(|(name, _)| command.starts_with(name)).flat_map(|(_, flags)| *flags);
    for flag in ignored.filter(|&ignored| line.flags.iter().any(|given| given == ignored)) {
        err.warning(format_args!("`-{flag}` has no effect here"))?;
    }
    let is_given = |flag: &str| line.flags.iter().any(|given| given == flag);
    if is_given("endpoint") && is_given("address") {
        bail!("`-endpoint` and `-address` both name the agent: give one of them");
    }
    let uses = uses(command).unwrap_or(Uses::Nothing);
    for flag in line.general_flags.iter().filter(|flag| !FOR_ALL.contains(&flag.as_str())) {
        match (uses, flag == "namespace") {
            (Uses::Nothing | Uses::Agent, true) => {
                bail!("`{command}` does not act on one namespace, so it takes no `-namespace`")
            }
            (Uses::Nothing | Uses::Namespace, false) => bail!("`{command}` asks no agent, so it takes no `-{flag}`"),
            (Uses::NamespaceAndWarns, false) => {
                err.warning(format_args!("`-{flag}` has no effect: the file is checked here, and no agent is asked"))?;
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn every_command_says_what_it_uses() {
        for command in crate::grammar::whole::<crate::ClientOnly>().get_subcommands() {
            assert!(uses(command.get_name()).is_some(), "{}", command.get_name());
        }
    }

    fn sources(dir: &Path) -> Vec<String> {
        let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let read = |path: std::path::PathBuf| {
            if path.is_dir() { sources(&path) } else { vec![std::fs::read_to_string(path).unwrap()] }
        };
        paths.flat_map(read).collect()
    }

    /// The compiler cannot say that a flag's field is never read, since clap's own code reads each.
    #[test]
    fn a_commands_own_flags_are_read_or_warned_of() {
        // These ask for what drover does anyway, or are the other half of a required choice.
        let needless = ["authenticate", "detach", "disable", "global", "now", "own", "policy_override", "prune", "yes"];
        let is_excused = |field: &str| {
            field.starts_with('_')
                || needless.contains(&field)
                || WITHOUT_EFFECT.iter().any(|(_, flags)| flags.contains(&&*field.replace('_', "-")))
        };
        let dirs = ["src", "../command/src", "../doctor/src", "../fleetctl/src", "../import/src", "../../src/commands"];
        for source in dirs.iter().flat_map(|dir| sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join(dir))) {
            let code: Vec<_> = source.lines().map(str::trim).filter(|line| !line.starts_with("//")).collect();
            let words = || code.iter().flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'));
            for pair in code.windows(2).filter(|pair| pair[0].starts_with("#[arg(") && pair[0].ends_with(")]")) {
                let field = pair[1].split(": ").next().unwrap().rsplit(' ').next().unwrap();
                assert!(
                    words().filter(|word| *word == field).count() > 1 || is_excused(field),
                    "nothing reads {field}"
                );
            }
        }
    }

    #[test]
    fn the_longest_name_counts() {
        assert_eq!(uses("node pool list"), Some(Uses::Agent));
        assert_eq!(uses("node pool jobs"), Some(Uses::AgentAndNamespace));
        assert_eq!(uses("agent-info"), Some(Uses::Agent));
    }
}
