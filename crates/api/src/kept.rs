//! What is costly to work out from the state and cheap to bring up to date, kept for as long as somebody uses it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::load::READS;

/// Longer than an open page stays silent. What is kept holds a snapshot, and with it records that are otherwise gone.
const IDLE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Kept<T>(Arc<Mutex<Option<(T, Instant)>>>);

impl<T: Default + Send + 'static> Kept<T> {
    /// Others wait meanwhile. It may take long, so is not for the runtime's own threads.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Taken out meanwhile, so that a panic leaves nothing half done.
        let (mut value, is_new) = kept.take().map_or_else(|| (T::default(), true), |(value, _)| (value, false));
        let result = work(&mut value);
        *kept = Some((value, Instant::now()));
        if is_new {
            tokio::spawn(self.share().drop_when_idle());
        }
        result
    }

    /// For work with no bound on its time. Others do not wait for it, but start from nothing.
    pub(crate) fn lend<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut value = self.with(std::mem::take);
        let result = work(&mut value);
        drop(self.with(|kept| std::mem::replace(kept, value)));
        result
    }

    fn share(&self) -> Self {
        Self(self.0.clone())
    }

    async fn drop_when_idle(self) {
        loop {
            sleep(IDLE_MAX).await;
            let this = self.share();
            if READS.run(move || Ok(this.drop_if_idle())).await == Ok(true) {
                return;
            }
        }
    }

    /// Whether there is none now.
    fn drop_if_idle(&self) -> bool {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.take_if(|(_, used)| used.elapsed() >= IDLE_MAX);
        kept.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn nobody_waits_for_what_is_lent() {
        let kept = Kept::<u32>::default();
        kept.lend(|value| *value = 7);
        assert_eq!(kept.lend(|value| (*value, kept.lend(|other| *other))), (7, 0));
        assert_eq!(kept.lend(|value| *value), 7);
    }

    #[tokio::test(start_paused = true)]
    async fn it_lasts_while_it_is_used_and_no_longer() {
        let kept = Kept::<u32>::default();
        let count = || kept.with(|uses| std::mem::replace(uses, *uses + 1));
        for uses in 0..4 {
            assert_eq!(count(), uses);
            sleep(IDLE_MAX * 3 / 4).await;
        }
        sleep(IDLE_MAX * 2).await;
        assert_eq!(count(), 0);
    }
}
