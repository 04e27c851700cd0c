//! A node's agent, behind a real uplink. It starts and reports the tasks of its premises, which outlive it.

use std::sync::{Arc, Mutex};

use drover_model::node::{Capacity, DriverHealth, NodeInfo};
use drover_model::progress::AllocReport;
use drover_model::{AllocId, DEFAULT_POOL, Mhz, Mib};
use drover_protocol::Clock;
use drover_protocol::uplink::{self, Event, Uplink};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::node_calls::{Calls, take_over_disk};
use super::premises::{Disk, Premises, Work};
use crate::lock;

pub(super) const MEMORY: Mib = Mib(2048);

/// Starts what may start and reports what is new. Returns the allocations that must first take over a disk.
fn reconcile(premises: &mut Premises, uplink: &Uplink, clock: Clock) -> Vec<AllocId> {
    let now = premises.now;
    premises.pass_time(now);
    let mut heirs = Vec::new();
    for id in premises.work.keys().copied().collect::<Vec<_>>() {
        let work = premises.work.get_mut(&id).unwrap();
        match work.disk {
            Disk::Missing if work.may_start() => {
                work.disk = Disk::Fetching;
                heirs.push(id);
            }
            Disk::InPlace { .. } if work.may_start() => premises.start(id, clock.now()),
            _ => {}
        }
    }
    for (&alloc, work) in &mut premises.work {
        if let Some(reported) = work.reported.as_mut().filter(|reported| **reported != work.progress) {
            reported.clone_from(&work.progress);
            uplink.report(AllocReport { alloc, progress: work.progress.clone() });
        }
    }
    uplink.want_acknowledgements(premises.work.values().any(Work::has_timer));
    if premises.work.values().any(Work::awaits_acknowledgement) {
        uplink.ask_for_acknowledgement();
    }
    heirs
}

pub(super) async fn run(config: uplink::Config, rack: String, premises: Arc<Mutex<Premises>>) {
    let (name, clock) = (config.name.clone(), config.clock);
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
        volumes: lock(&premises).volumes.clone(),
        ..NodeInfo::default()
    };
    uplink.describe(Arc::new(info.clone()));
    for work in lock(&premises).work.values_mut() {
        work.reported = None;
        if work.disk == Disk::Fetching {
            work.disk = Disk::Missing;
        }
    }
    let changed = lock(&premises).changed.clone();
    let calls = Calls::new(info.id, &premises);
    let mut membership = uplink.membership();
    let mut acknowledgements = uplink.acknowledgements();
    let mut syncs = 0;
    let mut tasks = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Ok(()) = membership.changed() => lock(&premises).membership = membership.borrow().clone(),
            Some(event) = events.recv() => match event {
                Event::Assigned(assigned) => {
                    syncs += u64::from(assigned.whole);
                    lock(&premises).follow(assigned).into_iter().for_each(|report| uplink.report(report));
                }
                Event::Call { call, link, .. } => tasks.push(calls.answer(call, link).boxed()),
            },
            Some(()) = tasks.next() => {}
            Ok(()) = acknowledgements.changed() => {}
            () = changed.notified() => {}
        }
        let mut locked = lock(&premises);
        if let Some(latest) = acknowledgements.borrow().filter(|latest| latest.syncs <= syncs) {
            let sent = locked.now.saturating_sub(latest.sent.elapsed());
            locked.acknowledge(sent, latest.ttl);
        }
        if info.volumes != locked.volumes {
            info.volumes = locked.volumes.clone();
            uplink.describe(Arc::new(info.clone()));
        }
        for heir in reconcile(&mut locked, &uplink, clock) {
            tasks.push(take_over_disk(&premises, &uplink, heir).boxed());
        }
    }
}
