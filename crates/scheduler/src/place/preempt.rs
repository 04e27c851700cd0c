//! Making room by stopping work of a lower priority.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use drover_model::alloc::Alloc;
use drover_model::job::JobKind;

use super::{Draft, Site};
use crate::cluster::{NodeSet, Slot, Tenure, may_preempt};
use crate::demand::Room;
use crate::survey::Subject;

/// Whether the cluster's settings let this job preempt.
pub(crate) fn preempts(subject: &Subject) -> bool {
    let allowed = subject.state.scheduler_config().preemption;
    match subject.record.job().kind {
        JobKind::Service => allowed.service,
        JobKind::Batch => allowed.batch,
        JobKind::System => allowed.system,
        JobKind::Sysbatch => allowed.sysbatch,
    }
}

/// What a node would cost: the highest priority to stop there, the group's copies there, and the room to be made.
type Cost = (Option<u32>, u32, u64);

/// Nodes on which room can be made, cheapest first.
pub(super) struct Evictions {
    queue: BinaryHeap<Reverse<(Cost, Slot)>>,
    /// The node that was given last. It rejoins once its copy is booked.
    given: Option<Slot>,
}

impl Evictions {
    pub(super) fn new(subject: &Subject, draft: &Draft, site: &Site, among: impl Iterator<Item = Slot>) -> Self {
        Self { queue: among.filter_map(|slot| entry(subject, draft, site, slot)).collect(), given: None }
    }

    /// A node, and the allocations that must stop there.
    pub(super) fn next<'a>(
        &mut self,
        subject: &Subject<'a>,
        draft: &Draft,
        site: &Site,
    ) -> Option<(Slot, Vec<&'a Alloc>)> {
        self.queue.extend(self.given.take().and_then(|slot| entry(subject, draft, site, slot)));
        while let Some(Reverse((_, slot))) = self.queue.pop() {
            if site.within_limits(slot)
                && let Some(victims) = victims(subject, draft, site, slot)
            {
                self.given = Some(slot);
                return Some((slot, victims));
            }
        }
        None
    }
}

/// The node where a copy would go if its job were allowed to preempt, of those of `among` that have no room for it.
pub(crate) fn cheapest_eviction(subject: &Subject, draft: &Draft, site: &Site, among: &NodeSet) -> Option<Slot> {
    let mut evictions = Evictions::new(subject, draft, site, among.ones());
    evictions.next(subject, draft, site).filter(|(_, victims)| !victims.is_empty()).map(|(slot, _)| slot)
}

/// Whether a copy fits at `slot`, or may stop enough work there to fit. Limits are not looked at.
pub(super) fn can_have_room(subject: &Subject, draft: &Draft, site: &Site, slot: Slot) -> bool {
    draft.cluster.row(slot).fits(&site.demand) || preempts(subject) && victims(subject, draft, site, slot).is_some()
}

fn entry(subject: &Subject, draft: &Draft, site: &Site, slot: Slot) -> Option<Reverse<(Cost, Slot)>> {
    let (row, demand) = (draft.cluster.row(slot), &site.demand);
    let level =
        if row.fits(demand) { None } else { Some(row.preemption_level(demand, subject.record.job().priority)?) };
    Some(Reverse(((level, site.copies_on(slot), row.shortfall(demand).size_beside(demand.room)), slot)))
}

/// Allocations whose stopping makes room for a copy, none of them needlessly.
fn victims<'a>(subject: &Subject<'a>, draft: &Draft, site: &Site, slot: Slot) -> Option<Vec<&'a Alloc>> {
    let (state, row) = (subject.state, draft.cluster.row(slot));
    let priority = |alloc: &Alloc| Tenure::of(state, alloc).priority;
    let live = state.allocs_on_node(row.node.id()).filter(|alloc| alloc.is_live() && !draft.is_vacated(alloc));
    let (mut victims, firm): (Vec<&Alloc>, Vec<&Alloc>) = live
        .map(|alloc| &**alloc)
        .partition(|alloc| alloc.job != *subject.key && may_preempt(subject.record.job().priority, priority(alloc)));
    // Stopping a job's peer would drive off that job too, so a peer is as safe as the work that runs beside it.
    let mut safe: Vec<_> = firm.iter().map(|alloc| &alloc.job).chain([subject.key]).collect();
    while let Some(job) = safe.pop() {
        for link in draft.cluster.peers.beside.links_of(job) {
            let is_peer = |alloc: &mut &Alloc| alloc.job.namespace == job.namespace && link.peer.matches(&alloc.job.id);
            safe.extend(victims.extract_if(.., is_peer).map(|alloc| &alloc.job));
        }
    }
    let mut ledger = row.ledger.clone();
    victims.iter().for_each(|alloc| ledger.remove(&alloc.resources));
    if !ledger.fits(&row.supply, &site.demand) {
        return None;
    }
    // Spare all that can be spared: the most important first, then the largest, then the oldest.
    let size = |alloc: &Alloc| Room::of(&alloc.resources).size_beside(row.supply.room);
    victims.sort_by_cached_key(|alloc| (Reverse((priority(alloc), size(alloc))), alloc.created.index, alloc.index));
    victims.retain(|alloc| {
        ledger.add(&alloc.resources);
        let in_the_way = !ledger.fits(&row.supply, &site.demand);
        if in_the_way {
            ledger.remove(&alloc.resources);
        }
        in_the_way
    });
    Some(victims)
}
