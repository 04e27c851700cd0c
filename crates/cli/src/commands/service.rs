//! `drover service`.

use anyhow::{Result, ensure};
use clap::Subcommand;
use drover_command::{Context, Detail, Listing, Outcome};
use drover_terminal::{Table, host_and_port};
use drover_wire::service::{HealthFilter, NamespaceServices, ServiceQuery, ServiceRegistration, ServiceStub};

#[derive(Subcommand)]
pub(crate) enum Command {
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

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let services = client.services();
        match self {
            Self::List(listing) => listing.show(cx, services.list(), |found| print_names(cx, &found)),
            Self::Info { name, detail, listing } => {
                let query = services.instances(&name).with(ServiceQuery { health: HealthFilter::Any, choose: None });
                listing.show(cx, query, |found| {
                    ensure!(!found.is_empty(), "{name:?} has no instances. `drover service list` lists the services.");
                    print_instances(cx, &found, detail)
                })
            }
            Self::Delete { name, id } => {
                services.delete(&name, &id).send()?;
                cx.done(format_args!("Deleted {id} from {name}."))
            }
        }
    }
}

fn print_names(cx: &Context, namespaces: &[NamespaceServices]) -> Result<()> {
    let mut table = Table::new(["Name", "Namespace", "Tags"]);
    for NamespaceServices { namespace, services } in namespaces {
        for ServiceStub { service_name, tags } in services {
            table.row([service_name, namespace, &Vec::from_iter(tags.iter().map(String::as_str)).join(", ")]);
        }
    }
    table.print(cx.out, "No services.")
}

fn print_instances(cx: &Context, instances: &[ServiceRegistration], detail: Detail) -> Result<()> {
    let mut table = Table::new(["Address", "Health", "Job", "Allocation", "Node", "Tags"]);
    let mut ids = Table::new(["Address", "ID"]);
    for ServiceRegistration { id, job_id, node_id, alloc_id, address, port, tags, health, .. } in instances {
        let address = if *port == 0 { address.clone() } else { host_and_port(address, *port) };
        table.row([&address, health, job_id, &detail.id(alloc_id), &detail.id(node_id), &tags.join(", ")]);
        ids.row([&address, id]);
    }
    table.print(cx.out, "")?;
    if detail.verbose {
        cx.out.line("")?;
        ids.print(cx.out, "")?;
    }
    Ok(())
}
