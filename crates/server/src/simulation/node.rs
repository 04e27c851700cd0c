//! A node behind a real uplink. Its tasks are entries in a map, which outlives its agent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use drover_model::node::{Capacity, DriverHealth, NodeInfo};
use drover_model::progress::{AllocStatus, Progress, Report, TaskPhase, TaskState};
use drover_model::{AllocId, DEFAULT_POOL, Mhz, Mib};
use drover_protocol::Clock;
use drover_protocol::session::Assignment;
use drover_protocol::uplink::{self, Assigned, Event, Membership, Uplink};

use crate::lock;

pub(super) const MEMORY: Mib = Mib(2048);

/// What a node keeps across restarts of its agent.
#[derive(Default)]
pub(super) struct Premises {
    pub(super) membership: Option<Membership>,
    pub(super) work: BTreeMap<AllocId, Progress>,
    /// Reports that it has no business making, and makes at its next chance.
    pub(super) hearsay: Vec<Report>,
}

impl Premises {
    pub(super) fn running(&self) -> impl Iterator<Item = AllocId> {
        self.work.iter().filter(|(_, progress)| progress.status == AllocStatus::Running).map(|(&id, _)| id)
    }

    fn follow(&mut self, assigned: Assigned, uplink: &Uplink, clock: Clock) {
        let Assigned { whole, allocs, forgotten } = assigned;
        self.work.retain(|id, _| !forgotten.contains(id) && (!whole || allocs.iter().any(|alloc| alloc.id == *id)));
        self.hearsay.drain(..).for_each(|report| uplink.report(report));
        for alloc in allocs {
            let progress = self.work.entry(alloc.id).or_default();
            advance(progress, &alloc, clock);
            uplink.report(Report { alloc: alloc.id, progress: progress.clone() });
        }
    }
}

fn advance(progress: &mut Progress, alloc: &Assignment, clock: Clock) {
    let (status, phase) = match progress.status {
        status if status.is_final() => return,
        _ if alloc.stop.is_some() || alloc.ended || alloc.version.job.kind.is_batch() => {
            (AllocStatus::Complete, TaskPhase::Dead)
        }
        AllocStatus::Running => return,
        _ => (AllocStatus::Running, TaskPhase::Running),
    };
    let task = TaskState { name: "t".into(), phase, started: Some(clock.now()), ..TaskState::default() };
    *progress = Progress { status, tasks: vec![task], ..Progress::default() };
}

pub(super) async fn run(config: uplink::Config, rack: String, premises: Arc<Mutex<Premises>>) {
    let (name, clock) = (config.name.clone(), config.clock);
    let (uplink, mut events, connection) = Uplink::new(config);
    tokio::spawn(connection);
    uplink.describe(Arc::new(NodeInfo {
        id: uplink.node_id(),
        name: name.clone(),
        region: "global".into(),
        datacenter: "dc1".into(),
        pool: DEFAULT_POOL.into(),
        attributes: [(drover_model::FORMAT_ATTRIBUTE.into(), "3".into())].into(),
        meta: [("rack".into(), rack), ("kind".into(), "search".into()), ("name".into(), name)].into(),
        drivers: ["raw_exec", "unit"].map(|driver| (driver.into(), DriverHealth::Healthy)).into(),
        capacity: Capacity { cpu: Mhz(100_000), memory: MEMORY, disk: Mib(100_000), ..Capacity::default() },
        ..NodeInfo::default()
    }));
    let mut membership = uplink.membership();
    loop {
        tokio::select! {
            biased;
            Ok(()) = membership.changed() => lock(&premises).membership = membership.borrow().clone(),
            Some(event) = events.recv() => if let Event::Assigned(assigned) = event {
                lock(&premises).follow(assigned, &uplink, clock);
            },
        }
    }
}
