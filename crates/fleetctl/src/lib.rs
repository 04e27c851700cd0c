//! `drover fleet`: fleetctl's verbs.
//!
//! | Module | Job |
//! |---|---|
//! | `change` | The verbs that store units and change their states |
//! | `wait` | Waits for units to reach a state |
//! | `inspect`, `list` | `cat`, `status`, `journal`, and the three lists |
//! | `ssh` | `ssh`, and the far end of fleetctl's tunnels |
//! | `file` | Unit files on this machine, and `verify` |
//! | `connection`, `units` | fleetctl's connection flags, and lookups |

mod change;
mod connection;
mod file;
mod inspect;
mod list;
mod ssh;
mod units;
mod wait;

use clap::{Args, Subcommand};
use drover_command::{Context, Outcome, Run};
use drover_model::job::UnitState;

use self::connection::FleetConnection;

pub use self::file::LocalUnit;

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
    Submit(change::Start),
    /// Place units on machines, without starting them
    Load(change::Start),
    /// Place and start units, or say why that cannot be done
    Start(change::Start),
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

impl Run for Fleet {
    fn run(self, cx: &Context) -> Outcome {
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
