//! Nomad's commands and flags that drover has not. Each is refused by name, with what to do instead.

use drover_wire::unsupported::*;

use super::go_flags::ParsedLine;

const CERTIFICATES: Unsupported =
    Unsupported("A cluster makes and renews its own certificates, and `/v1/agent/ca` gives its authority's.");
const SETUP: Unsupported =
    Unsupported("Set Consul and Vault up with their own commands, as the manual's pages on them show.");
const DATA_DIR: Unsupported =
    Unsupported("Use `drover operator snapshot save` and `inspect`, `agent-info` and `node status`.");
const BACKUPS: Unsupported = Unsupported("Run `drover operator snapshot save` from a periodic job.");
const REDACTION: Unsupported =
    Unsupported("A snapshot holds no key to its secrets, and `drover operator debug` gathers none.");
const LINUX: Unsupported = Unsupported("Agents run on Linux, and the Debian package has a systemd unit.");
const PAGES: Unsupported = Unsupported("`drover ui NAME` opens the web interface.");
const STARTERS: Unsupported = Unsupported("There is one starter job, which `drover job init` writes.");
const CONNECT: Unsupported = Unsupported("There is no Connect: services find each other through templates or DNS.");
const NAMESPACES: Unsupported = Unsupported("Say it in the job's `consul` or `vault` block.");
const OWN_CHECKS: Unsupported = Unsupported("Agents do not list themselves in Consul: check `/v1/agent/health`.");
const DEBUG: Unsupported = Unsupported("The archive holds what the API tells, and the agents' logs from then on.");
const CURL: Unsupported = Unsupported("`-verbose` shows the request that is sent.");

/// Each name stands for all the commands below it too.
const COMMANDS: &[(Unsupported, &[&str])] = &[
    (SIGN_ON, &["login", "acl auth-method", "acl binding-rule"]),
    (CSI, &["plugin", "volume deregister", "volume detach", "volume snapshot"]),
    (QUOTAS, &["quota"]),
    (SENTINEL, &["sentinel"]),
    (SIZING, &["recommendation"]),
    (LICENCE, &["license", "operator utilization"]),
    (PAUSE, &["alloc pause"]),
    (REGIONS, &["deployment unblock"]),
    (EVALUATIONS, &["eval delete"]),
    (AUTOPILOT, &["operator autopilot get-config", "operator autopilot set-config"]),
    (GOSSIP, &["operator gossip keyring install", "operator gossip keyring list"]),
    (GOSSIP, &["operator gossip keyring remove", "operator gossip keyring use"]),
    (NODE_IDENTITY, &["node identity"]),
    (INTERNALS, &["monitor export"]),
    (CERTIFICATES, &["tls"]),
    (SETUP, &["setup"]),
    (DATA_DIR, &["operator client-state", "operator snapshot state"]),
    (DATA_DIR, &["operator raft info", "operator raft logs", "operator raft state"]),
    (BACKUPS, &["operator snapshot agent"]),
    (REDACTION, &["operator snapshot redact"]),
    (LINUX, &["windows"]),
];

/// The command, which if empty is any, and the starts of its flags' names.
const FLAGS: &[(Unsupported, &str, &[&str])] = &[
    (PAGES, "", &["ui"]),
    (PRIORITY, "", &["eval-priority"]),
    (DEBUG, "operator debug", &["consul-", "vault-", "pprof-", "event-topic", "verbose"]),
    (DEBUG, "operator debug", &["log-file-export", "log-include-location", "log-lookback"]),
    (NAMESPACES, "", &["consul-namespace", "vault-namespace"]),
    (CONNECT, "", &["connect", "dev-connect"]),
    (STARTERS, "job init", &["template", "list-templates"]),
    (SETUP, "agent", &["dev-consul", "dev-vault"]),
    (OWN_CHECKS, "agent", &["consul-client-", "consul-server-"]),
    (LINUX, "agent", &["eventlog"]),
    (SERVER_LIST, "node config", &["update-servers"]),
    (CURL, "operator api", &["dryrun"]),
    (REDACTION, "operator snapshot save", &["redact"]),
    (CSI, "volume", &["secret", "plugin_id"]),
];

/// What to say of a line that could not be read, if it is one that Nomad would take.
pub(crate) fn refusal(line: &ParsedLine) -> Option<String> {
    let is_under = |command: &str| {
        let mut words = line.words.iter();
        command.split_whitespace().all(|wanted| words.next().is_some_and(|word| word == wanted))
    };
    let of_command = COMMANDS.iter().find_map(|(advice, commands)| {
        commands.iter().find(|command| is_under(command)).map(|command| advice.refusal(format_args!("`{command}`")))
    });
    let of_flag = |flag: &String| {
        let mut of_this_command = FLAGS.iter().filter(|(_, command, _)| is_under(command));
        let (advice, ..) = of_this_command.find(|(.., starts)| starts.iter().any(|start| flag.starts_with(start)))?;
        Some(advice.refusal(format_args!("the flag `-{flag}`")))
    };
    of_command.or_else(|| line.unknown_flags.iter().find_map(of_flag))
}
