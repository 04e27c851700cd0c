//! `drover agent` and `drover simulate`, which run until they are stopped, and the check of an agent's settings.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use drover_client::DEFAULT_ADDRESS;
use drover_command::{Context, DONE, Outcome, Reported, Run, Switch, saved_token};
use drover_model::{Mhz, Mib};
use drover_settings::{FLAGS, Flag, FlagKind, Request, Settings};
use drover_terminal::BOLD;
use tempfile::TempPath;

use crate::agent::{self, Agent};

#[derive(Args)]
pub(crate) struct Start {
    /// A settings file, or a folder of them; later ones override earlier ones
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    /// Be a whole cluster on this machine, to try things out. Its tasks and data end with it
    #[arg(long)]
    dev: bool,
    #[command(flatten)]
    flags: SettingFlags,
}

impl Start {
    pub(super) fn run(self, cx: &Context) -> Outcome {
        let request = Request { dev: self.dev, paths: self.config, flags: self.flags.0, ..Request::default() };
        let mut agent = Agent::start(load(cx, &request)?)?;
        let mut serve = || {
            let _saved = if self.dev { welcome(cx, &mut agent)? } else { None };
            agent::ready::announce();
            agent.serve()
        };
        let served = serve();
        agent.stop();
        served.and(DONE)
    }
}

#[derive(Args)]
pub(crate) struct Config {
    #[command(subcommand)]
    command: ConfigCommand,
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Read settings as an agent would, and start nothing
    Validate {
        /// Files, or folders of them; later ones override earlier ones
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
}

impl Run for Config {
    fn run(self, cx: &Context) -> Outcome {
        let ConfigCommand::Validate { paths } = self.command;
        let Settings { ignored, .. } = load(cx, &Request { paths, ..Request::default() })?;
        if !ignored.is_empty() {
            cx.err.warning(format_args!("these mean nothing to drover: {}", ignored.join(", ")))?;
        }
        cx.done("The settings are valid.")
    }
}

/// Reads an agent's settings, and shows their errors in full.
pub(super) fn load(cx: &Context, request: &Request) -> Result<Settings> {
    match drover_settings::load(request) {
        Err(drover_settings::Error::Invalid { sources, diagnostics }) => {
            cx.err.diagnostics(|colour| sources.render(&diagnostics, colour))?;
            Err(Reported.into())
        }
        other => Ok(other?),
    }
}

/// Saves a development agent's token, and says how to use the agent.
fn welcome(cx: &Context, agent: &mut Agent) -> Result<Option<TempPath>> {
    let token = agent.owner_token()?;
    let saved = token.as_ref().map(|token| save_token(cx, agent.url(), token)).transpose()?.flatten();
    cx.out.styled(
        BOLD,
        format_args!("A development agent is ready at {}. Ctrl-C stops it, and its tasks.", agent.url()),
    )?;
    if agent.url() != DEFAULT_ADDRESS {
        cx.out.line(format_args!("To reach it:\n  export DROVER_ADDR={}", agent.url()))?;
    }
    if agent.url().starts_with("https:") {
        cx.out.line(format_args!("  export DROVER_CACERT={}", agent.authority_file().display()))?;
    }
    if let Some(link) = agent.pages(token.as_deref())? {
        cx.out.line(format_args!("See it in a browser:\n  {link}"))?;
    }
    // Where the token is in a file, it stays out of whatever collects this output.
    match (&saved, token) {
        (Some(file), _) => cx.out.line(format_args!(
            "Your own drover commands find its token. For other clients:\n  export NOMAD_TOKEN=$(cat '{}')",
            file.display()
        ))?,
        (None, Some(token)) => cx.out.line(format_args!("Its token:\n  export NOMAD_TOKEN={token}"))?,
        (None, None) => {}
    }
    Ok(saved)
}

/// Saves a token for the same user's other commands, or warns that it cannot.
pub(super) fn save_token(cx: &Context, address: &str, token: &str) -> Result<Option<TempPath>> {
    match saved_token::save(address, token) {
        Ok(file) => Ok(Some(file)),
        Err(error) => {
            cx.err.warning(format_args!("the token is not saved for other commands: {error:#}"))?;
            Ok(None)
        }
    }
}

/// The flags that each stand for a setting.
struct SettingFlags(Vec<(&'static Flag, Vec<String>)>);

impl Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(|flag| {
            let argument = Arg::new(flag.name).long(flag.name).help(flag.help).hide(flag.help.is_empty());
            match flag.kind {
                FlagKind::Switch => argument.switch(),
                FlagKind::Value => argument.value_name("VALUE"),
                FlagKind::List => argument.value_name("VALUE").action(ArgAction::Append),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |flag: &Flag| match flag.kind {
            FlagKind::Switch => Some(vec![matches.get_one::<bool>(flag.name)?.to_string()]),
            FlagKind::Value | FlagKind::List => Some(matches.get_many::<String>(flag.name)?.cloned().collect()),
        };
        Ok(Self(FLAGS.iter().filter_map(|flag| Some((flag, values(flag)?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

#[derive(Args)]
pub(crate) struct Simulate {
    /// The servers' addresses, with commas between them
    #[arg(long, required = true, value_delimiter = ',', value_parser = drover_settings::join_address)]
    servers: Vec<String>,
    /// How many nodes
    #[arg(long, default_value_t = 100)]
    nodes: u32,
    /// Each node's processor, in MHz
    #[arg(long, default_value_t = 16_000)]
    cpu: u64,
    /// Each node's memory, in MiB
    #[arg(long, default_value_t = 32_768)]
    memory: u64,
    /// How many values meta.rack takes
    #[arg(long, default_value_t = 1)]
    racks: u32,
    /// How many connections the nodes share
    #[arg(long, default_value_t = 4)]
    connections: u32,
}

impl Run for Simulate {
    fn run(self, _: &Context) -> Outcome {
        let Self { servers, nodes, cpu, memory, racks, connections } = self;
        agent::simulate(&agent::Simulation { servers, nodes, cpu: Mhz(cpu), memory: Mib(memory), racks, connections })?;
        DONE
    }
}
