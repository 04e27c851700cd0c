//! `drover top`: what jobs and nodes are using.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use drover_model::Mhz;
use drover_model::job::Nanos;

use super::client::{Refusal, decode};
use super::output::{DIM, Format, Table, counted, rounded, short};
use super::records::records;
use super::{Context, Outcome, find};

/// The lines of the screen that are not rows.
const MARGIN_LINES: usize = 8;
const INTERVAL_MIN: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Top {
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

records! {
    struct Usage {
        jobs: Vec<Row>,
        nodes: Vec<Row>,
        silent: Vec<Silent>,
        not_asked: usize,
    }

    /// A job, allocation or node.
    struct Row {
        #[serde(rename = "ID")]
        id: String,
        name: String,
        namespace: String,
        node_name: String,
        #[serde(rename = "MHz")]
        mhz: f64,
        #[serde(rename = "GrantedMHz")]
        granted_mhz: f64,
        #[serde(rename = "TotalMHz")]
        total_mhz: f64,
        bytes: u64,
        granted_bytes: u64,
        total_bytes: u64,
        disk_used_percent: f64,
        allocation_count: usize,
        allocations: Vec<Row>,
    }

    struct Silent {
        name: String,
        reason: String,
    }
}

impl Row {
    /// Its use of CPU and of memory, each as a part of a whole.
    fn against(&self, mhz: f64, bytes: u64) -> [String; 2] {
        let share = |part: f64, whole: f64| 100.0 * part / whole.max(1.0);
        [
            format!("{:>3.0}%  {} of {}", share(self.mhz, mhz), Mhz(self.mhz as u64), Mhz(mhz as u64)),
            format!("{:>3.0}%  {} of {}", share(self.bytes as f64, bytes as f64), rounded(self.bytes), rounded(bytes)),
        ]
    }
}

impl Top {
    pub fn run(self, cx: &Context) -> Outcome {
        let mut client = cx.client()?;
        let node = self.node.as_ref().map(|typed| find::node(&client, typed)).transpose()?.map(|node| node.id);
        let job = self.job.as_ref().map(|typed| find::job(&client, typed)).transpose()?.map(|(job, _)| job);
        client.namespace = job.as_ref().map(|job| job.namespace.clone()).or(client.namespace).or(Some("*".into()));
        let request = client.get("/v1/usage").maybe("job", job.map(|job| job.id)).maybe("node_id", node);
        if self.once || self.format.is_set() || !cx.out.is_terminal() {
            return self.format.show(cx, request.value()?, |usage| self.print(cx, usage, usize::MAX));
        }
        let mut reading = Ok(request.clone().value()?);
        loop {
            let lines = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| usize::from(size.ws_row));
            cx.out.clear_screen()?;
            match reading {
                Ok(usage) if lines == 0 => self.print(cx, decode(usage)?, usize::MAX)?,
                Ok(usage) => self.print(cx, decode(usage)?, lines.saturating_sub(MARGIN_LINES).max(2))?,
                Err(error) if is_denial(&error) => return Err(error),
                Err(error) => cx.out.warning(format_args!("{error:#}"))?,
            }
            std::thread::sleep(self.interval.0.max(INTERVAL_MIN));
            reading = request.clone().value();
        }
    }

    /// The first `limit` rows, the hungriest first.
    fn first(&self, mut rows: Vec<Row>, limit: usize) -> Vec<Row> {
        rows.sort_by(|a, b| match self.sort {
            Order::Cpu => b.mhz.total_cmp(&a.mhz).then(b.bytes.cmp(&a.bytes)),
            Order::Memory => b.bytes.cmp(&a.bytes),
        });
        rows.truncate(limit);
        rows
    }

    fn print(&self, cx: &Context, Usage { jobs, nodes, silent, not_asked }: Usage, rows_max: usize) -> Result<()> {
        let work = if self.job.is_some() { jobs.into_iter().flat_map(|job| job.allocations).collect() } else { jobs };
        let rows = work.len() + nodes.len();
        let nodes = self.first(nodes, rows_max.saturating_sub(work.len()).max(rows_max / 2));
        let work = self.first(work, rows_max - nodes.len());
        if self.job.is_some() {
            print_allocs(cx, &work)?
        } else {
            print_jobs(cx, &work)?
        }
        if !nodes.is_empty() {
            cx.out.line("")?;
            print_nodes(cx, &nodes)?;
        }
        if let hidden @ 1.. = rows - work.len() - nodes.len() {
            cx.out.styled(DIM, format_args!("{} more; -once prints all.", counted(hidden, "row", "rows")))?;
        }
        if let Some(Silent { name, reason }) = silent.first() {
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

fn is_denial(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status == 403)
}

fn print_jobs(cx: &Context, jobs: &[Row]) -> Result<()> {
    let has_namespaces = jobs.iter().any(|job| job.namespace != "default");
    let mut table = Table::new(["Job", "Namespace", "Copies", "CPU", "Memory"]);
    for job in jobs {
        let [cpu, memory] = job.against(job.granted_mhz, job.granted_bytes);
        let namespace = if has_namespaces { job.namespace.as_str() } else { "" };
        table.row([&job.id, &namespace, &job.allocations.len(), &cpu, &memory]);
    }
    table.print(cx.out, "Nothing is running.")
}

fn print_allocs(cx: &Context, allocs: &[Row]) -> Result<()> {
    let mut table = Table::new(["ID", "Name", "Node", "CPU", "Memory"]);
    for alloc in allocs {
        let [cpu, memory] = alloc.against(alloc.granted_mhz, alloc.granted_bytes);
        table.row([&short(&alloc.id), &alloc.name, &alloc.node_name, &cpu, &memory]);
    }
    table.print(cx.out, "Nothing of it is running.")
}

fn print_nodes(cx: &Context, nodes: &[Row]) -> Result<()> {
    let mut table = Table::new(["Node", "Copies", "CPU", "Memory", "Disk"]);
    for node in nodes {
        let [cpu, memory] = node.against(node.total_mhz, node.total_bytes);
        table.row([&node.name, &node.allocation_count, &cpu, &memory, &format_args!("{:.0}%", node.disk_used_percent)]);
    }
    table.print(cx.out, "")
}
