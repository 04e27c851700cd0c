//! `drover node status`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use drover_client::Client;
use drover_command::{Context, Detail, Format, Listing, Outcome, describe, word};
use drover_model::alloc::progress::AllocStatus;
use drover_model::{Mhz, Mib, NodeId};
use drover_terminal::{Facts, Table, human_bytes, or_empty};
use drover_wire::alloc::{AllocListQuery, AllocStub, Allocation};
use drover_wire::node::{CollectedNode, DriverInfo, Node, NodeListQuery, NodeStub};
use drover_wire::usage::HostStats;

use super::{drain, named_or_own};
use crate::commands::alloc;

#[derive(Args, Default)]
pub(crate) struct Status {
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

impl Status {
    pub(crate) fn new(detail: Detail, format: Format) -> Self {
        let mut status = Self { detail, ..Self::default() };
        status.listing.format = format;
        status
    }

    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        if self.node.is_some() || self.own {
            self.show(cx, &client, named_or_own(&client, self.node.as_deref())?.id)
        } else if self.collected {
            self.listing.show(cx, client.nodes().collected(), |nodes| self.list_collected(cx, nodes))
        } else {
            let query = client.nodes().list().with(NodeListQuery { os: self.os, resources: false });
            self.listing.show(cx, query, |nodes| self.list(cx, &client, nodes))
        }
    }

    pub(crate) fn show(&self, cx: &Context, client: &Client, id: NodeId) -> Outcome {
        self.listing.format.show(cx, &client.node(id).get().response()?, |node| self.print(cx, client, &node))
    }

    fn list(&self, cx: &Context, client: &Client, nodes: Vec<NodeStub>) -> Result<()> {
        if self.quiet {
            return cx.out.lines(nodes.iter().map(|node| node.id));
        }
        print_list(cx, nodes, self.detail, self.allocs.then(|| running_by_node(client)).transpose()?)
    }

    fn list_collected(&self, cx: &Context, mut nodes: Vec<CollectedNode>) -> Result<()> {
        if self.quiet {
            return cx.out.lines(nodes.iter().map(|node| node.id));
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let mut table = Table::new(["ID", "Name", "Pool", "Status"]);
        for CollectedNode { id, name, node_pool, status } in &nodes {
            table.row([&self.detail.id(id), name, node_pool, status]);
        }
        table.print(cx.out, "No nodes.")
    }

    fn print(&self, cx: &Context, client: &Client, full: &Node) -> Result<()> {
        let node = &full.stub;
        let driver = |(name, driver): (&String, &DriverInfo)| {
            if driver.healthy { name.clone() } else { format!("{name} (unusable: {})", driver.health_description) }
        };
        let progress = node.last_drain.as_ref().map(|_| client.node(node.id).drain_progress().send()).transpose()?;
        Facts::default()
            .with("ID", node.id)
            .with("Name", &node.name)
            .with("Address", &node.address)
            .with("Datacenter", &node.datacenter)
            .with("Node pool", &node.node_pool)
            .with("Class", &node.node_class)
            .with("Status", word(node.status))
            .with("Note", &node.status_description)
            .with("Eligibility", node.scheduling_eligibility)
            .with("Drain", or_empty(progress.as_ref().and_then(drain::summary)))
            .with("Drivers", node.drivers.iter().map(driver).collect::<Vec<_>>().join(", "))
            .print(cx.out)?;
        if self.short {
            return Ok(());
        }
        if let Some(progress) = &progress {
            drain::print_waits(cx, progress)?;
        }
        let allocs = client.node(node.id).allocs().send()?;
        cx.out.heading("Given to allocations")?;
        allocated(node, &allocs).print(cx.out)?;
        if self.stats {
            let stats = client.nodes().stats(Some(node.id)).send()?;
            cx.out.heading("Used on the machine")?;
            used(&stats).print(cx.out)?;
        }
        cx.out.heading("Meta")?;
        Facts::of(&full.meta).print(cx.out)?;
        if self.detail.verbose {
            cx.out.heading("Attributes")?;
            Facts::of(node.attributes.iter().flatten()).print(cx.out)?;
        }
        cx.out.heading("Allocations")?;
        let stubs = allocs.into_iter().map(|alloc| AllocStub { job_version: alloc::job_version(&alloc), ..alloc.stub });
        alloc::print_list(cx, stubs.collect(), self.detail)
    }
}

fn used(stats: &HostStats) -> Facts {
    let part = |used, total| format!("{} of {}", human_bytes(used), human_bytes(total));
    Facts::default()
        .with("CPU", Mhz(stats.cpu_ticks_consumed as u64))
        .with("Memory", part(stats.memory.used, stats.memory.total))
        .with("Disk", part(stats.alloc_dir_stats.used, stats.alloc_dir_stats.size))
}

/// What the live allocations have, against the node's capacity.
fn allocated(node: &NodeStub, allocs: &[Allocation]) -> Facts {
    let live = allocs.iter().map(|alloc| &alloc.stub).filter(|alloc| !describe::has_ended(alloc));
    let resources: Vec<_> = live.filter_map(|alloc| alloc.allocated_resources.as_ref()).collect();
    let tasks = || resources.iter().flat_map(|resources| resources.tasks.values());
    let cpu = Mhz(tasks().map(|task| task.cpu.cpu_shares.0).sum());
    let memory = Mib(tasks().map(|task| task.memory.memory_mb.0).sum());
    let disk = Mib(resources.iter().map(|resources| resources.shared.disk_mb.0).sum());
    let total = node.node_resources.clone().unwrap_or_default();
    let reserved = node.reserved_resources.clone().unwrap_or_default();
    Facts::default()
        .with("CPU", format_args!("{cpu} of {}", Mhz(total.cpu.cpu_shares.0.saturating_sub(reserved.cpu.cpu_shares.0))))
        .with(
            "Memory",
            format_args!("{memory} of {}", Mib(total.memory.memory_mb.0.saturating_sub(reserved.memory.memory_mb.0))),
        )
        .with("Disk", format_args!("{disk} of {}", Mib(total.disk.disk_mb.0.saturating_sub(reserved.disk.disk_mb.0))))
}

fn running_by_node(client: &Client) -> Result<BTreeMap<NodeId, usize>> {
    let query = client.in_namespace("*").allocs().with(AllocListQuery { task_states: Some(false), resources: false });
    let mut counts = BTreeMap::new();
    for alloc in query.send()?.into_iter().filter(|alloc| alloc.client_status == AllocStatus::Running) {
        *counts.entry(alloc.node_id).or_default() += 1;
    }
    Ok(counts)
}

pub(crate) fn print_list(
    cx: &Context,
    mut nodes: Vec<NodeStub>,
    detail: Detail,
    running: Option<BTreeMap<NodeId, usize>>,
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
            &detail.id(node.id),
            &node.name,
            &node.datacenter,
            &node.node_pool,
            &node.node_class,
            &or_empty(node.attributes.as_ref().and_then(|attributes| attributes.get("os.name"))),
            &address,
            &version,
            &format_args!("{}{}", node.scheduling_eligibility, if node.drain { " (draining)" } else { "" }),
            &word(node.status),
            &or_empty(running.as_ref().map(|counts| counts.get(&node.id).unwrap_or(&0))),
        ]);
    }
    table.print(cx.out, "No nodes.")
}
