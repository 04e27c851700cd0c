//! `drover node pool`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use drover_command::{Context, Detail, Format, Listing, Outcome, read_spec};
use drover_hcl::{Attribute, Body, Diagnostic};
use drover_terminal::{Facts, Table, or_empty};
use drover_wire::node::NodePoolRequest;

use super::status;
use crate::commands::job;
use crate::starter::{Init, Starter};

const STARTER: Starter = Starter {
    stem: "pool.nomad",
    hcl: r#"node_pool "example" {
  description = "Nodes join with client { node_pool = \"example\" }, and jobs with node_pool = \"example\"."

  meta {
    owner = "platform"
  }
}
"#,
    json: r#"{
  "Description": "An example pool",
  "Meta": {
    "owner": "platform"
  },
  "Name": "example"
}
"#,
    next: "node pool apply ",
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the pools
    List(Listing),
    /// Show a pool
    Info {
        pool: String,
        #[command(flatten)]
        format: Format,
    },
    /// List a pool's nodes
    Nodes {
        pool: String,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        listing: Listing,
    },
    /// List a pool's jobs
    Jobs {
        pool: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Write a pool file to start from
    Init(Init),
    /// Create or change a pool
    Apply {
        /// A file in HCL or JSON, or - for standard input
        file: PathBuf,
        /// The format is told from the file itself.
        #[arg(long, hide = true)]
        json: bool,
    },
    /// Delete a pool that has no nodes or jobs
    Delete { pool: String },
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let pools = client.node_pools();
        match self {
            Self::List(listing) => listing.show(cx, pools.list(), |all| {
                let mut table = Table::new(["Name", "Description"]);
                for pool in &all {
                    table.row([&pool.name, &pool.description]);
                }
                table.print(cx.out, "No pools.")
            }),
            Self::Info { pool, format } => format.show(cx, &pools.get(&pool).response()?, |pool| {
                Facts::default().with("Name", pool.name).with("Description", pool.description).print(cx.out)?;
                cx.out.heading("Meta")?;
                Facts::of(&pool.meta).print(cx.out)
            }),
            Self::Nodes { pool, detail, listing } => {
                listing.show(cx, pools.nodes(&pool), |nodes| status::print_list(cx, nodes, detail, None))
            }
            Self::Jobs { pool, listing } => {
                listing.show(cx, pools.jobs(&pool), |jobs| job::print_list(cx, &jobs, Detail::default()))
            }
            Self::Init(init) => init.write(cx, &STARTER),
            Self::Apply { file, .. } => {
                let request = read_spec(cx, &file, read)?;
                pools.put(&request).send()?;
                cx.done(format_args!("The pool {} is stored.", or_empty(request.name)))
            }
            Self::Delete { pool } => {
                pools.delete(&pool).send()?;
                cx.done(format_args!("The pool {pool} is deleted."))
            }
        }
    }
}

/// Reads one `node_pool` block, or the API's JSON for a pool.
fn read(file: &Body) -> Result<NodePoolRequest, Diagnostic> {
    let (mut pool, body) = match (file.blocks.as_slice(), file.attributes.is_empty()) {
        ([], false) => (NodePoolRequest::default(), file),
        ([block], true) if block.kind.text == "node_pool" && block.labels.len() == 1 => {
            (NodePoolRequest { name: Some(block.labels[0].text.clone()), ..NodePoolRequest::default() }, &block.body)
        }
        _ => return Err(Diagnostic::error(file.span, "expected one `node_pool \"name\" { ... }` block")),
    };
    let unknown = |name: &drover_hcl::Name| {
        Diagnostic::error(name.span, format!("drover's pools have no `{}`", name.text))
            .suggest(&name.text, ["description", "meta"])
    };
    let mut meta = Vec::new();
    for Attribute { name, value } in body.attributes.iter().filter(|attribute| !attribute.value.is_absent()) {
        match name.text.to_ascii_lowercase().as_str() {
            "name" if file.blocks.is_empty() => pool.name = Some(value.text()?.plain()),
            "description" => pool.description = value.text()?.plain(),
            "meta" => meta.extend(value.object()?),
            "createindex" | "modifyindex" => {}
            _ => return Err(unknown(name)),
        }
    }
    for block in &body.blocks {
        match block.body.blocks.first() {
            None if block.kind.text == "meta" => meta.extend(&block.body.attributes),
            inner => return Err(unknown(&inner.filter(|_| block.kind.text == "meta").unwrap_or(block).kind)),
        }
    }
    for Attribute { name, value } in meta {
        pool.meta.insert(name.text.clone(), value.text()?.plain());
    }
    Ok(pool)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(text: &str) -> Result<NodePoolRequest, String> {
        let mut sources = drover_hcl::Sources::default();
        let file = sources.add("pool", text);
        read(&drover_hcl::read(&sources, file).body).map_err(|error| error.message)
    }

    #[test]
    fn a_pool_is_read_from_hcl_or_json_and_nothing_in_it_is_dropped() {
        let hcl = pool("node_pool \"gpu\" { description = \"Big\", meta { a = 1 } }").unwrap();
        assert_eq!((hcl.name.as_deref().unwrap(), hcl.meta["a"].as_str()), ("gpu", "1"));
        assert_eq!(pool(r#"{"Name": "gpu", "Description": "Big", "Meta": {"a": "1"}}"#), Ok(hcl));
        assert_eq!(pool(STARTER.hcl).unwrap().name.unwrap(), "example");
        assert_eq!(pool(STARTER.json).unwrap().name.unwrap(), "example");
        assert!(pool("node_pool \"a\" { scheduler_config {} }").unwrap_err().contains("`scheduler_config`"));
    }
}
