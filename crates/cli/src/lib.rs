//! drover's command line: a plain client of the HTTP API, which builds without the agent and for any operating
//! system. The commands that need the agent are added through [`Build`].
//!
//! | Module | Job |
//! |---|---|
//! | `arguments` | Go's way of writing flags, other programs' names, and what is refused before a command runs |
//! | `grammar` | The top level of commands |
//! | `commands` | A module for each command |
//! | `follow` | Waits for evaluations, deployments and batch work |
//! | `starter` | The files that `init` commands write |
//! | `builds` | What the Linux build adds |
//!
//! `drover_command` has what commands share, and `fleet`, `import` and `doctor` are crates of their own.

mod arguments;
mod builds;
mod commands;
mod follow;
mod grammar;
mod starter;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Subcommand};
use drover_command::{Context, Reported, with_advice};
use drover_terminal::{Output, WriteError};

use self::arguments::{ProgramName, general_flags, go_flags, unsupported};
use self::grammar::{Cli, Command};

pub use self::builds::{Build, ClientOnly, SnapshotSummary};
pub use self::commands::job::{JobFile, JobFileFlags, Validation};
pub use self::commands::var::VariableInput;

/// `job plan` gives 1 another meaning.
const PLAN_FAILED: u8 = 255;
/// What a shell reports for a program that was ended by a closed pipe.
const PIPE_CLOSED: u8 = 141;

/// Runs the command that `arguments` name, the first of which is the program.
pub fn main<B: Build>(arguments: Vec<OsString>) -> ExitCode {
    let name = ProgramName::of(&arguments);
    let arguments = name.translate(arguments);
    let is_resident = arguments.get(1).and_then(|word| word.to_str()).is_some_and(B::Resident::has_subcommand);
    let grammar = if is_resident { Cli::<B::Resident>::command() } else { grammar::whole::<B>() };
    let line = go_flags::translate(&grammar, arguments);
    let failure = ExitCode::from(if line.command == "plan" { PLAN_FAILED } else { 1 });
    let parsed = grammar
        .try_get_matches_from(&line.arguments)
        .and_then(|matches| Ok((Cli::<Command<B>>::from_arg_matches(&matches)?, full_name(&matches))));
    let (cli, command) = match parsed {
        Ok(parsed) => parsed,
        Err(usage) => {
            let refusal = unsupported::refusal(&line).map(|refusal| clap::Error::raw(usage.kind(), refusal + "\n"));
            let usage = refusal.filter(|_| usage.use_stderr()).unwrap_or(usage);
            return if usage.print().is_err() || usage.use_stderr() { failure } else { ExitCode::SUCCESS };
        }
    };
    let cx = Context {
        connection: cli.connection,
        out: Output::stdout(cli.colour.mode(), name.facts_layout()),
        err: Output::stderr(cli.colour.mode(), name.facts_layout()),
    };
    general_flags::check(&command, &line, cx.err).and_then(|()| cli.command.run(&cx, name)).unwrap_or_else(|error| {
        if error.downcast_ref().is_some_and(WriteError::is_closed_pipe) {
            return PIPE_CLOSED.into();
        }
        if !error.is::<Reported>() {
            // There is nowhere left to report a failure to report.
            let _ = cx.err.error(with_advice(&error));
        }
        failure
    })
}

/// As in `node pool list`.
fn full_name(matches: &clap::ArgMatches) -> String {
    let commands = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    commands.map(|(name, _)| name).collect::<Vec<_>>().join(" ")
}
