//! A simulated node agent behind a real uplink. It starts and reports the tasks in its [`NodeState`], which outlive it.

use std::sync::Arc;

use drover_model::alloc::progress::AllocReport;
use drover_model::node::{Capacity, DriverHealth, NodeInfo};
use drover_model::{AllocId, DEFAULT_POOL, Mhz, Mib};
use drover_protocol::Clock;
use drover_protocol::uplink::{self, Event, Uplink};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::node_calls::{Calls, take_over_disk};
use super::node_state::{Disk, NodeAlloc, NodeState};

pub(super) const MEMORY: Mib = Mib(2048);

/// Starts what may start and reports what is new. Returns the allocations that must first take over a disk.
fn reconcile(node_state: &mut NodeState, uplink: &Uplink, clock: Clock) -> Vec<AllocId> {
    let now = node_state.now;
    node_state.pass_time(now);
    let mut migrating = Vec::new();
    for id in node_state.allocs.keys().copied().collect::<Vec<_>>() {
        let local = node_state.allocs.get_mut(&id).unwrap();
        match local.disk {
            Disk::Missing if local.may_start() => {
                local.disk = Disk::Fetching;
                migrating.push(id);
            }
            Disk::InPlace { .. } if local.may_start() => node_state.start(id, clock.now()),
            _ => {}
        }
    }
    for (&alloc, local) in &mut node_state.allocs {
        if let Some(reported) = local.reported.as_mut().filter(|reported| **reported != local.progress) {
            reported.clone_from(&local.progress);
            uplink.report(AllocReport { alloc, progress: local.progress.clone() });
        }
    }
    uplink.want_acknowledgements(node_state.allocs.values().any(NodeAlloc::has_timer));
    if node_state.allocs.values().any(NodeAlloc::awaits_acknowledgement) {
        uplink.ask_for_acknowledgement();
    }
    migrating
}

pub(super) async fn run(config: uplink::Config, rack: String, node_state: Arc<Mutex<NodeState>>) {
    let name = config.name.clone();
    let clock = config.clock;
    let (uplink, mut events, connection) = Uplink::new(config);
    tokio::spawn(connection);
    let mut info = NodeInfo {
        id: uplink.node_id(),
        name: name.clone(),
        region: "global".into(),
        datacenter: "dc1".into(),
        pool: DEFAULT_POOL.into(),
        attributes: [(drover_model::FORMAT_ATTRIBUTE.into(), "3".into())].into(),
        meta: [("rack".into(), rack), ("kind".into(), "search".into()), ("name".into(), name)].into(),
        drivers: ["raw_exec", "unit"].map(|driver| (driver.into(), DriverHealth::Healthy)).into(),
        capacity: Capacity { cpu: Mhz(100_000), memory: MEMORY, disk: Mib(100_000), ..Capacity::default() },
        volumes: node_state.lock().volumes.clone(),
        ..NodeInfo::default()
    };
    uplink.describe(Arc::new(info.clone()));
    for local in node_state.lock().allocs.values_mut() {
        local.reported = None;
        if local.disk == Disk::Fetching {
            local.disk = Disk::Missing;
        }
    }
    let changed = node_state.lock().changed.clone();
    let calls = Calls::new(info.id, &node_state);
    let mut membership = uplink.membership();
    let mut acknowledgements = uplink.acknowledgements();
    let mut syncs = 0;
    let mut tasks = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Ok(()) = membership.changed() => node_state.lock().membership = membership.borrow().clone(),
            Some(event) = events.recv() => match event {
                Event::Assigned(assigned) => {
                    syncs += u64::from(assigned.is_complete);
                    for report in node_state.lock().apply_assignments(assigned) { uplink.report(report); }
                }
                Event::Call { call, link, .. } => tasks.push(calls.answer(call, link).boxed()),
            },
            Some(()) = tasks.next() => {}
            Ok(()) = acknowledgements.changed() => {}
            () = changed.notified() => {}
        }
        let mut locked = node_state.lock();
        if let Some(latest) = acknowledgements.borrow().filter(|latest| latest.syncs <= syncs) {
            let sent = locked.now.saturating_sub(latest.sent.elapsed());
            locked.acknowledge(sent, latest.ttl);
        }
        if info.volumes != locked.volumes {
            info.volumes = locked.volumes.clone();
            uplink.describe(Arc::new(info.clone()));
        }
        for alloc_id in reconcile(&mut locked, &uplink, clock) {
            tasks.push(take_over_disk(&node_state, &uplink, alloc_id).boxed());
        }
    }
}
