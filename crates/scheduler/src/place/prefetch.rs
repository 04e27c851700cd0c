//! Holds back the replacement of a running allocation until the chosen node has its images.
//!
//! A prefetch holds no resources. It binds the replacement to its node only for as long as that node would still do.

use drover_model::Format;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::prefetch::{Prefetch, PrefetchStatus};
use drover_model::version::Revision;

use super::{Choice, PlacementRequest, Placer, Purpose};
use crate::cluster::{NodeSet, Slot};

/// A job's record holds its prefetches, so they are few. Further replacements wait for these to end.
const PREFETCHES_MAX: usize = 250;
/// How many nodes are tried for an image that each of them is refused.
const REFUSALS_MAX: usize = 8;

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

    /// The node that has been asked for the images, or another one if that was refused them.
    pub(super) fn choose_prefetching(&self, request: &PlacementRequest, among: &NodeSet) -> Option<Choice<'a>> {
        let prefetch = self.ordered(request)?;
        let cluster = &*self.builder.cluster;
        if prefetch.is_refused() && prefetch.refused_on.len() < REFUSALS_MAX && !self.sticky {
            let mut untried = among.clone();
            untried.difference_with(&cluster.set_of(prefetch.refused_on.iter().copied().chain([prefetch.node])));
            if let Some(choice) = self.choose_free(&untried) {
                return Some(choice);
            }
        }
        cluster.slot(prefetch.node).filter(|&slot| among.contains(slot) && self.has_capacity(slot)).map(Choice::from)
    }

    /// The prefetch that must end before `request` is placed at `slot`, if one must.
    pub(super) fn prefetch_needed(&self, request: &PlacementRequest, slot: Slot) -> Option<Prefetch> {
        let (alloc, revision) = self.protected(request)?;
        let node = self.builder.cluster.row(slot).id;
        self.ctx.state.node(node).filter(|node| node.info.format() >= Format::Three)?;
        let refused_on = match self.ordered(request) {
            Some(same) if same.node == node => return (same.status != PrefetchStatus::Done).then(|| same.clone()),
            Some(other) if other.is_refused() && other.refused_on.len() < REFUSALS_MAX => {
                other.refused_on.iter().copied().chain([other.node]).collect()
            }
            _ => Vec::new(),
        };
        Some(Prefetch { alloc: alloc.id, revision, node, status: PrefetchStatus::Pending, refused_on })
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
