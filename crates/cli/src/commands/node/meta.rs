//! `drover node meta`.

use std::collections::BTreeMap;

use anyhow::ensure;
use clap::Subcommand;
use drover_command::{Context, DONE, Format, Outcome, find, key_and_value};
use drover_terminal::{Facts, WARN};
use drover_wire::node::{NodeMeta, NodeMetaRequest};

#[derive(Subcommand)]
pub(crate) enum Command {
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

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Apply { pairs, unset, node_id } => {
                let mut changes = BTreeMap::new();
                let removals = unset.into_iter().map(|key| (key.trim().to_owned(), None));
                for (key, value) in pairs.into_iter().map(|(key, value)| (key, Some(value))).chain(removals) {
                    ensure!(changes.insert(key.clone(), value).is_none(), "the key {key:?} is given twice");
                }
                let node = find::node_id(&client, node_id.as_deref())?;
                let applied =
                    client.nodes().apply_meta(node, &NodeMetaRequest { node_id: None, meta: changes }).send()?;
                cx.out.line("The node's metadata is changed.")?;
                for displaced in applied.displaced.unwrap_or_default() {
                    cx.out.styled(WARN, format_args!("  {displaced}"))?;
                }
                DONE
            }
            Self::Read { node_id, format } => {
                let response = client.nodes().meta(find::node_id(&client, node_id.as_deref())?).response()?;
                format.show(cx, &response, |NodeMeta { meta, dynamic, .. }| {
                    Facts::of(&meta).print(cx.out)?;
                    cx.out.heading("Of which applied, and not from the agent's settings")?;
                    Facts::of(dynamic.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)))).print(cx.out)
                })
            }
        }
    }
}
