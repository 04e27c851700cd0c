//! `drover fleet`: fleetctl's verbs.

mod api;
mod change;
mod file;
mod inspect;
mod list;
mod ssh;
mod wait;

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, Subcommand};
use drover_model::job::UnitState;

pub use self::file::Local;
use super::client::FleetConnection;
use super::{Context, Outcome};

#[derive(Args)]
#[command(infer_subcommands = true, version)]
pub struct Fleet {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: FleetConnection,
    #[command(flatten)]
    ssh: ssh::Settings,
    /// There is nothing more to print.
    #[arg(long, global = true, hide = true)]
    debug: bool,
}

#[derive(Subcommand)]
enum Verb {
    /// Store units, and do no more
    Submit(change::Raise),
    /// Place units on machines, without starting them
    Load(change::Raise),
    /// Place and start units, or say why that cannot be done
    Start(change::Raise),
    /// Stop units, and leave them on their machines
    Stop(change::Units),
    /// Stop units, and take them off their machines
    Unload(change::Units),
    /// Stop and start units, one after another
    Restart(change::Units),
    /// Stop units, and forget them
    Destroy(change::Units),
    /// Print a stored unit
    Cat(inspect::Cat),
    /// Show how units stand, and their latest output
    Status(inspect::Status),
    /// Print a unit's output
    Journal(inspect::Journal),
    /// List the machines that are up
    ListMachines(list::List),
    /// List the units that are on machines
    ListUnits(list::List),
    /// List the stored units
    ListUnitFiles(list::List),
    /// Open a shell on a machine, or run a command there
    Ssh(ssh::Ssh),
    /// Check unit files, without a cluster
    Verify(file::Verify),
    /// Print the version
    Version,
    #[command(hide = true)]
    FdForward(ssh::Forward),
}

impl Fleet {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = || self.connection.client(&cx.connection);
        match self.verb {
            Verb::Submit(verb) => verb.run(cx, &client()?, UnitState::Inactive),
            Verb::Load(verb) => verb.run(cx, &client()?, UnitState::Loaded),
            Verb::Start(verb) => verb.run(cx, &client()?, UnitState::Launched),
            Verb::Stop(verb) => verb.lower(cx, &client()?, UnitState::Loaded),
            Verb::Unload(verb) => verb.lower(cx, &client()?, UnitState::Inactive),
            Verb::Restart(verb) => verb.restart(cx, &client()?),
            Verb::Destroy(verb) => verb.destroy(cx, &client()?),
            Verb::Cat(verb) => verb.run(cx, &client()?),
            Verb::Status(verb) => verb.run(cx, &client()?),
            Verb::Journal(verb) => verb.run(cx, &client()?),
            Verb::ListMachines(verb) => verb.machines(cx, &client()?),
            Verb::ListUnits(verb) => verb.units(cx, &client()?),
            Verb::ListUnitFiles(verb) => verb.unit_files(cx, &client()?),
            Verb::Ssh(verb) => verb.run(&client()?, &self.ssh),
            Verb::Verify(verb) => verb.run(cx),
            Verb::Version => cx.done(format_args!("drover {}", env!("CARGO_PKG_VERSION"))),
            Verb::FdForward(verb) => verb.run(cx),
        }
    }
}

/// Under the name `fleetctl`, the program is `drover fleet`.
pub fn by_link_name(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("fleetctl")) {
        arguments.splice(..1, ["drover".into(), "fleet".into()]);
    }
    arguments
}
