//! The top level of the command line.

use clap::{CommandFactory, Parser, Subcommand};
use drover_command::{ColourFlags, Connection, Context, Format, Outcome, Run};
use drover_doctor::Doctor;
use drover_fleetctl::Fleet;
use drover_import::Import;

use crate::Build;
use crate::arguments::ProgramName;
use crate::commands::{
    acl, alloc, deployment, eval, events, fmt, job, manual, monitor, namespace, node, operator, scaling, server,
    service, status, top, ui, var, volume, why,
};

/// A cluster orchestrator that does what the file says, or tells you why not
#[derive(Parser)]
#[command(name = "drover", version, args_override_self = true, after_help = "Flags take one dash or two.")]
pub(crate) struct Cli<C: Subcommand> {
    #[command(subcommand)]
    pub(crate) command: C,
    #[command(flatten)]
    pub(crate) connection: Connection,
    #[command(flatten)]
    pub(crate) colour: ColourFlags,
}

#[derive(Subcommand)]
pub(crate) enum Command<B: Build> {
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
    Fleet(Fleet),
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
    AgentInfo(Format),
    /// List, add and remove servers
    #[command(subcommand)]
    Server(server::Command),
    /// Clean up
    #[command(subcommand)]
    System(server::System),
    /// Join simulated nodes, to try a cluster at scale
    Simulate(B::Simulate),
    /// Look after the cluster
    #[command(subcommand)]
    Operator(operator::Command),
    /// Copy a running Nomad's jobs, variables, policies, pools and namespaces, or report on doing so
    Import(Import),
    /// Check this machine and the cluster, and say how to mend what is wrong
    Doctor(Doctor),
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
    pub(crate) fn run(self, cx: &Context, name: ProgramName) -> Outcome {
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
            Self::Doctor(command) => command.run(cx, B::check_machine),
            Self::Completion(command) => command.run(cx, &whole::<B>()),
            Self::Manual(command) => command.run(&whole::<B>()),
            Self::Version => cx.done(name.version()),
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

/// The grammar of every command.
pub(crate) fn whole<B: Build>() -> clap::Command {
    Cli::<Command<B>>::command()
}
