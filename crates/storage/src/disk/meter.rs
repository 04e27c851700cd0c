//! Measures allocations' directories on request, at a bounded cost however many requests there are.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use drover_fs::blocking_unbounded;
use drover_model::AllocId;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::walk::measure;

/// A measurement is reused for this many times as long as it took. So a small directory's figure is always fresh.
const REUSE_FACTOR: u32 = 20;
const WALKS_MAX: usize = 2;

#[derive(Clone, Copy)]
struct Measurement {
    bytes: u64,
    expires: Instant,
}

impl Measurement {
    fn is_fresh(self) -> bool {
        Instant::now() < self.expires
    }
}

type Slot = Arc<tokio::sync::Mutex<Option<Measurement>>>;

/// A cache of the sizes of allocations' directories.
pub struct DiskMeter {
    slots: Mutex<HashMap<AllocId, Slot>>,
    walks: Semaphore,
}

impl Default for DiskMeter {
    fn default() -> Self {
        Self { slots: Mutex::default(), walks: Semaphore::new(WALKS_MAX) }
    }
}

impl DiskMeter {
    /// The bytes in an allocation's directory. Callers that ask at once share one walk.
    pub async fn bytes(&self, id: AllocId, root: PathBuf) -> u64 {
        let slot = self.slot(id);
        let mut latest = slot.lock().await;
        if let Some(fresh) = latest.filter(|latest| latest.is_fresh()) {
            return fresh.bytes;
        }
        let _permit = self.walks.acquire().await;
        let began = Instant::now();
        let bytes = blocking_unbounded(move || measure(&root)).await.bytes;
        *latest = Some(Measurement { bytes, expires: Instant::now() + began.elapsed() * REUSE_FACTOR });
        bytes
    }

    /// Also drops the slots that are idle and expired, so that collected allocations leave none.
    fn slot(&self, id: AllocId) -> Slot {
        let mut slots = self.slots.lock();
        let is_fresh = |slot: &Slot| slot.try_lock().is_ok_and(|latest| latest.is_some_and(Measurement::is_fresh));
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_fresh(slot));
        slots.entry(id).or_default().clone()
    }
}
