//! Gives a parked allocation its resources back.

use drover_model::alloc::{Alloc, AllocatedResources};

use super::{PlacementRequest, Placer};
use crate::cluster::Slot;
use crate::resources::Resources;

impl Placer<'_, '_, '_> {
    /// Resumes the allocation on its node. If it no longer fits there and has not started, it is placed again.
    pub(crate) fn resume(&mut self, request: &PlacementRequest) -> bool {
        let Some(alloc) = request.live_previous().filter(|_| !self.is_full()) else { return false };
        let Some(slot) = self.builder.cluster.slot(alloc.node) else { return false };
        match self.resources_to_resume(alloc, slot) {
            Some(released) => {
                self.builder.resume(alloc.id, slot, released);
                true
            }
            None => alloc.is_wholly_parked() && self.place(request),
        }
    }

    fn resources_to_resume(&self, alloc: &Alloc, slot: Slot) -> Option<AllocatedResources> {
        let released = alloc.parking.released?;
        let row = self.builder.cluster.row(slot);
        let cores: Vec<_> = row.ledger.free_cores(&row.capacity).take(released.cores as usize).collect();
        let allocated = AllocatedResources {
            cpu: released.cpu,
            memory: released.memory,
            disk: released.disk,
            cores,
            ports: Vec::new(),
        };
        (row.free().covers(Resources::of(&allocated)) && allocated.cores.len() == released.cores as usize)
            .then_some(allocated)
    }
}
