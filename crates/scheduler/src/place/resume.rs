//! Finding room again for a parked copy.

use drover_model::alloc::{Alloc, AllocatedResources};

use super::{Placer, Want};
use crate::cluster::Slot;
use crate::demand::Room;

impl Placer<'_, '_, '_> {
    /// Gives a copy its room back where it is. Failing that, one that has not begun is placed anew.
    pub(crate) fn resume(&mut self, want: &Want) -> bool {
        let Some(alloc) = want.incumbent().filter(|_| !self.is_full()) else { return false };
        let Some(slot) = self.draft.cluster.slot(alloc.node) else { return false };
        match self.room_owed(alloc, slot) {
            Some(owed) => {
                self.draft.resume(alloc.id, slot, owed);
                true
            }
            None => alloc.is_wholly_parked() && self.place(want),
        }
    }

    fn room_owed(&self, alloc: &Alloc, slot: Slot) -> Option<AllocatedResources> {
        let (owed, row) = (alloc.parking.released?, self.draft.cluster.row(slot));
        let cores: Vec<_> = row.ledger.free_cores(&row.supply).take(owed.cores as usize).collect();
        let grant =
            AllocatedResources { cpu: owed.cpu, memory: owed.memory, disk: owed.disk, cores, ports: Vec::new() };
        (row.free().holds(Room::of(&grant)) && grant.cores.len() == owed.cores as usize).then_some(grant)
    }
}
