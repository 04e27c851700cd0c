//! Measures allocations' folders for those who ask, and keeps any number of them from costing much.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use drover_model::AllocId;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::measure;
use crate::blocking::unqueued;

/// A measurement is reused for this many times as long as it took. So a small folder's figure is always fresh.
const REUSE_FACTOR: u32 = 20;
const WALKS_MAX: usize = 2;

#[derive(Clone, Copy)]
struct Measurement {
    bytes: u64,
    expires: Instant,
}

type Slot = Arc<tokio::sync::Mutex<Option<Measurement>>>;

pub(crate) struct Meter {
    slots: Mutex<HashMap<AllocId, Slot>>,
    walks: Semaphore,
}

impl Default for Meter {
    fn default() -> Self {
        Self { slots: Mutex::default(), walks: Semaphore::new(WALKS_MAX) }
    }
}

impl Meter {
    /// The bytes in an allocation's folder. Callers that ask at once share one walk.
    pub(crate) async fn bytes(&self, id: AllocId, root: PathBuf) -> u64 {
        let slot = self.slot(id);
        let mut latest = slot.lock().await;
        if let Some(fresh) = latest.filter(|latest| Instant::now() < latest.expires) {
            return fresh.bytes;
        }
        let _permit = self.walks.acquire().await;
        let began = Instant::now();
        let bytes = unqueued(move || measure(&root)).await.bytes;
        *latest = Some(Measurement { bytes, expires: Instant::now() + began.elapsed() * REUSE_FACTOR });
        bytes
    }

    /// Also drops the slots that are idle and expired, so that collected allocations leave none.
    fn slot(&self, id: AllocId) -> Slot {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let is_fresh = |slot: &Slot| slot.try_lock().is_ok_and(|it| it.is_some_and(|it| Instant::now() < it.expires));
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_fresh(slot));
        slots.entry(id).or_default().clone()
    }
}
