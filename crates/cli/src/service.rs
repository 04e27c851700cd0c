//! `drover service`.

use anyhow::{Result, ensure};
use clap::Subcommand;

use super::client::path;
use super::output::{Detail, Listing, Table};
use super::records::records;
use super::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
    /// List the services in drover's own catalog
    List(Listing),
    /// Show each instance of a service, healthy or not
    Info {
        /// The service's name
        name: String,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        listing: Listing,
    },
    /// Take one instance out of the catalog, until its task restarts
    Delete {
        /// The service's name
        name: String,
        /// The instance's id, which `service info -verbose` shows
        id: String,
    },
}

records! {
    struct Namespace {
        namespace: String,
        services: Vec<Instance>,
    }

    /// An instance, or what a list says of all that have its name.
    struct Instance {
        #[serde(rename = "ID")]
        id: String,
        service_name: String,
        #[serde(rename = "JobID")]
        job_id: String,
        #[serde(rename = "NodeID")]
        node_id: String,
        #[serde(rename = "AllocID")]
        alloc_id: String,
        address: String,
        port: u16,
        tags: Vec<String>,
        health: String,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::List(listing) => listing.show(cx, client.get("/v1/services"), |found| print_names(cx, &found)),
            Self::Info { name, detail, listing } => {
                listing.show(cx, client.get(path!("/v1/service/{}", name)).query("health", "any"), |found| {
                    ensure!(!found.is_empty(), "{name:?} has no instances. `drover service list` lists the services.");
                    print_instances(cx, &found, detail)
                })
            }
            Self::Delete { name, id } => {
                client.delete(path!("/v1/service/{}/{}", name, id)).send()?;
                cx.done(format_args!("Deleted {id} from {name}."))
            }
        }
    }
}

fn print_names(cx: &Context, namespaces: &[Namespace]) -> Result<()> {
    let mut table = Table::new(["Name", "Namespace", "Tags"]);
    for Namespace { namespace, services } in namespaces {
        services.iter().for_each(|it| table.row([&it.service_name, namespace, &it.tags.join(", ")]));
    }
    table.print(cx.out, "No services.")
}

fn print_instances(cx: &Context, instances: &[Instance], detail: Detail) -> Result<()> {
    let mut table = Table::new(["Address", "Health", "Job", "Allocation", "Node", "Tags"]);
    let mut ids = Table::new(["Address", "ID"]);
    for Instance { id, job_id, node_id, alloc_id, address, port, tags, health, .. } in instances {
        let place = match port {
            0 => address.clone(),
            _ if address.contains(':') => format!("[{address}]:{port}"),
            _ => format!("{address}:{port}"),
        };
        table.row([&place, health, job_id, &detail.id(alloc_id), &detail.id(node_id), &tags.join(", ")]);
        ids.row([&place, id]);
    }
    table.print(cx.out, "")?;
    if detail.verbose { cx.out.line("").and_then(|()| ids.print(cx.out, "")) } else { Ok(()) }
}
