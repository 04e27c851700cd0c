//! `drover acl`: policies, roles and tokens.

mod policy;
mod role;
mod token;

use clap::Subcommand;

use super::records::records;
use super::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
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
    pub fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Bootstrap(command) => command.run(cx),
            Self::Policy(command) => command.run(cx),
            Self::Role(command) => command.run(cx),
            Self::Token(command) => command.run(cx),
        }
    }
}

records! {
    /// A role's policy, or a token's role.
    struct Link {
        name: String,
    }
}

fn names(links: &[Link]) -> String {
    links.iter().map(|link| link.name.as_str()).collect::<Vec<_>>().join(", ")
}
