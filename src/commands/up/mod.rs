//! `drover up`: a cluster of one machine, for as long as its jobs run.

mod watch;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Args;
use drover_cli::{JobFile, JobFileFlags, Validation};
use drover_client::{Client, DEFAULT_ADDRESS};
use drover_command::{Context, Outcome, Run, local_client};
use drover_fleetctl::LocalUnit;
use drover_model::job::UnitState;
use drover_model::{ALL_POOL, DEFAULT_NAMESPACE, DEFAULT_POOL, Job};
use drover_settings::Request;
use drover_terminal::DIM;
use drover_unit::UnitName;
use drover_wire::acl::NamespaceRequest;
use drover_wire::job::JobStatus;
use drover_wire::submit::StopJobQuery;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::agent::{load, save_token};
use crate::agent::Agent;

const DEFAULT_PORT: u16 = 4646;
const NODE_START_MAX: Duration = Duration::from_secs(30);
/// How long the output of stopping tasks is shown, before the agent itself is stopped.
const STOP_WATCH_MAX: Duration = Duration::from_secs(30);

#[derive(Args)]
pub(crate) struct Up {
    /// The job files, and unit files or instances of templates
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// An agent's settings file, for such things as the node's meta
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    #[command(flatten)]
    file_flags: JobFileFlags,
}

enum Exit {
    Signal(i32),
    /// Nothing runs any more, or its output can no longer be shown.
    Result(Outcome),
}

impl Run for Up {
    fn run(mut self, cx: &Context) -> Outcome {
        let units = self.files.extract_if(.., |path| UnitName::has_type(&path.to_string_lossy()));
        let units = units.map(|path| LocalUnit::read(&path)).collect::<Result<Vec<_>>>()?;
        if let Some(name) = units.iter().map(|local| &local.unit.name).find(|name| name.is_template()) {
            bail!("{name} is a template: name an instance, after the @");
        }
        let files = self.read(cx)?;
        let claim = claim_default_port();
        let port = if claim.is_some() { DEFAULT_PORT } else { 0 };
        let request = Request {
            dev: true,
            texts: vec![settings_for(files.first().map_or(&Job::default(), |file| &file.job), port)],
            paths: self.config,
            flags: Vec::new(),
        };
        let settings = load(cx, &request)?;
        ensure!(settings.data_dir.is_none(), "`up` leaves nothing behind, so its settings cannot have a `data_dir`");
        ensure!(settings.http.iter().all(|listener| !listener.tls), "`up` serves only this machine, without TLS");
        // From here on a signal must not end the process, or tasks would be left running.
        let (sender, exits) = sync_channel(1);
        forward_signals(sender.clone())?;
        let mut agent = Agent::start(settings)?;
        let outcome = supervise(cx, &mut agent, files, &units, sender, &exits);
        agent.stop();
        outcome
    }
}

impl Up {
    /// Shows the errors of every file before it gives up.
    fn read(&self, cx: &Context) -> Result<Vec<JobFile>> {
        let file_flags =
            if self.files.len() > 1 { self.file_flags.shared_by_several() } else { self.file_flags.clone() };
        let files: Vec<_> =
            self.files.iter().map(|path| JobFile::read(cx, path, &file_flags, Validation::Full)).collect();
        let files = files.into_iter().collect::<Result<Vec<_>>>()?;
        let mut seen = BTreeSet::new();
        for JobFile { job, .. } in &files {
            ensure!(seen.insert((&job.namespace, &job.id)), "two of the files define the job {}", job.id);
        }
        Ok(files)
    }
}

/// On the default port, other commands find the agent without an address. Of several `up`s that start at once, one gets the claim.
fn claim_default_port() -> Option<UnixDatagram> {
    let claim = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("drover-up").ok()?).ok()?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).is_ok().then_some(claim)
}

/// The agent's settings, as a named text. The node is put where the first job wants to run.
fn settings_for(job: &Job, port: u16) -> (String, String) {
    let settings = json!({
        "log_level": "warn",
        "region": job.region,
        "datacenter": job.datacenters.first().map(|pattern| pattern.replace('*', "")),
        "ports": { "http": port, "rpc": 0 },
        "limits": { "http_max_conns_per_client": 0 },
        "client": {
            "node_pool": if job.node_pool == ALL_POOL { DEFAULT_POOL } else { &job.node_pool },
            // A finished task's output may not have been shown yet, and all of it goes at the end anyway.
            "gc_max_allocs": u32::MAX,
            "gc_disk_usage_threshold": 100,
            "gc_inode_usage_threshold": 100,
        },
    });
    ("up".to_owned(), settings.to_string())
}

fn forward_signals(sender: SyncSender<Exit>) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    thread::spawn(move || {
        for signal in signals.forever() {
            sender.try_send(Exit::Signal(signal)).ok();
        }
    });
    Ok(())
}

fn supervise(
    cx: &Context,
    agent: &mut Agent,
    files: Vec<JobFile>,
    units: &[LocalUnit],
    sender: SyncSender<Exit>,
    exits: &Receiver<Exit>,
) -> Outcome {
    let token = agent.owner_token()?;
    let _saved = token.as_ref().map(|token| save_token(cx, agent.url(), token)).transpose()?;
    let pages = agent.pages(token.as_deref())?;
    let client = local_client(agent.url(), token)?;
    wait_for_node(&client)?;
    let hint = if agent.url() == DEFAULT_ADDRESS { String::new() } else { format!(" (DROVER_ADDR={})", agent.url()) };
    cx.err.styled(DIM, format_args!("A cluster of one machine is up{hint}. Ctrl-C stops all of it."))?;
    if let Some(link) = pages {
        cx.err.styled(DIM, format_args!("See it at {link}"))?;
    }
    for file in &files {
        submit(&client, file)?;
    }
    for unit in units {
        unit.store(&client, UnitState::Launched)?;
    }
    let only_batch = units.is_empty() && files.iter().all(|file| file.job.kind.is_batch() && !file.job.launches_runs());
    watch::start(cx, client.clone(), sender);
    match exits.recv()? {
        Exit::Result(outcome) => outcome,
        Exit::Signal(signal) => {
            cx.err.styled(DIM, "\nStopping. Another Ctrl-C skips any shutdown delay.")?;
            stop_jobs_gracefully(&client, exits)?;
            // Stopping a service is how it ends. Batch work that was cut short has not succeeded.
            Ok(if only_batch { ExitCode::from(128 + signal as u8) } else { ExitCode::SUCCESS })
        }
    }
}

/// Stops the jobs while the agent still serves, so that their tasks' last output and their poststop tasks are shown.
fn stop_jobs_gracefully(client: &Client, exits: &Receiver<Exit>) -> Result<()> {
    let stop_jobs = |no_shutdown_delay| -> Result<()> {
        let jobs = client.in_namespace("*").jobs().list().send()?;
        for job in jobs.iter().filter(|job| job.state.status != JobStatus::Dead) {
            let query = StopJobQuery { purge: false, no_shutdown_delay };
            client.in_namespace(&job.namespace).job(&job.id).stop().with(query).send()?;
        }
        Ok(())
    };
    let started = Instant::now();
    stop_jobs(false)?;
    while let Ok(Exit::Signal(_)) = exits.recv_timeout(STOP_WATCH_MAX.saturating_sub(started.elapsed())) {
        stop_jobs(true)?;
    }
    Ok(())
}

/// Waits for the node, so that the first thing said about a job is not that there are no nodes.
fn wait_for_node(client: &Client) -> Result<()> {
    let started = Instant::now();
    let mut index = 0;
    while client.nodes().list().next_change(&mut index, NODE_START_MAX)?.is_empty() {
        ensure!(started.elapsed() < NODE_START_MAX, "this machine's node did not start");
    }
    Ok(())
}

fn submit(client: &Client, file: &JobFile) -> Result<()> {
    let namespace = &file.job.namespace;
    if namespace != DEFAULT_NAMESPACE {
        client
            .namespaces()
            .put(&NamespaceRequest { name: Some(namespace.clone()), ..NamespaceRequest::default() })
            .send()?;
    }
    client.in_namespace(namespace).jobs().register(&file.request()).send()?;
    Ok(())
}
