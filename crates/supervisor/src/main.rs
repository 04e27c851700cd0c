//! The supervisor without the rest of drover, so that this crate's tests can start and kill a real one.

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    match std::env::args_os().nth(1) {
        Some(dir) => drover_supervisor::main(Path::new(&dir), drover_supervisor::Orphans::Kept),
        None => {
            eprintln!("usage: drover-supervisor DIR");
            ExitCode::FAILURE
        }
    }
}
