//! What this server has recently observed of the others. None of it is replicated or stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::ServerId;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub(crate) struct PeerStatuses(Arc<Mutex<BTreeMap<ServerId, PeerStatus>>>);

#[derive(Default)]
struct PeerStatus {
    /// Whether the peer answered the last request. Only the leader's information is fresh.
    answered: Option<bool>,
    disk_full: bool,
    /// The peer's address in the membership, and the address at which it really is.
    moved: Option<(String, String)>,
}

impl PeerStatuses {
    fn with<T>(&self, id: ServerId, work: impl FnOnce(&mut PeerStatus) -> T) -> T {
        work(self.0.lock().entry(id).or_default())
    }

    pub(crate) fn is_answering(&self, id: ServerId) -> bool {
        self.with(id, |status| status.answered == Some(true))
    }

    /// Records whether the peer answered, and returns the previous value.
    pub(super) fn note_answer(&self, id: ServerId, answered: bool) -> Option<bool> {
        self.with(id, |status| status.answered.replace(answered))
    }

    pub(crate) fn disk_is_full(&self, id: ServerId) -> bool {
        self.with(id, |status| status.disk_full)
    }

    pub(super) fn note_disk(&self, id: ServerId, full: bool) {
        self.with(id, |status| status.disk_full = full);
    }

    /// Records a peer's real address, so that servers which have all moved can elect a leader to correct the
    /// membership.
    pub(super) fn note_move(&self, id: ServerId, listed: &str, real: &str) {
        self.with(id, |status| status.moved = (listed != real).then(|| (listed.to_owned(), real.to_owned())));
    }

    /// Where to dial a member that is listed at `listed`.
    pub(super) fn address(&self, id: ServerId, listed: &str) -> String {
        let moved = self.with(id, |status| status.moved.clone());
        moved.filter(|(from, _)| from == listed).map_or_else(|| listed.to_owned(), |(_, to)| to)
    }
}
