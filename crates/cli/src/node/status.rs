//! `drover node status`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use drover_model::{Mhz, Mib};

use super::drain::Account;
use super::named_or_own;
use crate::client::{Client, path};
use crate::output::{Detail, Facts, Format, Listing, Table, rounded};
use crate::records::{Alloc, FullAlloc, Node, Resources, Texts, records};
use crate::{Context, Outcome, alloc};

#[derive(Args, Default)]
pub struct Status {
    /// The node's name, or the start of its id
    node: Option<String>,
    /// The node of the agent being asked
    #[arg(long = "self", conflicts_with = "node")]
    own: bool,
    /// Leave out its resources and allocations
    #[arg(long)]
    short: bool,
    /// Also show what the machine is using now
    #[arg(long)]
    stats: bool,
    /// In the list, count each node's running allocations
    #[arg(long)]
    allocs: bool,
    /// In the list, show each node's operating system
    #[arg(long)]
    os: bool,
    /// List the nodes that were collected after being down, and may still come back
    #[arg(long, conflicts_with_all = ["node", "own", "allocs"])]
    collected: bool,
    /// List only the ids
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    listing: Listing,
}

records! {
    struct FullNode {
        #[serde(flatten)]
        entry: Node,
        meta: Texts,
        last_drain: Option<serde::de::IgnoredAny>,
        drivers: BTreeMap<String, Driver>,
        node_resources: Resources,
        reserved_resources: Resources,
    }

    struct Driver {
        healthy: bool,
        health_description: String,
    }

    struct Host {
        #[serde(rename = "CPUTicksConsumed")]
        mhz: f64,
        memory: Space,
        alloc_dir_stats: Space,
    }

    struct Space {
        used: u64,
        #[serde(alias = "Size")]
        total: u64,
    }
}

impl Host {
    fn facts(&self) -> Facts {
        let space = |space: &Space| format!("{} of {}", rounded(space.used), rounded(space.total));
        let facts = Facts::default().with("CPU", Mhz(self.mhz as u64)).with("Memory", space(&self.memory));
        facts.with("Disk", space(&self.alloc_dir_stats))
    }
}

impl Status {
    pub fn of(node: String, detail: Detail, format: Format) -> Self {
        let mut status = Self { node: Some(node), detail, ..Self::default() };
        status.listing.format = format;
        status
    }

    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        if self.node.is_none() && !self.own {
            let list = if self.collected { "/v1/nodes/collected" } else { "/v1/nodes" };
            return self.listing.show(cx, client.get(list).flag("os", self.os), |nodes| self.list(cx, &client, nodes));
        }
        let id = named_or_own(&client, self.node.as_deref())?.id;
        self.listing
            .format
            .show(cx, client.get(path!("/v1/node/{}", id)).value()?, |node| self.print(cx, &client, &node))
    }

    fn list(&self, cx: &Context, client: &Client, nodes: Vec<Node>) -> Result<()> {
        if self.quiet {
            return nodes.iter().try_for_each(|node| cx.out.line(&node.id));
        }
        print_list(cx, nodes, self.detail, self.allocs.then(|| running_by_node(client)).transpose()?)
    }

    fn print(&self, cx: &Context, client: &Client, full: &FullNode) -> Result<()> {
        let node = &full.entry;
        let driver = |(name, driver): (&String, &Driver)| {
            if driver.healthy { name.clone() } else { format!("{name} (unusable: {})", driver.health_description) }
        };
        let drain = full.last_drain.map(|_| Account::of(client, &node.id)).transpose()?.unwrap_or_default();
        Facts::default()
            .with("ID", &node.id)
            .with("Name", &node.name)
            .with("Address", &node.address)
            .with("Datacenter", &node.datacenter)
            .with("Node pool", &node.node_pool)
            .with("Class", &node.node_class)
            .with("Status", &node.status)
            .with("Note", &node.status_description)
            .with("Eligibility", &node.scheduling_eligibility)
            .with("Drain", drain.in_brief())
            .with("Drivers", full.drivers.iter().map(driver).collect::<Vec<_>>().join(", "))
            .print(cx.out)?;
        if self.short {
            return Ok(());
        }
        drain.print_waits(cx)?;
        let allocs: Vec<FullAlloc> = client.get(path!("/v1/node/{}/allocations", node.id)).read()?;
        cx.out.heading("Given to allocations")?;
        usage(full, &allocs).print(cx.out)?;
        if self.stats {
            let host: Host = client.get("/v1/client/stats").query("node_id", &node.id).read()?;
            cx.out.heading("Used on the machine")?;
            host.facts().print(cx.out)?;
        }
        cx.out.heading("Meta")?;
        Facts::of(&full.meta).print(cx.out)?;
        if self.detail.verbose {
            cx.out.heading("Attributes")?;
            Facts::of(&node.attributes).print(cx.out)?;
        }
        cx.out.heading("Allocations")?;
        let entries = allocs.into_iter().map(|alloc| Alloc { job_version: alloc.job.version, ..alloc.entry });
        alloc::print_list(cx, entries.collect(), self.detail)
    }
}

fn usage(node: &FullNode, allocs: &[FullAlloc]) -> Facts {
    let given = || allocs.iter().filter(|alloc| !alloc.entry.has_ended()).map(|alloc| &alloc.allocated_resources);
    let tasks = |amount: fn(&Resources) -> u64| given().flat_map(|each| each.tasks.values()).map(amount).sum();
    let offered =
        |amount: fn(&Resources) -> u64| amount(&node.node_resources).saturating_sub(amount(&node.reserved_resources));
    let disk = given().map(|each| each.shared.disk).sum();
    Facts::default()
        .with("CPU", format_args!("{} of {}", Mhz(tasks(|it| it.cpu.cpu_shares)), Mhz(offered(|it| it.cpu.cpu_shares))))
        .with("Memory", format_args!("{} of {}", Mib(tasks(|it| it.memory.mib)), Mib(offered(|it| it.memory.mib))))
        .with("Disk", format_args!("{} of {}", Mib(disk), Mib(offered(|it| it.disk.mib))))
}

fn running_by_node(client: &Client) -> Result<BTreeMap<String, usize>> {
    let allocs: Vec<Alloc> = client.in_namespace("*").get("/v1/allocations").query("task_states", false).read()?;
    let mut counts = BTreeMap::new();
    for alloc in allocs.into_iter().filter(|alloc| alloc.client_status == "running") {
        *counts.entry(alloc.node_id).or_default() += 1;
    }
    Ok(counts)
}

pub(crate) fn print_list(
    cx: &Context,
    mut nodes: Vec<Node>,
    detail: Detail,
    running: Option<BTreeMap<String, usize>>,
) -> Result<()> {
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let mut table = Table::new([
        "ID",
        "Name",
        "Datacenter",
        "Pool",
        "Class",
        "OS",
        "Address",
        "Version",
        "Eligibility",
        "Status",
        "Running",
    ]);
    for node in &nodes {
        let [address, version] = if detail.verbose { [node.address.as_str(), &node.version] } else { [""; 2] };
        table.row([
            &detail.id(&node.id),
            &node.name,
            &node.datacenter,
            &node.node_pool,
            &node.node_class,
            &node.attributes.get("os.name").map_or("", String::as_str),
            &address,
            &version,
            &format_args!("{}{}", node.scheduling_eligibility, if node.drain { " (draining)" } else { "" }),
            &node.status,
            &running.as_ref().map(|counts| counts.get(&node.id).unwrap_or(&0).to_string()).unwrap_or_default(),
        ]);
    }
    table.print(cx.out, "No nodes.")
}
