//! `drover acl`: policies, roles and tokens.

mod policy;
mod role;
mod token;

use clap::Subcommand;
use drover_command::{Context, Outcome};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a cluster's first token. Run it on a server's own machine
    Bootstrap(token::Bootstrap),
    /// Say what tokens may do
    #[command(subcommand)]
    Policy(policy::Command),
    /// Give a name to a set of policies
    #[command(subcommand)]
    Role(role::Command),
    /// Make, inspect and delete tokens
    #[command(subcommand)]
    Token(token::Command),
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Bootstrap(command) => command.run(cx),
            Self::Policy(command) => command.run(cx),
            Self::Role(command) => command.run(cx),
            Self::Token(command) => command.run(cx),
        }
    }
}
