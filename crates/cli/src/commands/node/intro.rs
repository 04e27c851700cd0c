//! `drover node intro`: the tokens with which clients join.

use anyhow::Context as _;
use clap::Subcommand;
use drover_command::{Context, Format, Listing, Outcome, find};
use drover_model::job::Nanos;
use drover_terminal::{Table, or_empty, short_id};
use drover_wire::GoDuration;
use drover_wire::node::{Introduction, IntroductionRequest};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print a new token, which admits any number of clients until it expires
    Create {
        /// Admit them only to this pool
        #[arg(long, value_name = "POOL")]
        node_pool: Option<String>,
        /// Admit only a node of this name
        #[arg(long, value_name = "NAME")]
        node_name: Option<String>,
        /// How long it lasts [default: 1h]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<Nanos>,
        #[command(flatten)]
        format: Format,
    },
    /// List the tokens that are still good
    List(Listing),
    /// End a token. Nodes that have joined with it stay
    Revoke {
        /// The start of the token's id
        id: String,
    },
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let tokens = client.introductions();
        match self {
            Self::Create { node_pool, node_name, ttl, format } => {
                let ttl = GoDuration(ttl.unwrap_or_default().0);
                let request = IntroductionRequest { node_pool, node_name: node_name.unwrap_or_default(), ttl };
                format.show(
                    cx,
                    &tokens.create(&request).response()?,
                    |Introduction { jwt, expiration_time, .. }| {
                        cx.err.line(format_args!(
                            "Give clients this as DROVER_CLIENT_INTRO_TOKEN. It is good until {expiration_time}."
                        ))?;
                        cx.out.line(or_empty(jwt))
                    },
                )
            }
            Self::List(listing) => listing.show(cx, tokens.list(), |all| {
                let mut table = Table::new(["ID", "Pool", "Node", "Expires"]);
                for Introduction { id, node_pool, node_name, expiration_time, .. } in all {
                    table.row([&short_id(id), &or_empty(node_pool), &or_empty(node_name), &expiration_time]);
                }
                table.print(cx.out, "No introduction tokens.")
            }),
            Self::Revoke { id } => {
                let found = if id.is_empty() { Vec::new() } else { tokens.list().prefix(&id).send()? };
                let found = find::only(found, "token", &id, |token| token.id.clone())?;
                let found = found.with_context(|| {
                    format!("no token's id starts with {id:?}. `drover node intro list` lists them.")
                })?;
                tokens.revoke(&found.id).send()?;
                cx.done(format_args!("The token {} admits no more clients.", short_id(&found.id)))
            }
        }
    }
}
