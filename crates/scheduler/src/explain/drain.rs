//! Explains what a node drain is waiting for.

use std::collections::BTreeSet;

use drover_model::alloc::Alloc;
use drover_model::job::JobKind;
use drover_model::node::drain::DrainStage;
use drover_model::reason::{DrainBlocker, DrainWait};
use drover_model::{NodeId, Timestamp};
use drover_state::State;

use super::try_placing;
use crate::cluster::{Cluster, SnapshotIndex};
use crate::ids::SeededIds;
use crate::place::PlanBuilder;
use crate::reconcile::{JobContext, Reconciler};

pub(crate) fn drain_waits(index: &mut SnapshotIndex, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
    let Some(drain) = state.node(node).and_then(|node| node.draining()) else { return Vec::new() };
    let is_ignored = |alloc: &Alloc| drain.spec.ignore_system && state.is_system_service(alloc);
    let holds_up = |alloc: &Alloc| !alloc.has_ended() && !is_ignored(alloc);
    let (live, stopping): (Vec<_>, Vec<_>) =
        state.allocs_on_node(node).filter(|alloc| holds_up(alloc)).partition(|alloc| alloc.is_live());
    let wait = |alloc: &Alloc, blocker, unplaced| DrainWait {
        alloc: alloc.id,
        job: alloc.job.clone(),
        name: alloc.name(),
        blocker,
        unplaced,
    };
    let mut waits: Vec<_> = stopping.iter().map(|alloc| wait(alloc, DrainBlocker::Stopping, None)).collect();

    waits.extend(state.disks_leaving(node, drain, now).map(|alloc| wait(alloc, DrainBlocker::DiskMoving, None)));
    let moving = state
        .volume_moves()
        .filter(|volume_move| volume_move.is_active() && volume_move.from == node)
        .flat_map(|volume_move| &volume_move.volumes);
    let owners = moving.flat_map(|&(source, _)| state.claims_on(source));
    waits.extend(owners.map(|claim| DrainWait {
        alloc: claim.alloc,
        job: claim.owner.job.clone(),
        name: claim.owner.name(),
        blocker: DrainBlocker::VolumeMoving,
        unplaced: None,
    }));

    let jobs: BTreeSet<_> = live.iter().map(|alloc| &alloc.job).collect();
    let cluster = index.of(state);
    let mut ids = SeededIds::new(0, state.index());
    for ctx in jobs.into_iter().filter_map(|job| JobContext::new(state, job, now)) {
        for reconciler in ctx.reconcile(cluster) {
            let mut builder = PlanBuilder::new(&ctx, cluster, &mut ids);
            let (unplaced, cannot_move) = try_placing(&ctx, &reconciler, &mut builder);
            builder.finish();
            let drain_blockers = DrainBlockers::new(&ctx, &reconciler, cluster, cannot_move);
            let mut unplaced = unplaced;
            let replaced = ctx.allocs_of(reconciler.group).iter().copied().filter(|alloc| alloc.next.is_some());
            for alloc in reconciler.latest_allocs().chain(replaced).filter(|alloc| alloc.node == node) {
                waits.extend(drain_blockers.of(alloc).map(|blocker| wait(alloc, blocker, unplaced.take())));
            }
        }
    }
    waits.sort_by(|a, b| (&a.job, a.name.len(), &a.name, a.alloc).cmp(&(&b.job, b.name.len(), &b.name, b.alloc)));
    waits.dedup_by_key(|wait| wait.alloc);
    waits
}

/// Explains why one group's allocations are still on draining nodes.
pub(super) struct DrainBlockers<'a> {
    ctx: &'a JobContext<'a>,
    cluster: &'a Cluster,
    /// The blocker that applies to the group's service allocations.
    of_services: DrainBlocker,
}

impl<'a> DrainBlockers<'a> {
    /// `cannot_move` says whether the group has allocations that no other node can take.
    pub(super) fn new(
        ctx: &'a JobContext<'a>,
        reconciler: &Reconciler,
        cluster: &'a Cluster,
        cannot_move: bool,
    ) -> Self {
        let of_services = if cannot_move || cluster.drains.is_empty() {
            DrainBlocker::NowhereToGo
        } else {
            DrainBlocker::InTurn(
                reconciler.unavailable_allocs(ctx, cluster).iter().find_map(|unavailable| Some(unavailable.alloc?.id)),
            )
        };
        Self { ctx, cluster, of_services }
    }

    /// `None` if no drain needs `alloc` to leave.
    pub(super) fn of(&self, alloc: &Alloc) -> Option<DrainBlocker> {
        let drain = self.cluster.drains.get(&alloc.node).filter(|_| alloc.is_live())?;
        let state = self.ctx.state;
        Some(match (self.ctx.record.job().kind, alloc.next) {
            (JobKind::System, _) if drain.spec.ignore_system => return None,
            _ if state.scheduler_config().paused => DrainBlocker::SchedulerPaused,
            _ if !state.node_is_up(alloc.node) => DrainBlocker::Disconnected,
            (JobKind::System, _) if drain.stage == DrainStage::Work => DrainBlocker::Last,
            (JobKind::System, _) => DrainBlocker::InTurn(None),
            (_, Some(replacement)) => DrainBlocker::Overlaps(replacement),
            (JobKind::Batch, _) if self.of_services == DrainBlocker::NowhereToGo && !alloc.has_started() => {
                self.of_services
            }
            (JobKind::Batch | JobKind::Sysbatch, _) => DrainBlocker::Finishing,
            (JobKind::Service, _) if self.ctx.record.backlog.prefetch_of(alloc.id).is_some() => {
                DrainBlocker::AwaitsImages
            }
            (JobKind::Service, _) => self.of_services,
        })
    }
}
