//! The store's end of a watch.

use std::sync::Arc;
use std::time::Duration;

use drover_model::input::InputAnswer;
use tokio::sync::watch;

use crate::time::{Backoff, Random};

pub(super) const RETRY_MAX: Duration = Duration::from_secs(8);
/// A store that has answered before may fail this often in a row unreported, as it does during an election.
const FAILURES_UNREPORTED: u32 = 3;

pub(super) struct Publisher {
    answer: watch::Sender<Option<Arc<InputAnswer>>>,
    backoff: Backoff,
}

impl Publisher {
    pub(super) fn new(random: &Random) -> (Self, watch::Receiver<Option<Arc<InputAnswer>>>) {
        let (answer, receiver) = watch::channel(None);
        (Self { answer, backoff: Backoff::new(RETRY_MAX, random) }, receiver)
    }

    pub(super) fn publish(&mut self, answer: impl Into<Arc<InputAnswer>>) {
        self.backoff.reset();
        self.send(answer.into());
    }

    /// Publishes a failure unless it may be a brief one, and waits for longer each time.
    pub(super) async fn fail(&mut self, answer: impl Into<Arc<InputAnswer>>) {
        if self.backoff.failures() >= FAILURES_UNREPORTED || self.answer.borrow().is_none() {
            self.send(answer.into());
        }
        self.backoff.wait().await;
    }

    fn send(&self, answer: Arc<InputAnswer>) {
        self.answer.send_if_modified(|current| {
            let has_changed = current.as_ref() != Some(&answer);
            if has_changed {
                *current = Some(answer);
            }
            has_changed
        });
    }
}
