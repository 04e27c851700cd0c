//! The `drover` program: agents, and the command line that talks to them.

mod agent;
mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::main(std::env::args_os().collect())
}
