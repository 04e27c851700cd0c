//! The command line without the agent, for machines that only talk to a cluster.

use std::process::ExitCode;

fn main() -> ExitCode {
    drover_cli::main::<drover_cli::ClientOnly>(std::env::args_os().collect())
}
