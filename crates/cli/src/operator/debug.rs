//! `drover operator debug`: an archive for somebody who is to find a fault.
//!
//! It holds lists, reasons, figures and the agents' own logs. It asks for nothing that can hold a secret: no job's
//! definition, variable, token, node's meta, or task's output.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use drover_model::job::Nanos;
use flate2::Compression;
use flate2::write::GzEncoder;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::alloc::unframed;
use crate::client::{Client, Request, escaped, path};
use crate::output::counted;
use crate::records::{Job, Node};
use crate::{Context, Outcome, find};

const ONCE: [(&str, &str); 6] = [
    ("agent-self", "/v1/agent/self"),
    ("members", "/v1/agent/members"),
    ("leader", "/v1/status/leader"),
    ("operator-raft", "/v1/operator/raft/configuration"),
    ("operator-scheduler", "/v1/operator/scheduler/configuration"),
    ("agent-health", "/v1/agent/health"),
];
const EACH_INTERVAL: [(&str, &str); 6] = [
    ("jobs", "/v1/jobs"),
    ("allocations", "/v1/allocations"),
    ("evaluations", "/v1/evaluations"),
    ("deployments", "/v1/deployments"),
    ("nodes", "/v1/nodes"),
    ("metrics", "/v1/metrics"),
];
/// How many jobs that do not run are explained.
const EXPLAINED_MAX: usize = 50;
const LOG_BYTES_MAX: u64 = 256 << 20;
const ALL: &str = "all";

#[derive(Args)]
pub struct Debug {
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
    text.parse::<drover_protocol::monitor::Level>().map(|_| text.to_owned())
}

struct Bundle {
    client: Client,
    folder: PathBuf,
    stale: bool,
    /// What could not be had, and why.
    gaps: Vec<String>,
}

impl Bundle {
    fn create(&self, name: &str) -> Result<File> {
        let path = self.folder.join(name);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&self.folder));
        let file = made.and_then(|()| File::options().write(true).create_new(true).mode(0o600).open(&path));
        file.with_context(|| format!("cannot create {}", path.display()))
    }

    fn get(&self, path: impl Into<String>) -> Request<'_> {
        self.client.get(path).flag("stale", self.stale)
    }

    /// A cluster in trouble may refuse, which is noted. Only a fault on this machine is an error.
    fn save(&mut self, name: &str, request: impl FnOnce(&Self) -> Request<'_>) -> Result<()> {
        match request(self).value() {
            Ok(value) => self.create(&format!("{name}.json"))?.write_all(&serde_json::to_vec_pretty(&value)?)?,
            Err(error) => self.gaps.push(format!("{name}: {error:#}")),
        }
        Ok(())
    }

    /// The thread ends with the process.
    fn keep_log(&mut self, folder: &str, (parameter, id): (&str, &str), level: &str) -> Result<()> {
        let request = self.client.get("/v1/agent/monitor").query("log_level", level).query(parameter, id);
        match request.flag("log_include_location", true).stream() {
            Ok(frames) => {
                let mut file = self.create(&format!("{folder}/monitor.log"))?;
                std::thread::spawn(move || io::copy(&mut io::Read::take(unframed(frames), LOG_BYTES_MAX), &mut file));
            }
            Err(error) => self.gaps.push(format!("the log of {folder}: {error:#}")),
        }
        Ok(())
    }

    fn look(&mut self, number: usize) -> Result<()> {
        let mut lists = EACH_INTERVAL.iter();
        lists.try_for_each(|(name, path)| self.save(&format!("interval/{number:04}/{name}"), |it| it.get(*path)))
    }

    fn explain(&mut self) -> Result<()> {
        let jobs: Vec<Job> = self.get("/v1/jobs").read().unwrap_or_default();
        let waits = |job: &&Job| job.status == "pending" || job.job_summary.summary.values().any(|it| it.queued > 0);
        for (number, job) in jobs.iter().filter(waits).take(EXPLAINED_MAX).enumerate() {
            let why = path!("/v1/job/{}/why?namespace={}", job.id, job.namespace);
            self.save(&format!("why/{number:02}"), |bundle| bundle.get(why))?;
        }
        Ok(())
    }
}

impl Debug {
    pub fn run(self, cx: &Context) -> Outcome {
        let (Nanos(duration), Nanos(interval)) = (self.duration, self.interval);
        ensure!(interval >= Duration::from_millis(100), "-interval must be at least 100ms");
        let client = cx.client()?.in_namespace("*");
        let members = client.get("/v1/agent/members").value()?;
        let name = format!("drover-debug-{}", jiff::Timestamp::now().strftime("%Y-%m-%d-%H%M%SZ"));
        let scratch = tempfile::tempdir()?;
        let folder = self.output.as_deref().unwrap_or(scratch.path()).join(&name);
        let mut bundle = Bundle { client, folder, stale: self.stale, gaps: Vec::new() };

        let (stopping, stopped) = sync_channel(1);
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        std::thread::spawn(move || signals.forever().for_each(|_| stopping.try_send(()).unwrap_or_default()));
        cx.err.line(format_args!("Gathering for {}. Ctrl-C ends it early.", self.duration))?;

        let all = members["Members"].as_array().into_iter().flatten().filter_map(|it| it["Name"].as_str());
        let servers = if self.server_id == [ALL] { all.map(String::from).collect() } else { self.server_id.clone() };
        for server in servers.iter().filter(|name| !name.is_empty()) {
            bundle.keep_log(&format!("server/{}", escaped(server)), ("server_id", server), &self.log_level)?;
        }
        for node in self.nodes(&bundle)? {
            let folder = format!("client/{}", escaped(&node.id));
            bundle.keep_log(&folder, ("node_id", &node.id), &self.log_level)?;
            bundle.save(&format!("{folder}/stats"), |it| it.get("/v1/client/stats").query("node_id", &node.id))?;
        }
        ONCE.iter().try_for_each(|(name, path)| bundle.save(&format!("cluster/{name}"), |it| it.get(*path)))?;
        bundle.explain()?;
        let began = Instant::now();
        for number in 0.. {
            bundle.look(number)?;
            let rest = duration.saturating_sub(began.elapsed()).min(interval);
            if stopped.recv_timeout(rest).is_ok() || began.elapsed() >= duration {
                break;
            }
        }

        if let [first, ..] = &bundle.gaps[..] {
            writeln!(bundle.create("missing.txt")?, "{}", bundle.gaps.join("\n"))?;
            let count = counted(bundle.gaps.len(), "part is", "parts are");
            cx.err.warning(format_args!("{count} missing, and listed in missing.txt. The first is {first}"))?;
        }
        let result = if self.output.is_some() { bundle.folder } else { pack(&bundle.folder, &name)? };
        cx.done(format_args!("Wrote {}", result.display()))
    }

    fn nodes(&self, bundle: &Bundle) -> Result<Vec<Node>> {
        let mut nodes: Vec<Node> = match self.node_id == [ALL] {
            true => bundle.get("/v1/nodes").read().unwrap_or_default(),
            false => {
                let typed = self.node_id.iter().filter(|typed| !typed.is_empty());
                typed.map(|typed| find::node(&bundle.client, typed)).collect::<Result<_>>()?
            }
        };
        nodes.retain(|node| node.status == "ready" && self.node_class.as_ref().is_none_or(|it| *it == node.node_class));
        nodes.truncate(if self.max_nodes == 0 { usize::MAX } else { self.max_nodes });
        Ok(nodes)
    }
}

fn pack(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = PathBuf::from(format!("{name}.tar.gz"));
    let write = || {
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        add(&mut archive, folder, Path::new(name))?;
        archive.into_inner()?.finish()
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// Each file is read before it is added, since the logs are still growing.
fn add(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| {
            let part = entry?.file_name();
            add(archive, &path.join(&part), &name.join(&part))
        });
    }
    let (bytes, mut header) = (fs::read(path)?, tar::Header::new_gnu());
    header.set_metadata(&fs::metadata(path)?);
    header.set_size(bytes.len() as u64);
    archive.append_data(&mut header, name, bytes.as_slice())
}
