//! The `drover` program: agents, and the command line that talks to them.

mod agent;
mod commands;

use std::process::ExitCode;

fn main() -> ExitCode {
    drover_cli::main::<commands::WithAgent>(std::env::args_os().collect())
}
