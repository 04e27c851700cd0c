//! The command line: a plain client of the HTTP API. The commands that need the agent are added through [`Build`].

pub mod acl;
pub mod alloc;
pub mod build;
pub mod client;
pub mod deployment;
pub mod doctor;
pub mod eval;
pub mod events;
pub mod find;
pub mod flags;
pub mod fleet;
pub mod fmt;
pub mod follow;
pub mod follow_batch;
pub mod general_flags;
pub mod import;
pub mod input;
pub mod job;
pub mod lacks;
pub mod link;
pub mod manual;
pub mod monitor;
pub mod namespace;
pub mod node;
pub mod operator;
pub mod output;
pub mod records;
pub mod scaling;
pub mod server;
pub mod service;
pub mod starter;
pub mod status;
pub mod top;
pub mod ui;
pub mod var;
pub mod volume;
pub mod why;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use build::{Build, Run};
use client::{Client, Connection};
use input::{read_spec, read_text};
use output::{ColourChoice, Output, WriteError};

pub type Outcome = Result<ExitCode>;

pub const DONE: Outcome = Ok(ExitCode::SUCCESS);
/// The exit code for work that is stored but not running.
pub const NOT_RUNNING: u8 = 2;
/// `job plan` gives 1 another meaning.
const PLAN_FAILED: u8 = 255;
/// What a shell reports for a program that was ended by a closed pipe.
const PIPE_CLOSED: u8 = 141;

/// A cluster orchestrator that does what the file says, or tells you why not
#[derive(Parser)]
#[command(name = "drover", version, args_override_self = true, after_help = "Flags take one dash or two.")]
struct Cli<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    colour: ColourChoice,
}

#[derive(Subcommand)]
enum Command<B: Build> {
    /// Run job files on this machine alone, and stream their output
    Up(B::Up),
    /// Submit a job; short for `job run`
    Run(job::Run),
    /// Stop a job; short for `job stop`
    Stop(job::Stop),
    /// List the jobs, or show a job, allocation, node or evaluation
    Status(status::Status),
    /// Explain why a job or allocation is not running, or runs where it does
    Why(why::Why),
    /// Open the cluster's pages in a browser, signed in
    Ui(ui::Ui),
    /// Show what jobs and nodes are using, live
    Top(top::Top),
    /// Follow what happens in the cluster
    Events(events::Events),
    /// Submit, inspect and stop jobs
    #[command(subcommand)]
    Job(job::Command),
    /// Lay out HCL files in the standard way
    Fmt(fmt::Fmt),
    /// Run fleet's unit files, with fleetctl's verbs
    Fleet(fleet::Fleet),
    /// Look into the running copies of a job
    #[command(subcommand)]
    Alloc(alloc::Command),
    /// Inspect and label machines
    #[command(subcommand)]
    Node(node::Command),
    /// Follow, promote, pause and fail rollouts
    #[command(subcommand)]
    Deployment(deployment::Command),
    /// Inspect the scheduler's answers
    #[command(subcommand)]
    Eval(eval::Command),
    /// Inspect what autoscalers may do
    #[command(subcommand)]
    Scaling(scaling::Command),
    /// Find where services run, and how healthy they are
    #[command(subcommand)]
    Service(service::Command),
    /// Keep encrypted settings and secrets for tasks
    #[command(subcommand)]
    Var(var::Command<B>),
    /// Keep groups of jobs apart
    #[command(subcommand)]
    Namespace(namespace::Command),
    /// Make, list and delete host volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Say who may do what
    #[command(subcommand)]
    Acl(acl::Command),
    #[command(flatten)]
    Resident(B::Resident),
    /// Check an agent's settings
    Config(B::Config),
    /// Follow an agent's own log
    Monitor(monitor::Monitor),
    /// Show the figures of the agent being asked
    AgentInfo(output::Format),
    /// List, add and remove servers
    #[command(subcommand)]
    Server(server::Command),
    /// Clean up
    #[command(subcommand)]
    System(server::System),
    /// Join nodes that exist only on paper, to try a cluster at scale
    Simulate(B::Simulate),
    /// Look after the cluster
    #[command(subcommand)]
    Operator(operator::Command),
    /// Copy a running Nomad's jobs, variables, policies, pools and namespaces, or report on doing so
    Import(import::Import),
    /// Check this machine and the cluster, and say how to mend what is wrong
    Doctor(doctor::Doctor),
    /// Print a script with which a shell completes drover's commands
    Completion(manual::Completion),
    /// Write the man pages
    #[command(hide = true)]
    Manual(manual::Manual),
    /// Print the version
    #[command(short_flag = 'v')]
    Version,
    #[command(hide = true)]
    Init(job::Init),
    #[command(hide = true)]
    Validate(job::Validate),
    #[command(hide = true)]
    Plan(job::Plan),
    #[command(hide = true)]
    Inspect(job::Inspect),
    #[command(hide = true)]
    Start(job::Start),
    #[command(hide = true)]
    Action(job::Action),
    #[command(hide = true)]
    Logs(alloc::Logs),
    #[command(hide = true)]
    Fs(alloc::Fs),
    #[command(hide = true)]
    Exec(alloc::Exec),
}

impl<B: Build> Command<B> {
    fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Up(command) => command.run(cx),
            Self::Run(command) => command.run(cx),
            Self::Stop(command) => command.run(cx),
            Self::Status(command) => command.run(cx),
            Self::Why(command) => command.run(cx),
            Self::Ui(command) => command.run(cx),
            Self::Top(command) => command.run(cx),
            Self::Events(command) => command.run(cx),
            Self::Monitor(command) => command.run(cx),
            Self::Job(command) => command.run(cx),
            Self::Fmt(command) => command.run(cx),
            Self::Fleet(command) => command.run(cx),
            Self::Alloc(command) => command.run(cx),
            Self::Node(command) => command.run(cx),
            Self::Deployment(command) => command.run(cx),
            Self::Eval(command) => command.run(cx),
            Self::Scaling(command) => command.run(cx),
            Self::Start(command) => command.run(cx),
            Self::Action(command) => command.run(cx),
            Self::Service(command) => command.run(cx),
            Self::Var(command) => command.run(cx),
            Self::Namespace(command) => command.run(cx),
            Self::Volume(command) => command.run(cx),
            Self::Acl(command) => command.run(cx),
            Self::Resident(command) => command.run(cx),
            Self::Config(command) => command.run(cx),
            Self::AgentInfo(format) => server::agent_info(cx, &format),
            Self::Server(command) => command.run(cx),
            Self::System(command) => command.run(cx),
            Self::Simulate(command) => command.run(cx),
            Self::Operator(command) => command.run::<B>(cx),
            Self::Import(command) => command.run(cx),
            Self::Doctor(command) => command.run::<B>(cx),
            Self::Completion(command) => command.run(cx, Cli::<Self>::command()),
            Self::Manual(command) => command.run(Cli::<Self>::command()),
            Self::Version => cx.done(cx.out.name.version()),
            Self::Init(command) => command.run(cx),
            Self::Validate(command) => command.run(cx),
            Self::Plan(command) => command.run(cx),
            Self::Inspect(command) => command.run(cx),
            Self::Logs(command) => command.run(cx),
            Self::Fs(command) => command.run(cx),
            Self::Exec(command) => command.run(cx),
        }
    }
}

/// What every command is given.
pub struct Context {
    pub connection: Connection,
    pub out: Output,
    pub err: Output,
}

impl Context {
    pub fn client(&self) -> Result<Client> {
        Client::new(&self.connection)
    }

    /// Ends a command with one line.
    pub fn done(&self, line: impl std::fmt::Display) -> Outcome {
        self.out.line(line)?;
        DONE
    }
}

/// A failure that has been shown in full already.
#[derive(Debug, thiserror::Error)]
#[error("see the messages above")]
pub struct Reported;

pub fn main<B: Build>(arguments: Vec<OsString>) -> ExitCode {
    let name = link::Name::of(&arguments);
    let arguments = name.translate(fleet::by_link_name(arguments));
    let is_resident = arguments.get(1).and_then(|word| word.to_str()).is_some_and(B::Resident::has_subcommand);
    let grammar = if is_resident { Cli::<B::Resident>::command() } else { Cli::<Command<B>>::command() };
    let line = flags::translate(&grammar, arguments);
    let failure = ExitCode::from(if line.command == "plan" { PLAN_FAILED } else { 1 });
    let matches = grammar.try_get_matches_from(&line.arguments);
    let (cli, command) = match matches.and_then(|it| Ok((Cli::<Command<B>>::from_arg_matches(&it)?, full_name(&it)))) {
        Ok(read) => read,
        Err(usage) => {
            let lacking = lacks::refusal(&line).map(|refusal| clap::Error::raw(usage.kind(), refusal + "\n"));
            let usage = lacking.filter(|_| usage.use_stderr()).unwrap_or(usage);
            return if usage.print().is_err() || usage.use_stderr() { failure } else { ExitCode::SUCCESS };
        }
    };
    let cx = Context {
        connection: cli.connection,
        out: Output::stdout(&cli.colour, name),
        err: Output::stderr(&cli.colour, name),
    };
    general_flags::check(&command, &line, cx.err).and_then(|()| cli.command.run(&cx)).unwrap_or_else(|error| {
        if error.downcast_ref().is_some_and(WriteError::is_closed_pipe) {
            return PIPE_CLOSED.into();
        }
        if !error.is::<Reported>() {
            // There is nowhere left to report a failure to report.
            let _ = cx.err.error(format_args!("{error:#}"));
        }
        failure
    })
}

/// As in `node pool list`.
fn full_name(matches: &clap::ArgMatches) -> String {
    let commands = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    commands.map(|(name, _)| name).collect::<Vec<_>>().join(" ")
}

/// `DROVER_NAME`, or else `NOMAD_NAME`.
fn variable(name: &str) -> Option<String> {
    std::env::var(format!("DROVER_{name}")).ok().filter(|value| !value.is_empty()).or_else(|| nomad_variable(name))
}

fn nomad_variable(name: &str) -> Option<String> {
    std::env::var(format!("NOMAD_{name}")).ok().filter(|value| !value.is_empty())
}

/// Writes a starter file, and never over one that is there.
fn create_file(path: &Path, text: &str) -> Result<()> {
    let written =
        std::fs::File::create_new(path).and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()));
    written.with_context(|| format!("cannot create {}", path.display()))
}

/// Reads the value of a flag such as `-var name=value`.
fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as key=value")?;
    Ok((key.to_owned(), value.to_owned()))
}
