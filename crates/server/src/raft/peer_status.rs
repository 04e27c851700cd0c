//! What one server has lately found out about the others. None of it is agreed on, or stored.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use drover_model::ServerId;

use crate::lock;

#[derive(Clone, Default)]
pub(crate) struct PeerStatuses(Arc<Mutex<BTreeMap<ServerId, PeerStatus>>>);

#[derive(Default)]
struct PeerStatus {
    /// Whether it answered when last asked. Only a leader asks often.
    answered: Option<bool>,
    disk_full: bool,
    /// The address that the membership gives for it, and the one at which it really is.
    moved: Option<(String, String)>,
}

impl PeerStatuses {
    fn with<T>(&self, id: ServerId, work: impl FnOnce(&mut PeerStatus) -> T) -> T {
        work(lock(&self.0).entry(id).or_default())
    }

    pub(crate) fn is_answering(&self, id: ServerId) -> bool {
        self.with(id, |status| status.answered == Some(true))
    }

    /// Returns what was known before.
    pub(super) fn note_answer(&self, id: ServerId, answered: bool) -> Option<bool> {
        self.with(id, |status| status.answered.replace(answered))
    }

    pub(crate) fn disk_is_full(&self, id: ServerId) -> bool {
        self.with(id, |status| status.disk_full)
    }

    pub(super) fn note_disk(&self, id: ServerId, full: bool) {
        self.with(id, |status| status.disk_full = full);
    }

    /// Lets servers that have all moved elect a leader, which alone can put the membership right.
    pub(super) fn note_move(&self, id: ServerId, listed: &str, real: &str) {
        self.with(id, |status| status.moved = (listed != real).then(|| (listed.to_owned(), real.to_owned())));
    }

    /// Where to dial a member that is listed at `listed`.
    pub(super) fn address(&self, id: ServerId, listed: &str) -> String {
        let moved = self.with(id, |status| status.moved.clone());
        moved.filter(|(from, _)| from == listed).map_or_else(|| listed.to_owned(), |(_, to)| to)
    }
}
