//! `drover top`: what jobs and nodes are using.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use drover_client::StatusCode;
use drover_command::{Context, Format, Outcome, find, with_advice};
use drover_model::job::Nanos;
use drover_model::{DEFAULT_NAMESPACE, Mhz};
use drover_terminal::{DIM, Table, counted, human_bytes, tty};
use drover_wire::usage::{AllocUsage, ClusterUsage, JobUsage, NodeUsage, SilentNode, Usage, UsageQuery};

/// The lines of the screen that are not rows.
const MARGIN_LINES: usize = 8;
const INTERVAL_MIN: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(crate) struct Top {
    /// Show each allocation of this job
    job: Option<String>,
    /// Only what runs on this node
    #[arg(long)]
    node: Option<String>,
    /// What puts a row first
    #[arg(long, value_enum, default_value_t = Order::Cpu)]
    sort: Order,
    /// How long to rest between readings
    #[arg(long, default_value = "2s", value_name = "DURATION")]
    interval: Nanos,
    /// Print one reading and exit, as is done when the output is no terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Cpu,
    Memory,
}

impl Top {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let node_id = find::node_id(&client, self.node.as_deref())?;
        let (client, job) = match &self.job {
            Some(typed) => find::job(&client, typed).map(|job| (job.client, Some(job.id)))?,
            None => (find::in_any_namespace(&client), None),
        };
        let query = client.nodes().usage().with(UsageQuery { job, node_id });
        if self.once || self.format.is_set() || !cx.out.is_terminal() {
            return self.format.show(cx, &query.response()?, |usage| self.print(cx, usage, usize::MAX));
        }
        let mut reading = Ok(query.send()?);
        loop {
            let rows_max =
                tty::size().map_or(usize::MAX, |size| usize::from(size.rows).saturating_sub(MARGIN_LINES).max(2));
            cx.out.clear_screen()?;
            match reading {
                Ok(usage) => self.print(cx, usage, rows_max)?,
                Err(error @ drover_client::Error::Refused { status: StatusCode::FORBIDDEN, .. }) => {
                    return Err(error.into());
                }
                Err(error) => cx.out.warning(with_advice(&error.into()))?,
            }
            thread::sleep(self.interval.0.max(INTERVAL_MIN));
            reading = query.send();
        }
    }

    /// The `limit` rows that use the most.
    fn busiest<T>(&self, mut rows: Vec<T>, usage: fn(&T) -> Usage, limit: usize) -> Vec<T> {
        rows.sort_by(|a, b| {
            let by_memory = usage(b).bytes.cmp(&usage(a).bytes);
            match self.sort {
                Order::Cpu => usage(b).mhz.total_cmp(&usage(a).mhz).then(by_memory),
                Order::Memory => by_memory,
            }
        });
        rows.truncate(limit);
        rows
    }

    fn print(&self, cx: &Context, usage: ClusterUsage, rows_max: usize) -> Result<()> {
        let ClusterUsage { jobs, nodes, silent, not_asked } = usage;
        let work_rows =
            if self.job.is_some() { jobs.iter().map(|job| job.allocations.len()).sum() } else { jobs.len() };
        let rows = work_rows + nodes.len();
        let nodes = self.busiest(nodes, |node| node.usage, rows_max.saturating_sub(work_rows).max(rows_max / 2));
        let work_shown = work_rows.min(rows_max - nodes.len());
        if self.job.is_some() {
            let allocs = jobs.into_iter().flat_map(|job| job.allocations).collect();
            print_allocs(cx, &self.busiest(allocs, |alloc| alloc.usage, work_shown))?;
        } else {
            print_jobs(cx, &self.busiest(jobs, |job| job.usage, work_shown))?;
        }
        if !nodes.is_empty() {
            cx.out.line("")?;
            print_nodes(cx, &nodes)?;
        }
        if let hidden @ 1.. = rows - work_shown - nodes.len() {
            cx.out.styled(DIM, format_args!("{} more; -once prints all.", counted(hidden, "row", "rows")))?;
        }
        if let Some(SilentNode { name, reason, .. }) = silent.first() {
            let count = counted(silent.len(), "node", "nodes");
            cx.err.warning(format_args!("{count} gave no figures, among them {name}: {reason}"))?;
        }
        if not_asked > 0 {
            let count = counted(not_asked, "more node was", "more nodes were");
            cx.err.warning(format_args!("{count} not asked, so the sums are partial: name a job or a node"))?;
        }
        Ok(())
    }
}

/// The use of CPU and of memory, each as a part of a whole.
fn shares(usage: Usage, mhz: f64, bytes: u64) -> [String; 2] {
    let percent = |part: f64, whole: f64| 100.0 * part / whole.max(1.0);
    [
        format!("{:>3.0}%  {} of {}", percent(usage.mhz, mhz), Mhz(usage.mhz as u64), Mhz(mhz as u64)),
        format!(
            "{:>3.0}%  {} of {}",
            percent(usage.bytes as f64, bytes as f64),
            human_bytes(usage.bytes),
            human_bytes(bytes)
        ),
    ]
}

fn shares_of_allocated(usage: Usage) -> [String; 2] {
    shares(usage, usage.granted_mhz as f64, usage.granted_bytes)
}

fn print_jobs(cx: &Context, jobs: &[JobUsage]) -> Result<()> {
    let has_namespaces = jobs.iter().any(|job| *job.namespace != *DEFAULT_NAMESPACE);
    let mut table = Table::new(["Job", "Namespace", "Copies", "CPU", "Memory"]);
    for job in jobs {
        let [cpu, memory] = shares_of_allocated(job.usage);
        let namespace = if has_namespaces { &*job.namespace } else { "" };
        table.row([&job.id, &namespace, &job.allocations.len(), &cpu, &memory]);
    }
    table.print(cx.out, "Nothing is running.")
}

fn print_allocs(cx: &Context, allocs: &[AllocUsage]) -> Result<()> {
    let mut table = Table::new(["ID", "Name", "Node", "CPU", "Memory"]);
    for alloc in allocs {
        let [cpu, memory] = shares_of_allocated(alloc.usage);
        table.row([&alloc.id.short(), &alloc.name, &alloc.node_name, &cpu, &memory]);
    }
    table.print(cx.out, "Nothing of it is running.")
}

fn print_nodes(cx: &Context, nodes: &[NodeUsage]) -> Result<()> {
    let mut table = Table::new(["Node", "Copies", "CPU", "Memory", "Disk"]);
    for node in nodes {
        let [cpu, memory] = shares(node.usage, node.total_mhz, node.total_bytes);
        table.row([&node.name, &node.allocation_count, &cpu, &memory, &format_args!("{:.0}%", node.disk_used_percent)]);
    }
    table.print(cx.out, "")
}
