//! Keeps the pages' census for as long as somebody is looking.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use drover_state::State;
use drover_ui::Census;
use tokio::time::{Instant, sleep};

use crate::answer::off_thread;

/// Longer than an open page stays silent. A census holds a snapshot, and with it records that are otherwise gone.
const IDLE_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub(crate) struct KeptCensus(Arc<Mutex<Option<(Census, Instant)>>>);

impl KeptCensus {
    /// It may take long, so is not for the runtime's own threads.
    pub(super) fn with<T>(&self, state: &Arc<State>, read: impl FnOnce(&Census) -> T) -> T {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Taken out meanwhile, so that a panic leaves nothing half counted.
        let (mut census, is_new) = kept.take().map_or_else(|| (Census::default(), true), |(census, _)| (census, false));
        census.follow(state);
        let result = read(&census);
        *kept = Some((census, Instant::now()));
        if is_new {
            tokio::spawn(self.clone().drop_when_idle());
        }
        result
    }

    async fn drop_when_idle(self) {
        loop {
            sleep(IDLE_MAX).await;
            let this = self.clone();
            if off_thread(move || Ok(this.drop_if_idle())).await == Ok(true) {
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
