//! `drover node pool`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use drover_hcl::{Attribute, Body, Diagnostic};
use serde_json::json;

use super::status;
use crate::client::path;
use crate::output::{Detail, Facts, Format, Listing, Table};
use crate::records::{Texts, records};
use crate::starter::{Init, Starter};
use crate::{Context, Outcome, job, read_spec};

const STARTER: Starter = Starter {
    stem: "pool.nomad",
    hcl: r#"node_pool "example" {
  description = "Nodes join with client { node_pool = \"example\" }, and jobs with node_pool = \"example\"."

  meta {
    owner = "platform"
  }
}
"#,
    json: || json!({ "Name": "example", "Description": "An example pool", "Meta": { "owner": "platform" } }),
    next: "node pool apply ",
};

#[derive(Subcommand)]
pub enum Command {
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

records! {
    #[derive(Debug, PartialEq)]
    struct Pool {
        name: String,
        description: String,
        meta: Texts,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::List(listing) => listing.show(cx, client.get("/v1/node/pools"), |pools: Vec<Pool>| {
                let mut table = Table::new(["Name", "Description"]);
                pools.iter().for_each(|pool| table.row([&pool.name, &pool.description]));
                table.print(cx.out, "No pools.")
            }),
            Self::Info { pool, format } => {
                format.show(cx, client.get(path!("/v1/node/pool/{}", pool)).value()?, |pool: Pool| {
                    Facts::default().with("Name", pool.name).with("Description", pool.description).print(cx.out)?;
                    cx.out.heading("Meta")?;
                    Facts::of(&pool.meta).print(cx.out)
                })
            }
            Self::Nodes { pool, detail, listing } => {
                let request = client.get(path!("/v1/node/pool/{}/nodes", pool));
                listing.show(cx, request, |nodes| status::print_list(cx, nodes, detail, None))
            }
            Self::Jobs { pool, listing } => {
                let request = client.get(path!("/v1/node/pool/{}/jobs", pool));
                listing.show(cx, request, |jobs| job::print_list(cx, &jobs, Detail::default()))
            }
            Self::Init(init) => init.write(cx, &STARTER),
            Self::Apply { file, .. } => {
                let Pool { name, description, meta } = read_spec(cx, &file, read)?;
                client
                    .put("/v1/node/pools", json!({ "Name": name, "Description": description, "Meta": meta }))
                    .send()?;
                cx.done(format_args!("The pool {name} is stored."))
            }
            Self::Delete { pool } => {
                client.delete(path!("/v1/node/pool/{}", pool)).send()?;
                cx.done(format_args!("The pool {pool} is deleted."))
            }
        }
    }
}

/// Reads one `node_pool` block, or the API's JSON for a pool.
fn read(file: &Body) -> Result<Pool, Diagnostic> {
    let (mut pool, body) = match (file.blocks.as_slice(), file.attributes.is_empty()) {
        ([], false) => (Pool::default(), file),
        ([block], true) if block.kind.text == "node_pool" && block.labels.len() == 1 => {
            (Pool { name: block.labels[0].text.clone(), ..Pool::default() }, &block.body)
        }
        _ => return Err(Diagnostic::error(file.span, "expected one `node_pool \"name\" { ... }` block")),
    };
    let unknown = |name: &drover_hcl::Name| {
        Diagnostic::error(name.span, format!("drover's pools have no `{}`", name.text))
            .suggest(&name.text, ["description", "meta"])
    };
    let mut meta = Vec::new();
    for Attribute { name, value } in body.attributes.iter().filter(|each| !each.value.is_absent()) {
        match name.text.to_ascii_lowercase().as_str() {
            "name" if file.blocks.is_empty() => pool.name = value.text()?.plain(),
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

    fn pool(text: &str) -> Result<Pool, String> {
        let mut sources = drover_hcl::Sources::default();
        let file = sources.add("pool", text);
        read(&drover_hcl::read(&sources, file).body).map_err(|mistake| mistake.message)
    }

    #[test]
    fn a_pool_is_read_from_hcl_or_json_and_nothing_in_it_is_dropped() {
        let hcl = pool("node_pool \"gpu\" { description = \"Big\", meta { a = 1 } }").unwrap();
        assert_eq!((hcl.name.as_str(), hcl.meta["a"].as_str()), ("gpu", "1"));
        assert_eq!(pool(r#"{"Name": "gpu", "Description": "Big", "Meta": {"a": "1"}}"#), Ok(hcl));
        assert_eq!(pool(STARTER.hcl).unwrap().name, "example");
        assert!(pool("node_pool \"a\" { scheduler_config {} }").unwrap_err().contains("`scheduler_config`"));
    }
}
