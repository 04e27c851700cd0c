//! Holds back the replacement of a running allocation until the chosen node has its images.
//!
//! A prefetch holds no resources. It binds the replacement to its node only for as long as that node would still do.

use drover_model::Format;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::prefetch::{OTHER_NODES_MAX, Prefetch, PrefetchStatus};
use drover_model::version::Revision;

use super::{Choice, PlacementRequest, Placer, Purpose};
use crate::cluster::{NodeSet, Slot};

/// A job's record holds its prefetches, so they are few. Further replacements wait for these to end.
const PREFETCHES_MAX: usize = 250;

impl<'a> Placer<'a, '_, '_> {
    /// The running allocation that `request` would stop, with its replacement's version, if that has images.
    fn protected<'r>(&self, request: &PlacementRequest<'r>) -> Option<(&'r Alloc, Revision)> {
        let is_disruption =
            matches!(request.purpose, Purpose::Update | Purpose::Move(StopCause::Drained | StopCause::NoLongerMatches));
        let is_running = |alloc: &&Alloc| alloc.has_started() && self.ctx.state.node_is_up(alloc.node);
        request.live_previous().filter(|alloc| is_disruption && is_running(alloc)).zip(self.prefetches_for)
    }

    /// What earlier plans have ordered for `request`.
    fn ordered(&self, request: &PlacementRequest) -> Option<&'a Prefetch> {
        let (alloc, revision) = self.protected(request)?;
        self.ctx.record.backlog.prefetch_of(alloc.id).filter(|prefetch| prefetch.revision == revision)
    }

    /// The node that has been asked for the images, or another one if that has failed to get them.
    pub(super) fn choose_prefetching(&self, request: &PlacementRequest, among: &NodeSet) -> Option<Choice<'a>> {
        let prefetch = self.ordered(request)?;
        let cluster = &*self.builder.cluster;
        let fitting = |node| cluster.slot(node).filter(|&slot| among.contains(slot) && self.has_capacity(slot));
        if prefetch.needs_another_node() && !self.sticky {
            let mut untried = among.clone();
            untried.difference_with(&cluster.set_of(prefetch.failed_on.iter().copied().chain([prefetch.node])));
            // If all fail, the registry is at fault, and the node that was the best choice waits for it.
            let first = || prefetch.failed_on.first().copied().and_then(fitting).map(Choice::from);
            let other = self.choose_free(&untried).filter(|_| prefetch.failed_on.len() < OTHER_NODES_MAX);
            if let Some(choice) = other.or_else(first) {
                return Some(choice);
            }
        }
        fitting(prefetch.node).map(Choice::from)
    }

    /// The prefetch that must end before `request` is placed at `slot`, if one must.
    pub(super) fn prefetch_needed(&self, request: &PlacementRequest, slot: Slot) -> Option<Prefetch> {
        let (alloc, revision) = self.protected(request)?;
        let node = self.builder.cluster.row(slot).id;
        self.ctx.state.node(node).filter(|node| node.info.format() >= Format::Three)?;
        let ordered = self.ordered(request);
        let failed_on = match ordered {
            Some(failed) if failed.needs_another_node() => {
                failed.failed_on.iter().copied().chain([failed.node]).collect()
            }
            Some(same) if same.node == node => same.failed_on.clone(),
            _ => Vec::new(),
        };
        let status =
            ordered.filter(|same| same.node == node).map_or(PrefetchStatus::Pending, |same| same.status.clone());
        (status != PrefetchStatus::Done).then_some(Prefetch { alloc: alloc.id, revision, node, status, failed_on })
    }

    /// Orders a prefetch in place of a placement. The replacement counts at `slot`, so that the next ones spread out.
    pub(super) fn order_prefetch(&mut self, request: &PlacementRequest, slot: Slot, prefetch: Prefetch) {
        request.restore_previous(self.builder, &mut self.candidates);
        if request.previous.is_some_and(|previous| previous.node != prefetch.node) {
            self.candidates.count(true, slot, 1);
        }
        self.prefetching += 1;
        if self.builder.prefetches.len() < PREFETCHES_MAX {
            self.builder.prefetches.push(prefetch);
        }
    }
}
