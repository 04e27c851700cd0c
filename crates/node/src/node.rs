//! Puts a node together from its [`Dependencies`], and runs its parts.

use std::sync::Arc;

use drover_hooks::{EnvBuilder, NodeDescription};
use drover_model::node::NodeInfo;
use drover_protocol::call::CallError;
use drover_protocol::uplink::Event;
use drover_protocol::usage::NodeUsage;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::alloc_runner::RunnerConfig;
use crate::calls::{CallConfig, CallHandler};
use crate::config::{Config, Dependencies};
use crate::disk_monitor;
use crate::fingerprint::DriverFingerprints;
use crate::gc::Collector;
use crate::heartbeat_stop::HeartbeatStop;
use crate::manager::{Manager, ManagerHandle};
use crate::meta::Meta;
use crate::services::{ServiceRegistry, consul_attributes, sync_consul};
use crate::store::{Key, Store, StoreError};

/// A running node.
#[derive(Clone)]
pub struct Node {
    manager: ManagerHandle,
    calls: Arc<CallHandler>,
}

impl Node {
    /// Stops every task, starts no more, and returns once all are gone.
    pub async fn stop_all(&self) {
        self.manager.stop_all().await;
    }

    /// What the machine is using, and with `tasks` what each task is. This takes a quarter of a second.
    pub async fn usage(&self, tasks: bool) -> Result<NodeUsage, CallError> {
        self.calls.usage(tasks).await
    }
}

/// Adopts what an earlier agent left running, and returns the node with the future that runs it. Dropping the future
/// leaves the tasks running.
pub fn start(config: Config, dependencies: Dependencies) -> Result<(Node, BoxFuture<'static, ()>), StoreError> {
    let Dependencies {
        uplink,
        events,
        drivers,
        hooks,
        consul,
        volumes,
        disk_space,
        journal,
        clock,
        boot_clock,
        random,
    } = dependencies;
    let (store, mut restored) = Store::open(journal)?;
    let meta = Meta::new(&config.meta, restored.take(Key::Meta)?.unwrap_or_default(), store.clone());
    let boot_id = boot_clock.boot_id();
    let heartbeat_stop = Arc::new(HeartbeatStop::new(uplink.clone(), boot_clock, restored.take(Key::HeartbeatStop)?));
    let description = NodeDescription::new(NodeInfo { meta: meta.effective(), ..config.info }, uplink.clone());
    let services = Arc::new(ServiceRegistry::new(consul.clone(), uplink.clone()));
    let alloc_dir = config.env.alloc_dir.clone();
    let trusted_namespaces = config.env.trusted_namespaces.clone();
    let env = Arc::new(EnvBuilder::new(config.env, description.clone(), drivers.clone(), clock, random));

    let (manager, commands) = ManagerHandle::new();
    let calls = Arc::new(CallHandler::new(CallConfig {
        manager: manager.clone(),
        node: description.clone(),
        env: env.clone(),
        services: services.clone(),
        consul: consul.clone(),
        alloc_dir: alloc_dir.clone(),
        trusted_namespaces,
        is_exec_disabled: config.is_exec_disabled,
    }));
    let node = Node { manager: manager.clone(), calls: calls.clone() };
    let runners = Arc::new(RunnerConfig {
        env,
        hooks: hooks.clone(),
        services: services.clone(),
        heartbeat_stop: heartbeat_stop.clone(),
        store: store.clone(),
        uplink,
        kill_timeout_max: config.kill_timeout_max,
        boot_id,
    });
    let managing =
        Manager::new(runners, description.clone(), meta, volumes, config.maps_ports_everywhere, restored).run(commands);

    let running = async move {
        let describing = async {
            // The servers first hear of the node with this update, so that they never see it without its drivers.
            let mut fingerprints = DriverFingerprints::gather(drivers).await;
            let of_consul = consul_attributes(&consul).await;
            let has_consul_token = consul.client_if_in_use().await.is_some_and(|client| client.has_token());
            description.update(|info| {
                info.attributes.extend(of_consul);
                if let Some(admission) = &mut info.admission {
                    admission.has_consul_token = has_consul_token;
                }
                fingerprints.apply_first(info);
            });
            let syncing = sync_consul(&services, &description, clock);
            tokio::join!(fingerprints.follow(&description), hooks.fingerprint(&description), syncing);
            std::future::pending().await
        };
        let collector = Collector::new(config.gc, alloc_dir, disk_space, manager.clone(), clock);
        tokio::select! {
            () = managing => {}
            () = dispatch(events, &manager, calls) => {}
            () = describing => {}
            never = heartbeat_stop.run(&store) => match never {},
            never = collector.run() => match never {},
            never = disk_monitor::run(&manager, &collector) => match never {},
        }
    };
    Ok((node, Box::pin(running)))
}

/// Hands assignments to the manager in order, and serves each call in a task of its own.
async fn dispatch(mut events: mpsc::Receiver<Event>, manager: &ManagerHandle, calls: Arc<CallHandler>) {
    let mut serving = JoinSet::new();
    while let Some(event) = events.recv().await {
        while serving.try_join_next().is_some() {}
        match event {
            Event::Assigned(assigned) => manager.assign(assigned).await,
            Event::Call { call, link, .. } => drop(serving.spawn(calls.clone().answer(call, link))),
        }
    }
    // The uplink has ended, and it is for the agent to say why.
    std::future::pending().await
}
