//! `drover node meta`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Subcommand;
use drover_model::reason::Displaced;
use serde_json::json;

use crate::client::Client;
use crate::output::{Facts, Format, WARY};
use crate::records::{Texts, records};
use crate::{Context, DONE, Outcome, find, key_and_value};

const PATH: &str = "/v1/client/metadata";

#[derive(Subcommand)]
pub enum Command {
    /// Set or remove keys, and list the work that this displaces
    Apply {
        #[arg(value_name = "KEY=VALUE", value_parser = key_and_value, required_unless_present = "unset")]
        pairs: Vec<(String, String)>,
        /// Keys to remove, with commas between them
        #[arg(long, value_name = "KEYS", value_delimiter = ',')]
        unset: Vec<String>,
        /// The node [default: that of the agent being asked]
        #[arg(long, value_name = "NODE")]
        node_id: Option<String>,
    },
    /// Show a node's metadata, and which of it was applied
    Read {
        /// The node [default: that of the agent being asked]
        #[arg(long, value_name = "NODE")]
        node_id: Option<String>,
        #[command(flatten)]
        format: Format,
    },
}

records! {
    struct Metadata {
        meta: Texts,
        dynamic: Texts,
        displaced: Vec<Displaced>,
    }
}

fn resolve(client: &Client, typed: Option<String>) -> Result<Option<String>> {
    typed.map(|typed| Ok(find::node(client, &typed)?.id)).transpose()
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Apply { pairs, unset, node_id } => {
                let mut changes = BTreeMap::new();
                let removals = unset.into_iter().map(|key| (key.trim().to_owned(), None));
                for (key, value) in pairs.into_iter().map(|(key, value)| (key, Some(value))).chain(removals) {
                    ensure!(changes.insert(key.clone(), value).is_none(), "the key {key:?} is given twice");
                }
                let request = client.put(PATH, json!({ "Meta": changes })).maybe("node_id", resolve(&client, node_id)?);
                let Metadata { displaced, .. } = request.read()?;
                cx.out.line("The node's metadata is changed.")?;
                displaced.iter().try_for_each(|each| cx.out.styled(WARY, format_args!("  {each}")))?;
                DONE
            }
            Self::Read { node_id, format } => {
                let answer = client.get(PATH).maybe("node_id", resolve(&client, node_id)?).value()?;
                format.show(cx, answer, |Metadata { meta, dynamic, .. }| {
                    Facts::of(&meta).print(cx.out)?;
                    cx.out.heading("Of which applied, and not from the agent's settings")?;
                    Facts::of(&dynamic).print(cx.out)
                })
            }
        }
    }
}
