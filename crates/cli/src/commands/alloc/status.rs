//! `drover alloc status`, and lists of allocations.

use std::cmp::Reverse;
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use drover_client::Client;
use drover_command::{Context, DONE, Detail, Format, Outcome, word};
use drover_model::alloc::progress::AllocStatus;
use drover_model::{AllocId, Mhz, Mib};
use drover_terminal::{Facts, Table, counted, or_empty};
use drover_wire::alloc::{AllocStub, Allocation, DesiredStatus, TaskState};
use drover_wire::resources::AllocPort;
use drover_wire::usage::{AllocStats, EphemeralDiskStats, ResourceUsage, TaskStats};
use serde::Serialize;

use super::{AllocSelector, checks};

/// Without `-stats`, a node that does not answer within this time only costs the line about the disk.
const STATS_WAIT_MAX: Duration = Duration::from_secs(3);

#[derive(Args)]
pub(crate) struct Status {
    /// The start of the allocation's id
    #[arg(required_unless_present = "Format")]
    id: Option<String>,
    /// Leave out the tasks' events
    #[arg(long)]
    short: bool,
    /// Measure what each running task is using
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Status {
    pub(crate) fn new(detail: Detail, format: Format) -> Self {
        Self { id: None, short: false, stats: false, detail, format }
    }

    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let Some(typed) = &self.id else {
            return self.format.print(cx, &cx.client()?.allocs().response()?.json()?).and(DONE);
        };
        let (alloc, client) = AllocSelector::default().find(cx, typed)?;
        self.show(cx, &client, alloc.id)
    }

    pub(crate) fn show(&self, cx: &Context, client: &Client, id: AllocId) -> Outcome {
        self.format.show(cx, &client.alloc(id).get().response()?, |alloc| {
            let stats = self.fetch_stats(client, &alloc.stub);
            let disk = stats.as_ref().ok().and_then(|stats| stats.as_ref()?.ephemeral_disk);
            self.print_facts(cx, &alloc, disk)?;
            let checks = checks::latest_checks(client, id)?.decode()?;
            if !checks.is_empty() {
                cx.out.heading("Checks")?;
                checks::print(cx, &checks, self.detail)?;
            }
            let stats = if self.stats { stats? } else { None };
            for (name, task) in alloc.stub.tasks() {
                self.print_task(cx, &alloc.stub, name, task, stats.as_ref().and_then(|stats| stats.tasks.get(name)))?;
            }
            Ok(())
        })
    }

    fn fetch_stats(&self, client: &Client, alloc: &AllocStub) -> Result<Option<AllocStats>> {
        if alloc.client_status != AllocStatus::Running {
            return Ok(None);
        }
        let (sender, answer) = sync_channel(1);
        let query = client.alloc(alloc.id).stats();
        thread::spawn(move || sender.send(query.send()).ok());
        Ok(Some(if self.stats { answer.recv()? } else { answer.recv_timeout(STATS_WAIT_MAX)? }?))
    }

    fn print_facts(&self, cx: &Context, full: &Allocation, disk: Option<EphemeralDiskStats>) -> Result<()> {
        let alloc = &full.stub;
        let detail = self.detail;
        let facts = Facts::default()
            .with("ID", alloc.id)
            .with("Name", &alloc.name)
            .with("Job", format_args!("{}, version {}", alloc.job_id, job_version(full).unwrap_or(0)))
            .with("Namespace", &alloc.namespace)
            .with("Node", format_args!("{} ({})", alloc.node_name, detail.id(alloc.node_id)))
            .with("Status", described(alloc.client_status, &alloc.client_description))
            .with("Desired", described(alloc.desired_status, &alloc.desired_description))
            .with("Disk", or_empty(disk.map(disk_usage)))
            .with("Deployment", or_empty(deployment_health(alloc, detail)))
            .with("Replaces", detail.optional_id(full.previous_allocation))
            .with("Replaced by", detail.optional_id(alloc.next_allocation))
            .with("Created", detail.time(alloc.create_time))
            .with("Modified", detail.time(alloc.modify_time));
        let ports = alloc.allocated_resources.iter().flat_map(|resources| &resources.shared.ports);
        ports.fold(facts, |facts, port| facts.with(&format!("Port {}", port.label), address(port))).print(cx.out)
    }

    fn print_task(
        &self,
        cx: &Context,
        alloc: &AllocStub,
        name: &str,
        task: &TaskState,
        stats: Option<&TaskStats>,
    ) -> Result<()> {
        cx.out.heading(format_args!("Task {name}"))?;
        let resources = alloc.allocated_resources.as_ref().and_then(|resources| resources.tasks.get(name));
        let resources = resources.map(|task| format!("{}, {}", task.cpu.cpu_shares, task.memory.memory_mb));
        Facts::default()
            .with("State", if task.failed { "failed".into() } else { word(task.state) })
            .with("Resources", or_empty(resources))
            .with("Using", or_empty(stats.map(task_usage)))
            .with("Restarted", if task.restarts == 0 { String::new() } else { counted(task.restarts, "time", "times") })
            .print(cx.out)?;
        if self.short {
            return Ok(());
        }
        let mut events = Table::new(["When", "Event", "Detail"]);
        for event in task.events.iter().rev() {
            events.row([&self.detail.time(event.time), &event.kind, &event.display_message]);
        }
        cx.out.line("")?;
        events.print(cx.out, "No events.")
    }
}

/// The version of the job that an allocation runs.
pub(crate) fn job_version(alloc: &Allocation) -> Option<u64> {
    alloc.job.as_ref().map(|job| job.version)
}

fn deployment_health(alloc: &AllocStub, detail: Detail) -> Option<String> {
    let health = match alloc.deployment_status.and_then(|status| status.healthy) {
        Some(true) => "healthy",
        Some(false) => "unhealthy",
        None => "not yet judged",
    };
    let canary = if alloc.deployment_status.is_some_and(|status| status.canary) { "a canary, " } else { "" };
    Some(format!("{} ({canary}{health})", detail.id(alloc.deployment_id?)))
}

fn disk_usage(EphemeralDiskStats { size_mb, used_bytes, exceeded }: EphemeralDiskStats) -> String {
    let used = Mib(used_bytes.div_ceil(1 << 20));
    if exceeded { format!("{used}, over its ephemeral_disk size of {size_mb}") } else { format!("{used} of {size_mb}") }
}

fn task_usage(stats: &TaskStats) -> String {
    let ResourceUsage { cpu_stats, memory_stats } = &stats.resource_usage;
    let mhz = Mhz(cpu_stats.total_ticks.round() as u64);
    let memory = Mib(memory_stats.rss.div_ceil(1 << 20));
    format!(
        "{mhz} ({:.1}% of a core), {memory}, {}",
        cpu_stats.percent,
        counted(stats.processes, "process", "processes")
    )
}

fn described(status: impl Serialize, description: &str) -> String {
    if description.is_empty() { word(status) } else { format!("{}: {description}", word(status)) }
}

fn address(port: &AllocPort) -> String {
    let address = std::net::SocketAddr::new(port.host_ip, port.value);
    if port.to > 0 { format!("{address} -> {}", port.to) } else { address.to_string() }
}

/// One sentence on the state of an allocation.
pub(crate) fn summary(client: &Client, id: AllocId) -> Result<String> {
    let alloc = client.alloc(id).get().send()?.stub;
    let is_wanted = alloc.desired_status == DesiredStatus::Run;
    let description = if is_wanted { &alloc.client_description } else { &alloc.desired_description };
    let status = described(alloc.client_status, description.trim_end_matches('.'));
    let next = alloc.next_allocation.map(|next| format!(" {} replaces it.", next.short()));
    Ok(format!("{} ({}) on {} is {status}.{}", alloc.name, id.short(), alloc.node_name, or_empty(next)))
}

/// Prints a table of allocations, newest first.
pub(crate) fn print_list(cx: &Context, mut allocs: Vec<AllocStub>, detail: Detail) -> Result<()> {
    allocs.sort_by_cached_key(|alloc| (Reverse(alloc.create_index), alloc.name.len(), alloc.name.clone()));
    let mut table = Table::new(["ID", "Name", "Node", "Version", "Desired", "Status", "Created", "Modified"]);
    for alloc in &allocs {
        table.row([
            &detail.id(alloc.id),
            &alloc.name,
            &alloc.node_name,
            &alloc.job_version.unwrap_or(0),
            &alloc.desired_status,
            &word(alloc.client_status),
            &detail.time(alloc.create_time),
            &detail.time(alloc.modify_time),
        ]);
    }
    table.print(cx.out, "No allocations.")
}
