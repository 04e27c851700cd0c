//! `drover alloc status`, and lists of allocations.

use std::cmp::Reverse;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use drover_model::{Mhz, Mib};
use serde_json::Value;

use super::{Choice, checks};
use crate::client::{Client, path};
use crate::output::{Detail, Facts, Format, Table, counted, short};
use crate::records::{Alloc, FullAlloc, Port, TaskState};
use crate::{Context, DONE, Outcome};

/// Without `-stats`, a node that does not answer within this time only costs the line about the disk.
const STATS_WAIT_MAX: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Status {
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
    pub fn of(id: String, detail: Detail, format: Format) -> Self {
        Self { id: Some(id), short: false, stats: false, detail, format }
    }

    pub fn run(self, cx: &Context) -> Outcome {
        let Some(typed) = &self.id else {
            self.format.print(cx, &cx.client()?.get("/v1/allocations").value()?)?;
            return DONE;
        };
        let (alloc, client) = Choice::default().find(cx, typed)?;
        self.format.show(cx, client.get(path!("/v1/allocation/{}", alloc.id)).value()?, |alloc: FullAlloc| {
            let stats = self.fetch_stats(&client, &alloc.entry);
            self.print_facts(cx, &alloc, stats.as_ref().ok().and_then(disk))?;
            let checks = checks::latest_checks(&client, &alloc.entry.id)?;
            if !checks.is_empty() {
                cx.out.heading("Checks")?;
                checks::print(cx, &checks, self.detail)?;
            }
            let stats = if self.stats { stats? } else { Value::Null };
            let mut tasks = alloc.entry.task_states.iter();
            tasks.try_for_each(|(name, task)| self.print_task(cx, &alloc, name, task, &stats["Tasks"][name]))
        })
    }

    fn fetch_stats(&self, client: &Client, alloc: &Alloc) -> Result<Value> {
        if alloc.client_status != "running" {
            return Ok(Value::Null);
        }
        let (sender, answer) = mpsc::sync_channel(1);
        let (client, path) = (client.clone(), path!("/v1/client/allocation/{}/stats", alloc.id));
        std::thread::spawn(move || sender.send(client.get(path).value()).ok());
        if self.stats { answer.recv()? } else { answer.recv_timeout(STATS_WAIT_MAX)? }
    }

    fn print_facts(&self, cx: &Context, full: &FullAlloc, disk: Option<String>) -> Result<()> {
        let (alloc, detail) = (&full.entry, self.detail);
        let facts = Facts::default()
            .with("ID", &alloc.id)
            .with("Name", &alloc.name)
            .with("Job", format_args!("{}, version {}", alloc.job_id, full.job.version))
            .with("Namespace", &alloc.namespace)
            .with("Node", format_args!("{} ({})", alloc.node_name, detail.id(&alloc.node_id)))
            .with("Status", described(&alloc.client_status, &full.client_description))
            .with("Desired", described(&alloc.desired_status, &full.desired_description))
            .with("Disk", disk.unwrap_or_default())
            .with("Deployment", alloc.trial(detail))
            .with("Replaces", detail.id(&full.previous_allocation))
            .with("Replaced by", detail.id(&full.next_allocation))
            .with("Created", detail.time(alloc.create_time))
            .with("Modified", detail.time(alloc.modify_time));
        let ports = full.allocated_resources.shared.ports.iter();
        ports.fold(facts, |facts, port| facts.with(&format!("Port {}", port.label), address(port))).print(cx.out)
    }

    fn print_task(&self, cx: &Context, alloc: &FullAlloc, name: &str, task: &TaskState, stats: &Value) -> Result<()> {
        cx.out.heading(format_args!("Task {name}"))?;
        let given = alloc.allocated_resources.tasks.get(name);
        Facts::default()
            .with("State", if task.failed { "failed" } else { &task.state })
            .with(
                "Resources",
                given.map(|it| format!("{}, {}", Mhz(it.cpu.cpu_shares), Mib(it.memory.mib))).unwrap_or_default(),
            )
            .with("Using", using(stats).unwrap_or_default())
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

fn disk(stats: &Value) -> Option<String> {
    let disk = &stats["EphemeralDisk"];
    let used = Mib(disk["UsedBytes"].as_u64()?.div_ceil(1 << 20));
    let size = Mib(disk["SizeMB"].as_u64()?);
    Some(if disk["Exceeded"] == true {
        format!("{used}, over its ephemeral_disk size of {size}")
    } else {
        format!("{used} of {size}")
    })
}

fn using(stats: &Value) -> Option<String> {
    let (cpu, memory) = (&stats["ResourceUsage"]["CpuStats"], &stats["ResourceUsage"]["MemoryStats"]);
    let (mhz, percent) = (Mhz(cpu["TotalTicks"].as_f64()?.round() as u64), cpu["Percent"].as_f64()?);
    let memory = Mib(memory["RSS"].as_u64()?.div_ceil(1 << 20));
    let processes = counted(stats["Processes"].as_u64()?, "process", "processes");
    Some(format!("{mhz} ({percent:.1}% of a core), {memory}, {processes}"))
}

fn described(status: &str, description: &str) -> String {
    if description.is_empty() { status.to_owned() } else { format!("{status}: {description}") }
}

fn address(Port { ip, value, to, .. }: &Port) -> String {
    let address = ip.parse().map_or(format!("{ip}:{value}"), |ip| std::net::SocketAddr::new(ip, *value).to_string());
    if *to > 0 { format!("{address} -> {to}") } else { address }
}

/// One sentence on how an allocation stands.
pub fn in_brief(client: &Client, id: &str) -> Result<String> {
    let full: FullAlloc = client.get(path!("/v1/allocation/{}", id)).read()?;
    let Alloc { name, node_name, client_status, desired_status, .. } = &full.entry;
    let description = if desired_status == "run" { &full.client_description } else { &full.desired_description };
    let status = described(client_status, description.trim_end_matches('.'));
    let next = if full.next_allocation.is_empty() {
        String::new()
    } else {
        format!(" {} replaces it.", short(&full.next_allocation))
    };
    Ok(format!("{name} ({}) on {node_name} is {status}.{next}", short(id)))
}

/// Newest first.
pub fn print_list(cx: &Context, mut allocs: Vec<Alloc>, detail: Detail) -> Result<()> {
    allocs.sort_by_cached_key(|alloc| (Reverse(alloc.create_index), alloc.name.len(), alloc.name.clone()));
    let mut table = Table::new(["ID", "Name", "Node", "Version", "Desired", "Status", "Created", "Modified"]);
    for Alloc { id, name, node_name, job_version, desired_status, client_status, create_time, modify_time, .. } in
        &allocs
    {
        let (created, modified) = (detail.time(*create_time), detail.time(*modify_time));
        table.row([&detail.id(id), name, node_name, job_version, desired_status, client_status, &created, &modified]);
    }
    table.print(cx.out, "No allocations.")
}
