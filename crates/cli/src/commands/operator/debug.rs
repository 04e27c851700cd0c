//! `drover operator debug`: an archive for somebody who is to find a fault.
//!
//! It holds lists, reasons, figures and the agents' own logs. It asks for nothing that can hold a secret: no job's
//! definition, variable, token, node's meta, or task's output.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use drover_client::{Client, Query, escape};
use drover_command::{Context, Outcome, files, find, with_advice};
use drover_model::job::Nanos;
use drover_model::node::NodeStatus;
use drover_terminal::counted;
use drover_wire::agent::{Member, MonitorQuery};
use drover_wire::job::{JobStatus, JobStub};
use drover_wire::node::NodeStub;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGINT, SIGTERM};

/// How soon Ctrl-C is noticed between two samples.
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How many jobs that do not run are explained.
const EXPLAINED_MAX: usize = 50;
const LOG_BYTES_MAX: u64 = 256 << 20;
const ALL: &str = "all";

#[derive(Args)]
pub(crate) struct Debug {
    /// How long to gather for. Ctrl-C ends it early, and keeps what there is
    #[arg(long, default_value = "5m")]
    duration: Nanos,
    /// The time between two looks at the cluster
    #[arg(long, default_value = "30s", value_name = "DURATION")]
    interval: Nanos,
    /// The least important lines of the logs to keep
    #[arg(long, default_value = "trace", value_name = "LEVEL", value_parser = level)]
    log_level: String,
    /// Whose logs to keep: servers' names, `leader` or `all`, with commas between them
    #[arg(long, default_value = ALL, value_delimiter = ',', value_name = "SERVERS")]
    server_id: Vec<String>,
    /// Likewise, nodes or `all`
    #[arg(long, default_value = ALL, value_delimiter = ',', value_name = "NODES")]
    node_id: Vec<String>,
    /// Only nodes of this class
    #[arg(long, value_name = "CLASS")]
    node_class: Option<String>,
    /// At most this many nodes; 0 is no limit
    #[arg(long, default_value_t = 10, value_name = "COUNT")]
    max_nodes: usize,
    /// Take the word of any server, as is needed when there is no leader
    #[arg(long)]
    stale: bool,
    /// Leave a folder in this one, and make no archive
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

fn level(text: &str) -> Result<String, &'static str> {
    let is_known = ["trace", "debug", "info", "warn", "error"].iter().any(|level| level.eq_ignore_ascii_case(text));
    is_known.then(|| text.to_owned()).ok_or("expected trace, debug, info, warn or error")
}

/// The directory that is being filled.
struct Bundle {
    dir: PathBuf,
    stale: bool,
    /// What could not be had, and why.
    gaps: Vec<String>,
}

impl Bundle {
    fn create(&self, name: &str) -> Result<File> {
        let path = self.dir.join(name);
        let file =
            files::create_private_dir(path.parent().unwrap_or(&self.dir)).and_then(|()| files::create_private(&path));
        file.with_context(|| format!("cannot create {}", path.display()))
    }

    /// Saves an answer whole. A cluster in trouble may refuse, which is noted. Only a fault on this machine is an error.
    fn save<T: DeserializeOwned, P: Serialize>(&mut self, name: &str, query: Query<T, P>) -> Result<()> {
        match query.stale(self.stale).response().and_then(|response| response.json()) {
            Ok(json) => self.create(&format!("{name}.json"))?.write_all(&serde_json::to_vec_pretty(&json)?)?,
            Err(error) => self.gaps.push(format!("{name}: {}", with_advice(&error.into()))),
        }
        Ok(())
    }

    /// Copies an agent's log from a thread, which ends with the process.
    fn save_log(&mut self, client: &Client, dir: &str, query: &MonitorQuery) -> Result<()> {
        match client.agent().monitor(query) {
            Ok(log) => {
                let mut file = self.create(&format!("{dir}/monitor.log"))?;
                thread::spawn(move || io::copy(&mut log.take(LOG_BYTES_MAX), &mut file));
            }
            Err(error) => self.gaps.push(format!("the log of {dir}: {}", with_advice(&error.into()))),
        }
        Ok(())
    }

    fn save_cluster(&mut self, client: &Client) -> Result<()> {
        self.save("cluster/agent-self", client.agent().info())?;
        self.save("cluster/members", client.agent().members())?;
        self.save("cluster/leader", client.agent().leader())?;
        self.save("cluster/operator-raft", client.operator().raft_configuration())?;
        self.save("cluster/operator-scheduler", client.operator().scheduler_config())?;
        self.save("cluster/agent-health", client.agent().health())
    }

    fn save_sample(&mut self, client: &Client, number: usize) -> Result<()> {
        let name = |list| format!("interval/{number:04}/{list}");
        self.save(&name("jobs"), client.jobs().list())?;
        self.save(&name("allocations"), client.allocs())?;
        self.save(&name("evaluations"), client.evals())?;
        self.save(&name("deployments"), client.deployments())?;
        self.save(&name("nodes"), client.nodes().list())?;
        self.save(&name("metrics"), client.agent().metrics())
    }

    fn save_explanations(&mut self, client: &Client) -> Result<()> {
        let jobs = client.jobs().list().stale(self.stale).send().unwrap_or_default();
        let is_waiting = |job: &&JobStub| {
            job.state.status == JobStatus::Pending || job.job_summary.summary.values().any(|group| group.queued > 0)
        };
        for (number, job) in jobs.iter().filter(is_waiting).take(EXPLAINED_MAX).enumerate() {
            self.save(&format!("why/{number:02}"), client.in_namespace(&job.namespace).job(&job.id).why())?;
        }
        Ok(())
    }
}

impl Debug {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        ensure!(self.interval.0 >= Duration::from_millis(100), "-interval must be at least 100ms");
        let client = cx.client()?.in_namespace("*");
        let members = client.agent().members().send()?.members;
        let name = format!("drover-debug-{}", jiff::Timestamp::now().strftime("%Y-%m-%d-%H%M%SZ"));
        let scratch = tempfile::tempdir()?;
        let dir = self.output.as_deref().unwrap_or(scratch.path()).join(&name);
        let mut bundle = Bundle { dir, stale: self.stale, gaps: Vec::new() };

        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        cx.err.line(format_args!("Gathering for {}. Ctrl-C ends it early.", self.duration))?;
        self.save_agents(&mut bundle, &client, members)?;
        bundle.save_cluster(&client)?;
        bundle.save_explanations(&client)?;
        let started = Instant::now();
        for number in 0.. {
            bundle.save_sample(&client, number)?;
            sleep_unless(&interrupted, self.duration.saturating_sub(started.elapsed()).min(self.interval.0));
            if interrupted.load(Ordering::Relaxed) || started.elapsed() >= self.duration.0 {
                break;
            }
        }

        if let [first, ..] = &bundle.gaps[..] {
            writeln!(bundle.create("missing.txt")?, "{}", bundle.gaps.join("\n"))?;
            let count = counted(bundle.gaps.len(), "part is", "parts are");
            cx.err.warning(format_args!("{count} missing, and listed in missing.txt. The first is {first}"))?;
        }
        let result = if self.output.is_some() { bundle.dir } else { pack(&bundle.dir, &name)? };
        cx.done(format_args!("Wrote {}", result.display()))
    }

    fn save_agents(&self, bundle: &mut Bundle, client: &Client, members: Vec<Member>) -> Result<()> {
        let log = MonitorQuery {
            log_level: Some(self.log_level.clone()),
            log_include_location: true,
            ..MonitorQuery::default()
        };
        let servers = if self.server_id == [ALL] {
            members.into_iter().map(|member| member.name).collect()
        } else {
            self.server_id.clone()
        };
        for server in servers.into_iter().filter(|name| !name.is_empty()) {
            let dir = format!("server/{}", escape(&server));
            bundle.save_log(client, &dir, &MonitorQuery { server_id: Some(server), ..log.clone() })?;
        }
        for NodeStub { id, .. } in self.nodes(client)? {
            bundle.save_log(
                client,
                &format!("client/{id}"),
                &MonitorQuery { node_id: Some(id.to_string()), ..log.clone() },
            )?;
            bundle.save(&format!("client/{id}/stats"), client.nodes().stats(Some(id)))?;
        }
        Ok(())
    }

    fn nodes(&self, client: &Client) -> Result<Vec<NodeStub>> {
        let mut nodes = if self.node_id == [ALL] {
            client.nodes().list().stale(self.stale).send().unwrap_or_default()
        } else {
            let typed = self.node_id.iter().filter(|typed| !typed.is_empty());
            typed.map(|typed| find::node(client, typed)).collect::<Result<_>>()?
        };
        nodes.retain(|node| {
            node.status == NodeStatus::Ready && self.node_class.as_ref().is_none_or(|class| *class == node.node_class)
        });
        nodes.truncate(if self.max_nodes == 0 { usize::MAX } else { self.max_nodes });
        Ok(nodes)
    }
}

fn sleep_unless(interrupted: &AtomicBool, duration: Duration) {
    let started = Instant::now();
    while started.elapsed() < duration && !interrupted.load(Ordering::Relaxed) {
        thread::sleep(duration.saturating_sub(started.elapsed()).min(SIGNAL_POLL_INTERVAL));
    }
}

fn pack(dir: &Path, name: &str) -> Result<PathBuf> {
    let path = PathBuf::from(format!("{name}.tar.gz"));
    let write = || {
        let file = files::create_private(&path)?;
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        add(&mut archive, dir, Path::new(name))?;
        archive.into_inner()?.finish()
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// Each file is read before it is added, since the logs are still growing.
fn add(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            let part = entry?.file_name();
            add(archive, &path.join(&part), &name.join(&part))?;
        }
        return Ok(());
    }
    let bytes = fs::read(path)?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&fs::metadata(path)?);
    header.set_size(bytes.len() as u64);
    archive.append_data(&mut header, name, bytes.as_slice())
}
