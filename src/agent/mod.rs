//! An agent: a server, a node or both, and the HTTP API, put together from the settings.

mod certificate;
mod client;
mod cloud;
mod consul;
mod dns;
mod drivers;
mod files;
mod http;
mod leave;
mod logging;
mod node_credentials;
pub(crate) mod ready;
mod server;
mod simulate;
mod socket;
mod vault;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use drover_api::{Api, Backend, Peer};
use drover_model::node::drain::DrainSpec;
use drover_protocol::uplink::Uplink;
use drover_server::{Relayed, Server};
use drover_settings::{LeaveOn, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use files::DataDir;
pub(crate) use simulate::{Simulation, simulate};

/// An agent's long-running tokio tasks. One that ends gives the reason why the agent cannot go on.
type Tasks = JoinSet<anyhow::Error>;

const RELOAD_NOTE: &str = "SIGHUP reads only the certificate files again: other settings change with a restart";

pub(crate) struct Agent {
    components: Components,
    // Dropped in this order: the tasks end before their directory is unlocked.
    runtime: Runtime,
    data: DataDir,
}

struct Components {
    url: String,
    tokens: bool,
    pages: bool,
    dev: bool,
    server: Option<Server>,
    node: Option<drover_node::Node>,
    /// Set in a client that is drained as it leaves.
    drain_on_shutdown: Option<(Uplink, DrainSpec)>,
    leave_on: LeaveOn,
    tasks: Tasks,
}

impl Agent {
    /// Returns once the agent listens. There may be no leader yet.
    pub(crate) fn start(settings: Settings) -> Result<Self> {
        logging::start(settings.log_level, settings.log_json, settings.log_location, settings.log_file.clone());
        if !settings.ignored.is_empty() {
            tracing::warn!("these settings mean nothing to drover: {}", settings.ignored.join(", "));
        }
        let data = DataDir::lock(settings.data_dir.clone())?;
        let runtime = runtime()?;
        let components = runtime.block_on(Components::start(settings, &data))?;
        Ok(Self { components, runtime, data })
    }

    /// Where this machine reaches the agent's API.
    pub(crate) fn url(&self) -> &str {
        &self.components.url
    }

    /// The certificate that its HTTPS is checked against.
    pub(crate) fn authority_file(&self) -> PathBuf {
        self.data.authority_file()
    }

    /// For a development agent: waits until it leads, and makes a management token unless tokens are off.
    pub(crate) fn owner_token(&mut self) -> Result<Option<String>> {
        let Components { server: Some(server), tokens, tasks, .. } = &mut self.components else { return Ok(None) };
        self.runtime.block_on(async {
            tokio::select! {
                () = server.leads() => {}
                error = first_failure(tasks) => return Err(error),
            }
            Ok(if *tokens { Some(drover_api::owner_token(server).await?) } else { None })
        })
    }

    /// The address of its pages, if it serves them. With the owner's `token`, it is a link that signs in once.
    pub(crate) fn pages(&self, token: Option<&str>) -> Result<Option<String>> {
        let Components { server: Some(server), pages: true, url, .. } = &self.components else { return Ok(None) };
        let Some(token) = token else { return Ok(Some(format!("{url}/ui"))) };
        let secret = self.runtime.block_on(drover_api::owner_link(server, token))?;
        Ok(Some(format!("{url}/ui?{}={secret}", drover_api::LINK_PARAMETER)))
    }

    /// Serves until SIGINT or SIGTERM, or until it cannot go on.
    pub(crate) fn serve(&mut self) -> Result<()> {
        self.runtime.block_on(async {
            let mut stop = StopSignals::new()?;
            let mut hangups = signal(SignalKind::hangup())?;
            let Components { tasks, drain_on_shutdown, leave_on, .. } = &mut self.components;
            let kind = loop {
                tokio::select! {
                    kind = stop.received() => break kind,
                    error = first_failure(tasks) => return Err(error),
                    _ = hangups.recv() => tracing::warn!("{RELOAD_NOTE}"),
                }
            };
            let leaves = if kind == SignalKind::interrupt() { leave_on.interrupt } else { leave_on.terminate };
            let Some((uplink, spec)) = drain_on_shutdown.as_ref().filter(|_| leaves) else { return Ok(()) };
            tokio::select! {
                () = leave::drain(uplink, *spec) => Ok(()),
                _ = stop.received() => Ok(()),
                error = first_failure(tasks) => Err(error),
            }
        })
    }

    /// A leader hands over first. Tasks keep running, unless this is a development agent.
    pub(crate) fn stop(self) {
        let Self { components, runtime, data } = self;
        runtime.block_on(async {
            if let Some(node) = components.node.as_ref().filter(|_| components.dev) {
                node.stop_all().await;
            }
            if let Some(server) = &components.server {
                server.stop().await;
            }
        });
        drop((components, runtime, data));
    }
}

impl Components {
    async fn start(mut settings: Settings, data: &DataDir) -> Result<Self> {
        let mut tasks = Tasks::new();
        let listeners = http::listen(&mut settings).await?;
        let url = http::local_url(&settings);

        let started = match settings.server.clone() {
            Some(role) => Some(server::start(&mut settings, &role, data, &mut tasks).await?),
            None => None,
        };
        let api_slot = Arc::new(OnceLock::new());
        let for_tasks = task_api(api_slot.clone());
        let client = match &settings.client {
            Some(role) => Some(client::start(&settings, role, started.as_ref(), data, for_tasks, &mut tasks).await?),
            None => None,
        };
        let node = client.as_ref().map(|client| client.node.clone());
        let uplink = client.as_ref().map(|client| client.uplink.clone());
        let drain_on_shutdown = uplink.clone().zip(settings.client.as_ref().and_then(|role| role.drain_on_shutdown));

        let backend = match (&started, &uplink) {
            (Some(started), _) => {
                Backend::Server { server: started.server.clone(), node: uplink.as_ref().map(Uplink::node_id) }
            }
            (None, uplink) => Backend::Client(uplink.clone().context("the agent is neither a server nor a client")?),
        };
        let api = Api::new(api_config(&settings, started.as_ref(), node.clone(), data), backend.clone());
        api_slot.get_or_init(|| api.clone());
        if let Some(address) = settings.dns {
            let access =
                dns::Access { public: settings.dns_namespaces.clone(), networks: client.map(|client| client.networks) };
            dns::serve(address, access, backend.clone(), &mut tasks).await?;
        }
        if let Some(path) = &settings.fleet_socket {
            tasks.spawn(socket::serve(socket::listen(path).await?, api.clone()));
        }
        http::serve(listeners, &settings, &api, backend, data, &mut tasks)?;
        let server = started.map(|started| {
            tasks.spawn(serve_relayed(api, started.relayed));
            started.server
        });
        tracing::info!("agent {:?} is listening at {url}", settings.name);
        Ok(Self {
            url,
            tokens: settings.acl.enabled,
            pages: settings.ui.enabled,
            dev: settings.dev,
            server,
            node,
            drain_on_shutdown,
            leave_on: settings.leave_on,
            tasks,
        })
    }
}

fn api_config(
    settings: &Settings,
    server: Option<&server::Started>,
    node: Option<drover_node::Node>,
    data: &DataDir,
) -> drover_api::Config {
    let tasks = settings.telemetry.tasks;
    let meter = node.map(|node| {
        drover_api::Meter(Arc::new(move || {
            let node = node.clone();
            Box::pin(async move { node.usage(tasks).await })
        }))
    });
    let audit = settings
        .audit
        .clone()
        .map(|audit| drover_settings::Audit { path: Some(data.subdir("audit/audit.log", &audit.path)), ..audit });
    drover_api::Config {
        name: settings.name.clone(),
        region: settings.region.clone(),
        datacenter: settings.datacenter.clone(),
        tokens: settings.acl.enabled,
        token_lifetimes: settings.acl.token_lifetimes.clone(),
        allowed_hosts: settings.http_allowed_hosts.clone(),
        connections_per_client: settings.http_connections_per_client,
        bootstrap_reset: server.map(|server| server.dir.join("acl-bootstrap-reset")),
        audit,
        meter,
        pages: settings.ui.enabled.then(|| branding(settings.ui.clone())),
    }
}

fn branding(ui: drover_settings::Ui) -> drover_ui::Branding {
    let label = drover_ui::Label { text: ui.label, background_color: ui.label_background, text_color: ui.label_colour };
    drover_ui::Branding { label, consul_url: ui.consul_url, vault_url: ui.vault_url }
}

/// The API needs the node, so the node gets a slot that is filled a moment later.
fn task_api(api: Arc<OnceLock<Api>>) -> drover_hooks::TaskApi {
    drover_hooks::TaskApi(Arc::new(move |stream| {
        let api = api.get().cloned();
        Box::pin(async move {
            if let Some(api) = api {
                api.serve(stream, Peer::Task).await;
            }
        })
    }))
}

async fn serve_relayed(api: Api, mut relayed: mpsc::Receiver<Relayed>) -> anyhow::Error {
    while let Some(Relayed { stream, from_server }) = relayed.recv().await {
        let api = api.clone();
        tokio::spawn(async move { api.serve(stream, if from_server { Peer::Server } else { Peer::Client }).await });
    }
    anyhow::anyhow!("the server has stopped")
}

async fn first_failure(tasks: &mut Tasks) -> anyhow::Error {
    match tasks.join_next().await {
        Some(ended) => ended.unwrap_or_else(Into::into),
        None => std::future::pending().await,
    }
}

/// Listens at `address`. If that asked for any free port, it and `advertised` get the port that was given.
async fn bind(address: &mut SocketAddr, advertised: &mut String, what: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(*address).await.with_context(|| {
        format!(
            "cannot listen for {what} at {address} (is another agent running? `bind_addr` and `ports` choose where)"
        )
    })?;
    // The usual queue holds 128, and a caller that finds it full waits a second. This asks for as long a one as is allowed.
    rustix::net::listen(&listener, i32::MAX)?;
    *address = listener.local_addr()?;
    if let Some(host) = advertised.strip_suffix(":0") {
        *advertised = format!("{host}:{}", address.port());
    }
    Ok(listener)
}

/// How this machine reaches what listens at `address`.
fn local_address(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(std::net::Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(std::net::Ipv6Addr::LOCALHOST.into()),
    }
    address
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn received(&mut self) -> SignalKind {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        }
    }
}

fn runtime() -> Result<Runtime> {
    // A server holds a connection for each node, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // glibc keeps up to eight heaps for each core. Work moves between threads, so in time each grows to the peak.
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes two integers, and sets one number of the allocator under its lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, cores.min(8) as libc::c_int);
    }
    // Even on one core, planning must not keep Raft's heartbeats waiting for a thread.
    let threads = cores.clamp(2, 16);
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?)
}
