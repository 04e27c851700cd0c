//! `drover node intro`: the tokens with which clients join.

use anyhow::Context as _;
use clap::Subcommand;
use drover_model::job::Nanos;
use serde_json::json;

use crate::client::path;
use crate::output::{Format, Listing, Table, short};
use crate::records::records;
use crate::{Context, Outcome, find};

const CREATE: &str = "/v1/acl/identity/client-introduction-token";
const LIST: &str = "/v1/acl/identity/client-introduction-tokens";

#[derive(Subcommand)]
pub enum Command {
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

records! {
    struct Introduction {
        #[serde(rename = "ID")]
        id: String,
        #[serde(rename = "JWT")]
        secret: String,
        node_pool: String,
        node_name: String,
        expiration_time: String,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Create { node_pool, node_name, ttl, format } => {
                let answer =
                    client.put(CREATE, json!({ "NodePool": node_pool, "NodeName": node_name, "TTL": ttl })).value()?;
                format.show(cx, answer, |Introduction { secret, expiration_time, .. }| {
                    cx.err.line(format_args!(
                        "Give clients this as DROVER_CLIENT_INTRO_TOKEN. It is good until {expiration_time}."
                    ))?;
                    cx.out.line(secret)
                })
            }
            Self::List(listing) => listing.show(cx, client.get(LIST), |tokens: Vec<Introduction>| {
                let mut table = Table::new(["ID", "Pool", "Node", "Expires"]);
                tokens
                    .iter()
                    .for_each(|it| table.row([&short(&it.id), &it.node_pool, &it.node_name, &it.expiration_time]));
                table.print(cx.out, "No introduction tokens.")
            }),
            Self::Revoke { id } => {
                let mut found: Vec<Introduction> = client.get(LIST).query("prefix", &id).read()?;
                found.retain(|_| !id.is_empty());
                let found = find::only(found, "token", &id, |token| token.id.clone())?;
                let found = found.with_context(|| {
                    format!("no token's id starts with {id:?}. `drover node intro list` lists them.")
                })?;
                client.delete(path!("/v1/acl/identity/client-introduction-token/{}", found.id)).send()?;
                cx.done(format_args!("The token {} admits no more clients.", short(&found.id)))
            }
        }
    }
}
