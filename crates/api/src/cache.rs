//! Keeps a value that is costly to build from the state and cheap to bring up to date, for as long as it is used.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// Longer than an open page stays silent. It is bounded because the value holds a snapshot, and so deleted records.
const IDLE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct IdleCache<T>(Arc<Mutex<Option<Entry<T>>>>);

struct Entry<T> {
    value: T,
    last_used: Instant,
}

impl<T: Default + Send + 'static> IdleCache<T> {
    /// Runs `work` on the value while other users wait. Call it from a worker thread, since it blocks.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut slot = self.0.lock();
        let is_new = slot.is_none();
        // Take the value out, so that a panic in `work` leaves no half-updated one behind.
        let mut value = slot.take().map(|entry| entry.value).unwrap_or_default();
        let result = work(&mut value);
        *slot = Some(Entry { value, last_used: Instant::now() });
        if is_new {
            tokio::spawn(self.share().drop_when_idle());
        }
        result
    }

    /// Like [`Self::with`], for work with no bound on its time: other users do not wait, but start from nothing.
    pub(crate) fn lend<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut value = self.with(std::mem::take);
        let result = work(&mut value);
        drop(self.with(|cached| std::mem::replace(cached, value)));
        result
    }

    fn share(&self) -> Self {
        Self(self.0.clone())
    }

    async fn drop_when_idle(self) {
        loop {
            sleep(IDLE_MAX).await;
            let this = self.share();
            // Both the lock and the drop of a large value may block.
            if tokio::task::spawn_blocking(move || this.drop_if_idle()).await.unwrap_or(true) {
                return;
            }
        }
    }

    /// Returns whether the cache is now empty.
    fn drop_if_idle(&self) -> bool {
        let mut slot = self.0.lock();
        slot.take_if(|entry| entry.last_used.elapsed() >= IDLE_MAX);
        slot.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn nobody_waits_for_what_is_lent() {
        let cache = IdleCache::<u32>::default();
        cache.lend(|value| *value = 7);
        assert_eq!(cache.lend(|value| (*value, cache.lend(|other| *other))), (7, 0));
        assert_eq!(cache.lend(|value| *value), 7);
    }

    #[tokio::test(start_paused = true)]
    async fn a_value_lasts_while_it_is_used_and_no_longer() {
        let cache = IdleCache::<u32>::default();
        let count = || cache.with(|uses| std::mem::replace(uses, *uses + 1));
        for uses in 0..4 {
            assert_eq!(count(), uses);
            sleep(IDLE_MAX * 3 / 4).await;
        }
        sleep(IDLE_MAX * 2).await;
        assert_eq!(count(), 0);
    }
}
