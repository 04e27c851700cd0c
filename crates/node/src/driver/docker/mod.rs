//! The `docker` driver: a container, held by Docker or by a daemon that speaks its API.
//!
//! An attempt is an `order`, which `launch` turns into a container and `container` follows to its end. The driver
//! touches only containers that have this node's label, and only `images` that it fetched, so agents can share a daemon.
//! What cannot wait for an absent agent is left to the supervisor, by `supervision`.

mod anchor;
mod container;
mod credentials;
mod daemon;
mod engine;
mod exec;
mod fill;
mod helper;
mod images;
mod launch;
mod logs;
mod mounts;
mod network;
mod order;
mod output;
mod pins;
mod pull;
mod records;
mod reference;
mod request;
mod resume;
mod slot;
mod stats;
mod supervision;

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use drover_model::event::{Exit, TaskEventKind};
use drover_model::job::Signal;
use drover_model::job::interpolate::Scope;
use drover_model::node::{DriverHealth, NodeInfo};
use drover_model::plugin::DockerPlugin;
use drover_supervisor::{JournalError, Supervisor};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Driver, Exec, Isolation, Offer, Setup, Usage, values};
use crate::lifecycle::{End, TaskStatus};
use crate::site::now;
use container::{Container, Watch};
use daemon::Standing;
use engine::{Engine, RETRY};
pub use helper::main as helper_main;
use images::{Images, Lease};
use launch::Launch;
use logs::Bookmark;
use order::Order;
pub(super) use order::mapped_ports;
use pins::Pins;
use records::Records;
use reference::Reference;
use slot::{Live, Slot};
use supervision::Helpers;

const NODE_LABEL: &str = "drover.node";
const TASK_LABEL: &str = "drover.task";
const USUAL_SOCKET: &str = "/var/run/docker.sock";
const DISABLED: &str = "the node's driver.allowlist or driver.denylist leaves it out";
/// How long a node that is starting waits for a daemon that is slow to answer.
const FIRST_ANSWER: Duration = Duration::from_millis(500);

/// Why a container did not start.
#[derive(Debug, Clone, Serialize, Deserialize)]
enum Failure {
    /// Another attempt may fare better.
    Passing(String),
    Lasting(String),
}

impl Failure {
    fn reworded(self, reword: impl FnOnce(&str) -> String) -> Self {
        match self {
            Self::Passing(why) => Self::Passing(reword(&why)),
            Self::Lasting(why) => Self::Lasting(reword(&why)),
        }
    }
}

impl From<engine::Error> for Failure {
    fn from(error: engine::Error) -> Self {
        match error.status() {
            Some(StatusCode::BAD_REQUEST) => Self::Lasting(error.to_string()),
            _ => Self::Passing(error.to_string()),
        }
    }
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Passing(why) => Self::NotStarted(why),
            Failure::Lasting(why) => Self::Hopeless(TaskEventKind::DriverFailed(why)),
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Docker(Arc<Shared>);

struct Shared {
    plugin: Arc<DockerPlugin>,
    /// Why it starts nothing, whatever the daemon does.
    off: Option<String>,
    node: NodeInfo,
    boot: String,
    /// The folder for [`Pins`].
    pins: PathBuf,
    /// The folder in which relays say that they are attached.
    relays: PathBuf,
    supervisor: Supervisor,
    engine: Arc<Engine>,
    records: Records,
    images: Arc<Images>,
    networks: network::Networks,
    standing: watch::Sender<Option<Standing>>,
    slots: Mutex<HashMap<String, Arc<Slot>>>,
}

fn socket(plugin: &DockerPlugin) -> Result<PathBuf, String> {
    match (&plugin.socket, std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty())) {
        (Some(socket), _) => Ok(socket.clone()),
        (None, None) => Ok(USUAL_SOCKET.into()),
        (None, Some(host)) => Ok(host.strip_prefix("unix://").ok_or("DOCKER_HOST names no Unix socket")?.into()),
    }
}

impl Docker {
    /// Adopts the containers that an earlier agent left. Without a plugin it does nothing else.
    pub(super) fn new(
        plugin: Option<&DockerPlugin>,
        supervisor: Supervisor,
        state_dir: &Path,
        node: &NodeInfo,
    ) -> Result<Self, JournalError> {
        let (is_allowed, plugin) = (plugin.is_some(), Arc::new(plugin.cloned().unwrap_or_default()));
        let socket = socket(&plugin);
        let off = if is_allowed { socket.as_ref().err().cloned() } else { Some(DISABLED.into()) };
        let engine = Arc::new(Engine::new(socket.unwrap_or_else(|_| USUAL_SOCKET.into())));
        let records = Records::open(state_dir.join("docker.journal"))?;
        let images = Arc::new(Images::new(engine.clone(), records.clone(), plugin.clone())?);
        let (boot, pins) = (drover_supervisor::boot_id().unwrap_or_default(), state_dir.join("docker-mounts"));
        Pins::clear(&pins);
        let relays = state_dir.join("docker-relays");
        let (standing, slots) = Default::default();
        let shared = Arc::new(Shared {
            plugin,
            off,
            node: node.clone(),
            boot,
            pins,
            relays,
            supervisor,
            engine,
            records,
            images,
            networks: Default::default(),
            standing,
            slots,
        });
        let mut bookmarks = shared.records.all::<Bookmark>()?;
        for (key, container) in shared.records.all::<Container>()? {
            let bookmark = bookmarks.remove(&container.id).unwrap_or_default();
            shared.adopt(&key, container, bookmark);
        }
        if shared.off.is_none() {
            let shared = shared.clone();
            tokio::spawn(async move { tokio::join!(shared.keep_in_touch(), shared.images.collect()) });
        }
        Ok(Self(shared))
    }

    /// Sends the signal that `choose` names, as soon as Docker answers.
    fn send(
        &self,
        key: &str,
        attempt: u64,
        choose: impl FnOnce(&Live) -> String + Send + 'static,
    ) -> BoxFuture<'static, ()> {
        let (shared, slot) = (self.0.clone(), self.0.find(key));
        Box::pin(async move {
            let Some(slot) = slot else { return };
            let live = slot.running().await;
            let Some(live) = live.filter(|_| slot.seen.borrow().as_ref().is_some_and(|seen| seen.attempt == attempt))
            else {
                return;
            };
            let signal = choose(&live);
            while let Err(engine::Error::Unreachable(_)) = shared.signal(&live, &signal).await {
                tokio::time::sleep(RETRY).await;
            }
        })
    }

    fn live(&self, key: &str) -> Option<Live> {
        self.0.find(key)?.live.borrow().clone()
    }
}

impl Shared {
    fn slot(&self, key: &str) -> Arc<Slot> {
        locked(&self.slots).entry(key.into()).or_insert_with(|| Arc::new(Slot::new(key.into()))).clone()
    }

    fn find(&self, key: &str) -> Option<Arc<Slot>> {
        locked(&self.slots).get(key).cloned()
    }

    async fn signal(&self, live: &Live, signal: &str) -> Result<(), engine::Error> {
        self.engine.post(format!("/containers/{}/kill", live.id)).with("signal", signal).send().await
    }

    fn adopt(self: &Arc<Self>, key: &str, mut container: Container, bookmark: Bookmark) {
        let (shared, slot) = (self.clone(), self.slot(key));
        // The node must learn at once that nothing runs, and Docker may take long to start. What is left is a stray.
        if container.boot != self.boot {
            container.ended.get_or_insert((now(), Ok(Exit::Unknown)));
        }
        slot.seen.send_replace(Some(container.sighting()));
        if container.ended.is_some() {
            std::fs::remove_file(self.relays.join(&container.id)).ok();
        } else {
            // It comes before the node sets any deadline, at which the supervisor would otherwise signal the relay.
            Helpers { shared: self, slot: &slot, container: &container }.register();
            let of_anchor = container.anchor.as_ref().map(|_| Reference::of_anchor(self.node.id));
            let leases: Vec<Lease> =
                of_anchor.iter().chain([&container.image]).map(|it| self.images.lease(it)).collect();
            tokio::spawn(async move {
                slot.end(Watch { shared: &shared, slot: &slot, container, bookmark, order: None }.run().await);
                drop(leases);
            });
        }
    }

    /// A container is on record before it starts, so that the next agent knows of it.
    async fn attempt(&self, slot: &Slot, mut order: Order, attempt: u64) -> Result<TaskStatus, Failure> {
        let created = Launch { shared: self, slot, order: &mut order, attempt }.create().await;
        let (container, _leases) = created.map_err(|failure| failure.reworded(|why| order.redactor.as_written(why)))?;
        if let Err(error) = self.records.put(&slot.key, container.clone()).await {
            for id in container.anchor.iter().chain([&container.id]) {
                self.remove_container(id).await;
            }
            return Err(Failure::Passing(error.to_string()));
        }
        Helpers { shared: self, slot, container: &container }.register();
        Ok(Watch { shared: self, slot, container, bookmark: Bookmark::default(), order: Some(&order) }.run().await)
    }

    /// Begins the attempt unless it has been, and returns once it has started or failed to.
    async fn start(self: Arc<Self>, slot: Arc<Slot>, order: Order, attempt: u64) -> TaskStatus {
        let begun = TaskStatus { attempt, started: None, ended: None, dropping: None };
        let mut seen = slot.seen.subscribe();
        if !slot.is_busy() && seen.borrow().as_ref().is_none_or(|seen| seen.attempt < attempt) {
            slot.seen.send_replace(Some(begun.clone()));
            let (begun, slot) = (begun.clone(), slot.clone());
            tokio::spawn(async move {
                let failed = |failure: Failure| TaskStatus { ended: Some((now(), failure.into())), ..begun };
                let ended = self.attempt(&slot, order, attempt).await.unwrap_or_else(failed);
                slot.end(ended);
                // What cannot be removed now is found later, with the strays.
                if self.has_networks().await {
                    self.remove_unused_networks().await.ok();
                }
            });
        }
        let has_news =
            |seen: &Option<TaskStatus>| seen.as_ref().is_some_and(|it| it.started.is_some() || it.ended.is_some());
        seen.wait_for(has_news).await.ok().and_then(|seen| seen.clone()).unwrap_or(begun)
    }
}

impl Driver for Docker {
    fn health(&self) -> BoxStream<'static, DriverHealth> {
        if let Some(why) = &self.0.off {
            return stream::iter([DriverHealth::Unusable(why.clone())]).boxed();
        }
        let mut standing = self.0.standing.subscribe();
        let health = |standing: Option<Standing>| {
            standing.map_or(DriverHealth::Unusable("Docker has not answered yet".into()), |standing| standing.health)
        };
        let answered = async move {
            tokio::time::timeout(FIRST_ANSWER, standing.wait_for(Option::is_some).map(drop)).await.ok();
            values(standing).map(health)
        };
        answered.flatten_stream().boxed()
    }

    fn offer(&self) -> Offer {
        let attributes = self.0.standing.borrow().clone().map(|standing| standing.attributes).unwrap_or_default();
        // Only a node that has met a daemon says what it grants, which keeps the descriptions of the others small.
        let permits = if attributes.is_empty() { Default::default() } else { self.0.plugin.privileges() };
        Offer { attributes, permits }
    }

    fn isolation(&self) -> Isolation {
        Isolation::Image
    }

    fn plan(
        &self,
        setup: &Setup,
        scope: &mut Scope<'_>,
        attempt: u64,
    ) -> Result<BoxFuture<'static, TaskStatus>, TaskEventKind> {
        let shared = self.0.clone();
        if let Some(why) = &shared.off {
            return Err(TaskEventKind::SetupFailed(format!("docker is off: {why}")));
        }
        let order = Order::new(&shared, setup, scope).map_err(TaskEventKind::SetupFailed)?;
        let slot = shared.slot(&setup.key());
        slot.abandon.send_replace(false);
        Ok(shared.start(slot, order, attempt).boxed())
    }

    fn follow(&self, key: String) -> BoxStream<'static, Option<TaskStatus>> {
        let slot = self.0.slot(&key);
        let confirmed = async move {
            tokio::time::timeout(FIRST_ANSWER, slot.running()).await.ok();
            values(slot.seen.subscribe())
        };
        confirmed.flatten_stream().boxed()
    }

    fn news(&self, key: String) -> BoxStream<'static, TaskEventKind> {
        values(self.0.slot(&key).news.subscribe()).filter_map(async |news| news.map(TaskEventKind::DriverNews)).boxed()
    }

    fn abandon(&self, key: &str) {
        self.0.slot(key).abandon.send_replace(true);
    }

    fn signal(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.send(&key, attempt, move |_| signal.number().to_string())
    }

    /// `SIGTERM` is the default, and gives way to the one that the image names.
    fn stop(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.send(&key, attempt, move |live| {
            let own = live.stop_signal.clone().filter(|own| signal == Signal::SigTerm && !own.is_empty());
            own.unwrap_or_else(|| signal.number().to_string())
        })
    }

    fn usage(&self, key: String) -> BoxFuture<'static, Option<Usage>> {
        let (engine, live) = (self.0.engine.clone(), self.live(&key));
        Box::pin(async move { stats::usage(&engine, &live?.id).await })
    }

    fn address(&self, key: &str) -> Option<IpAddr> {
        self.live(key)?.address
    }

    fn kill(&self, key: String) -> BoxFuture<'static, ()> {
        let (shared, slot) = (self.0.clone(), self.0.slot(&key));
        slot.abandon.send_replace(true);
        let doomed = slot.seen.borrow().as_ref().map(|seen| seen.attempt);
        Box::pin(async move {
            while let Some(live) = slot.running().await
                && slot.seen.borrow().as_ref().map(|seen| seen.attempt) == doomed
            {
                // It is refused if the container has just exited.
                shared.signal(&live, "KILL").await.ok();
                tokio::time::timeout(RETRY, slot.idle()).await.ok();
            }
        })
    }

    fn exec(&self, setup: Setup, words: Vec<String>) -> BoxFuture<'static, Result<Exec, String>> {
        let (engine, live) = (self.0.engine.clone(), self.live(&setup.key()));
        Box::pin(async move {
            let Live { id, .. } = live.ok_or_else(|| format!("task {:?} is not running", setup.task.name))?;
            let run = |wires| exec::run(engine, id, words, wires).map_err(|error| error.to_string()).boxed();
            Ok(Exec::Remote(Box::new(run)))
        })
    }

    fn keys(&self) -> BoxFuture<'static, Vec<String>> {
        std::future::ready(locked(&self.0.slots).keys().cloned().collect()).boxed()
    }

    fn forget(&self, key: String) -> BoxFuture<'static, ()> {
        let (shared, killed) = (self.0.clone(), self.kill(key.clone()));
        Box::pin(async move {
            killed.await;
            for key in supervision::keys(&key) {
                shared.supervisor.forget(&key).await;
            }
            shared.records.remove::<Container>(&key).await;
            locked(&shared.slots).remove(&key);
        })
    }
}
