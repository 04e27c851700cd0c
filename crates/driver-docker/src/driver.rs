//! The driver itself: runs each task's attempts, and adopts the containers that an earlier agent left.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::{now, watch_stream};
use drover_driver::{
    Deadline, Driver, DriverError, Exec, ExecRequest, Fingerprint, PrefetchError, PrefetchRequest, StartFuture,
    TaskConfig, TaskEnd, TaskKey, TaskStatus, Usage,
};
use drover_model::NodeId;
use drover_model::alloc::event::{Exit, TaskEventKind};
use drover_model::job::interpolate::env_name;
use drover_model::job::{DOCKER, DockerConfig, Settings, Signal, Texts};
use drover_model::plugin::DockerPlugin;
use drover_supervisor::{JournalError, Supervisor};
use futures_util::future::{self, BoxFuture};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use ipnet::Ipv4Net;
use tokio::sync::watch;

use crate::client::{self, Client, RETRY_DELAY};
use crate::context::Context;
use crate::handle::{RunningContainer, TaskHandle};
use crate::helper::Helpers;
use crate::image::{ImageName, Images};
use crate::image_getter::{ImageGetter, ImageUnavailable};
use crate::launch::LaunchError;
use crate::logs::Bookmark;
use crate::monitor::Monitor;
use crate::networks::Networks;
use crate::pause::PauseProgram;
use crate::pins::Pins;
use crate::record::{ContainerRecord, StartFailure};
use crate::spec::{ContainerSpec, ImageSpec, NodeSettings};
use crate::store::Store;
use crate::{daemon, exec, launch, stats};

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";
/// How long a node that is starting waits for a daemon that is slow to answer.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

// What the driver keeps in the node's state directory.
const JOURNAL_FILE: &str = "docker.journal";
const PINS_DIR: &str = "docker-mounts";
const RELAYS_DIR: &str = "docker-relays";
const PAUSE_DIR: &str = "docker-pause";

/// What the driver takes from its node.
#[derive(Debug, Clone, Copy)]
pub struct DockerSettings<'a> {
    /// Without it the driver is off: it starts nothing, and only looks after the containers that it has.
    pub plugin: Option<&'a DockerPlugin>,
    /// The directory for the node's own records. Docker must see it at the same absolute path.
    pub state_dir: &'a Path,
    pub node_id: NodeId,
    pub node_name: &'a str,
    /// The node's `bridge_network_subnet`: its lowest address, and the length of its prefix.
    pub bridge_subnet: (Ipv4Addr, u8),
}

/// Why the driver starts nothing, whatever the daemon does.
#[derive(Debug, Clone, Copy, thiserror::Error)]
enum Disabled {
    #[error("the node's driver.allowlist or driver.denylist leaves it out")]
    NotAllowed,
    #[error("DOCKER_HOST names no Unix socket")]
    NoUnixSocket,
}

#[derive(Debug, thiserror::Error)]
#[error("docker is off: {0}")]
struct DriverOff(Disabled);

/// Runs a task as a container.
pub struct DockerDriver {
    context: Arc<Context>,
    disabled: Option<Disabled>,
    node_name: String,
    pins_dir: PathBuf,
    /// `None` until the daemon has first answered, or failed to.
    fingerprint: watch::Receiver<Option<Fingerprint>>,
}

fn socket(plugin: &DockerPlugin) -> Result<PathBuf, Disabled> {
    match (&plugin.socket, std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty())) {
        (Some(socket), _) => Ok(socket.clone()),
        (None, None) => Ok(DEFAULT_SOCKET.into()),
        (None, Some(host)) => Ok(host.strip_prefix("unix://").ok_or(Disabled::NoUnixSocket)?.into()),
    }
}

impl DockerDriver {
    /// Makes the driver, and adopts the containers that an earlier agent left. It must be called on a tokio runtime.
    pub fn new(supervisor: Supervisor, settings: DockerSettings<'_>) -> Result<Self, JournalError> {
        let DockerSettings { state_dir, node_id, .. } = settings;
        let plugin = Arc::new(settings.plugin.cloned().unwrap_or_default());
        let socket = socket(&plugin);
        let disabled =
            if settings.plugin.is_some() { socket.as_ref().err().copied() } else { Some(Disabled::NotAllowed) };
        let client = Arc::new(Client::new(socket.unwrap_or_else(|_| DEFAULT_SOCKET.into())));
        let store = Store::open(state_dir.join(JOURNAL_FILE))?;
        let pins_dir = state_dir.join(PINS_DIR);
        Pins::remove_all(&pins_dir);
        let context = Arc::new(Context {
            node_id,
            group_subnet: Ipv4Net::new(settings.bridge_subnet.0, settings.bridge_subnet.1).unwrap_or_default(),
            boot_id: drover_supervisor::boot_id().unwrap_or_default(),
            images: Arc::new(Images::new(client.clone(), store.clone(), plugin.clone())?),
            networks: Networks::new(client.clone(), node_id, plugin.namespace_subnet),
            helpers: Helpers { supervisor, socket: client.socket.clone(), relays_dir: state_dir.join(RELAYS_DIR) },
            pause_program: PauseProgram::new(state_dir.join(PAUSE_DIR)),
            handles: Default::default(),
            plugin,
            client,
            store,
        });
        let mut bookmarks = context.store.all::<Bookmark>()?;
        for (key, record) in context.store.all::<ContainerRecord>()? {
            let bookmark = bookmarks.remove(&record.id).unwrap_or_default();
            adopt(context.clone(), &TaskKey::from_stored(&key), record, bookmark);
        }
        let (publisher, fingerprint) = watch::channel(None);
        if disabled.is_none() {
            let context = context.clone();
            tokio::spawn(
                async move { tokio::join!(daemon::watch(&context, publisher), context.images.collect_garbage()) },
            );
        }
        Ok(Self { context, disabled, node_name: settings.node_name.to_owned(), pins_dir, fingerprint })
    }

    /// Sends an attempt the signal that `choose` names, as soon as Docker answers.
    fn send_signal(
        &self,
        key: &TaskKey,
        attempt: u64,
        choose: impl FnOnce(&RunningContainer) -> String + Send + 'static,
    ) -> BoxFuture<'static, ()> {
        let client = self.context.client.clone();
        let handle = self.context.find_handle(key);
        Box::pin(async move {
            let Some(handle) = handle else { return };
            let Some(container) = handle.running().await.filter(|_| handle.attempt() == Some(attempt)) else { return };
            let signal = choose(&container);
            while let Err(client::Error::Unreachable(_)) = client.kill_container(&container.id, &signal).await {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        })
    }

    fn running_container(&self, key: &TaskKey) -> Option<RunningContainer> {
        self.context.find_handle(key)?.container.borrow().clone()
    }
}

fn adopt(context: Arc<Context>, key: &TaskKey, mut record: ContainerRecord, bookmark: Bookmark) {
    let handle = context.handle(key);
    // After a reboot nothing runs, and the node must not wait for Docker to say so. What is left becomes a stray.
    if record.boot_id != context.boot_id {
        record.ended.get_or_insert((now(), Ok(Exit::Unknown)));
    }
    handle.status.send_replace(Some(record.status()));
    let helpers = context.helpers.of(&handle, &record);
    if record.ended.is_some() {
        std::fs::remove_file(helpers.ready_file()).ok();
        return;
    }
    // Register them before the node sets a deadline, at which the supervisor would otherwise signal only the relay.
    helpers.register_stop_commands();
    let pause_image = record.pause_id.as_ref().map(|_| ImageName::of_pause(context.node_id));
    let leases: Vec<_> = pause_image.iter().chain([&record.image]).map(|name| context.images.lease(name)).collect();
    tokio::spawn(async move {
        handle.finish(Monitor { context: &context, handle: &handle, record, bookmark, spec: None }.run().await);
        drop(leases);
    });
}

/// Runs one attempt from the pull of its image to the removal of its container, and returns its last status.
async fn run_attempt(context: &Context, handle: &TaskHandle, mut spec: ContainerSpec, attempt: u64) -> TaskStatus {
    let (record, _leases) = match launch::create(context, handle, &mut spec, attempt).await {
        Ok(created) => created,
        Err(error) => {
            let reason = spec.redactor.as_written(&error.to_string());
            let end = match error {
                LaunchError::Image(error) if error.is_permanent() => TaskEnd::ImageRefused(reason),
                error => StartFailure::new(error.is_permanent(), reason).into(),
            };
            return TaskStatus::failed(attempt, now(), end);
        }
    };
    context.helpers.of(handle, &record).register_stop_commands();
    Monitor { context, handle, record, bookmark: Bookmark::default(), spec: Some(&spec) }.run().await
}

/// Begins the attempt unless it has been made, and returns once it has started or failed to.
async fn start(context: Arc<Context>, handle: Arc<TaskHandle>, spec: ContainerSpec, attempt: u64) -> TaskStatus {
    let mut statuses = handle.status.subscribe();
    if !handle.is_active() && handle.attempt() < Some(attempt) {
        handle.status.send_replace(Some(TaskStatus::starting(attempt)));
        let handle = handle.clone();
        tokio::spawn(async move {
            handle.finish(run_attempt(&context, &handle, spec, attempt).await);
            if context.networks.has_used_any().await {
                // A network that cannot be removed now is tried again with the stray containers.
                context.networks.remove_unused().await.ok();
            }
        });
    }
    let is_decided = |status: &TaskStatus| status.started.is_some() || status.ended.is_some();
    let decided = statuses.wait_for(|status| status.as_ref().is_some_and(is_decided)).await;
    decided.ok().and_then(|status| status.clone()).unwrap_or(TaskStatus::starting(attempt))
}

impl Driver for DockerDriver {
    fn name(&self) -> &'static str {
        DOCKER
    }

    fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        if let Some(reason) = self.disabled {
            return stream::iter([Fingerprint::unusable(reason)]).boxed();
        }
        let mut fingerprints = self.fingerprint.clone();
        let answered = async move {
            tokio::time::timeout(FIRST_ANSWER_TIMEOUT, fingerprints.wait_for(Option::is_some).map(drop)).await.ok();
            watch_stream(fingerprints)
        };
        let unanswered = || Fingerprint::unusable("Docker has not answered yet");
        answered.flatten_stream().map(move |fingerprint| fingerprint.unwrap_or_else(unanswered)).boxed()
    }

    /// A `port_map` changes the port that the task is to listen on.
    fn env_overrides(&self, config: &Settings) -> Texts {
        let port_map = DockerConfig::read(config).map(|config| config.port_map).unwrap_or_default();
        port_map.into_iter().map(|(label, port)| (env_name(&format!("NOMAD_PORT_{label}")), port.to_string())).collect()
    }

    fn prefetch(&self, mut request: PrefetchRequest) -> BoxFuture<'static, Result<(), PrefetchError>> {
        let context = self.context.clone();
        let spec = ImageSpec::to_prefetch(&mut request).filter(|_| self.disabled.is_none());
        Box::pin(async move {
            let Some(spec) = spec else { return Ok(()) };
            let lease = context.images.lease(&spec.name);
            let getter = ImageGetter { context: &context, spec: &spec, lease: &lease, notify: &drop };
            let Err(cause) = getter.get().await else {
                lease.release_prefetched();
                return Ok(());
            };
            let error = ImageUnavailable { image: spec.written.clone(), cause };
            let reason = request.redactor.as_written(&error.to_string());
            Err(if error.is_permanent() { PrefetchError::Refused(reason) } else { PrefetchError::Failed(reason) })
        })
    }

    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError> {
        if let Some(reason) = self.disabled {
            return Err(DriverError::setup(DriverOff(reason)));
        }
        let bridge_ip = self.fingerprint.borrow().as_ref().and_then(daemon::bridge_ip);
        let node = NodeSettings {
            plugin: &self.context.plugin,
            id: self.context.node_id,
            name: &self.node_name,
            bridge_ip,
            pins_dir: &self.pins_dir,
        };
        let spec = ContainerSpec::new(&node, task)?;
        let handle = self.context.handle(&task.key());
        handle.is_cancelled.send_replace(false);
        Ok(start(self.context.clone(), handle, spec, attempt).boxed())
    }

    fn cancel_start(&self, key: &TaskKey) {
        self.context.handle(key).is_cancelled.send_replace(true);
    }

    fn watch(&self, key: &TaskKey) -> BoxStream<'static, Option<TaskStatus>> {
        let handle = self.context.handle(key);
        // Give Docker a moment to confirm an adopted container, so that its address is known with its first status.
        let confirmed = async move {
            tokio::time::timeout(FIRST_ANSWER_TIMEOUT, handle.running()).await.ok();
            watch_stream(handle.status.subscribe())
        };
        confirmed.flatten_stream().boxed()
    }

    fn events(&self, key: &TaskKey) -> BoxStream<'static, TaskEventKind> {
        let messages = watch_stream(self.context.handle(key).message.subscribe());
        messages.filter_map(async |message| message.map(TaskEventKind::DriverMessage)).boxed()
    }

    fn signal(&self, key: &TaskKey, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.send_signal(key, attempt, move |_| signal.number().to_string())
    }

    /// `SIGTERM` is the default, and gives way to the signal that the image names.
    fn stop(&self, key: &TaskKey, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.send_signal(key, attempt, move |container| {
            let own = container.stop_signal.clone().filter(|own| signal == Signal::SigTerm && !own.is_empty());
            own.unwrap_or_else(|| signal.number().to_string())
        })
    }

    fn kill(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        let client = self.context.client.clone();
        let handle = self.context.handle(key);
        handle.is_cancelled.send_replace(true);
        let attempt = handle.attempt();
        Box::pin(async move {
            while let Some(container) = handle.running().await
                && handle.attempt() == attempt
            {
                // Docker refuses if the container has just exited, which the handle then shows.
                client.kill_container(&container.id, "KILL").await.ok();
                tokio::time::timeout(RETRY_DELAY, handle.inactive()).await.ok();
            }
        })
    }

    fn set_deadline(&self, key: &TaskKey, deadline: Option<Deadline>) {
        self.context.helpers.supervisor.set_deadline(key.as_str(), deadline);
    }

    fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        let killed = self.kill(key);
        let context = self.context.clone();
        let key = key.clone();
        Box::pin(async move {
            killed.await;
            context.helpers.forget(&key).await;
            context.store.remove::<ContainerRecord>(key.as_str()).await;
            context.handles.lock().remove(&key);
        })
    }

    fn task_keys(&self) -> BoxFuture<'static, Vec<TaskKey>> {
        future::ready(self.context.handles.lock().keys().cloned().collect()).boxed()
    }

    fn usage(&self, key: &TaskKey) -> BoxFuture<'static, Option<Usage>> {
        let client = self.context.client.clone();
        let container = self.running_container(key);
        Box::pin(async move { stats::usage(client.stats(&container?.id).await.ok()??) })
    }

    fn address(&self, key: &TaskKey) -> Option<IpAddr> {
        self.running_container(key)?.address
    }

    fn exec(&self, request: ExecRequest) -> BoxFuture<'static, Result<Exec, DriverError>> {
        let exec = match self.running_container(&request.key) {
            Some(container) => Ok(exec::prepare(self.context.client.clone(), container.id, request.command)),
            None => Err(DriverError::NotRunning { task: request.key.task_name().to_owned() }),
        };
        future::ready(exec).boxed()
    }
}
