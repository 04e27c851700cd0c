//! What a command is given, and how it ends.

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;
use drover_client::Client;
use drover_terminal::Output;

use crate::Connection;

/// A command's exit code, or the error that ends it.
pub type Outcome = Result<ExitCode>;

pub const DONE: Outcome = Ok(ExitCode::SUCCESS);
/// The exit code for work that is stored but not running.
pub const NOT_RUNNING: u8 = 2;

/// A command whose arguments have been parsed.
pub trait Run {
    fn run(self, cx: &Context) -> Outcome;
}

/// The general flags, and the two output streams.
pub struct Context {
    pub connection: Connection,
    pub out: Output,
    pub err: Output,
}

impl Context {
    pub fn client(&self) -> Result<Client> {
        self.connection.client()
    }

    /// Ends a command with one line.
    pub fn done(&self, line: impl Display) -> Outcome {
        self.out.line(line)?;
        DONE
    }
}
