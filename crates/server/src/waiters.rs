//! Readers that wait for the state to meet a condition.
//!
//! One task tries all their conditions after a change. Waking a task for each would put thousands ahead of the next write.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use drover_state::State;
use tokio::sync::{oneshot, watch};

use crate::lock;

pub(crate) type Condition = Box<dyn FnMut(&Arc<State>) -> bool + Send>;

pub(crate) struct Waiters {
    states: watch::Receiver<Arc<State>>,
    serial: AtomicU64,
    waiting: Mutex<BTreeMap<u64, Waiter>>,
}

struct Waiter {
    holds: Condition,
    /// Dropping it ends the wait.
    _waker: oneshot::Sender<Infallible>,
}

/// Gives up a waiter's place however its wait ends.
struct Place<'a>(&'a Waiters, u64);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.0.waiting).remove(&self.1);
    }
}

impl Waiters {
    pub(crate) fn new(states: watch::Receiver<Arc<State>>) -> Self {
        Self { states, serial: AtomicU64::new(0), waiting: Mutex::default() }
    }

    pub(crate) async fn until(&self, mut holds: Condition) {
        let (waker, woken) = oneshot::channel();
        let place = Place(self, self.serial.fetch_add(1, Ordering::Relaxed));
        {
            // Tried under the lock, so that no change slips by between this and the next round.
            let mut waiting = lock(&self.waiting);
            if holds(&self.latest()) {
                return;
            }
            waiting.insert(place.1, Waiter { holds, _waker: waker });
        }
        let Err(_) = woken.await;
    }

    pub(crate) async fn run(&self) -> Infallible {
        let mut states = self.states.clone();
        while states.changed().await.is_ok() {
            let (mut waiting, state) = (lock(&self.waiting), self.latest());
            // A condition that panics ends its own wait, and nothing else.
            waiting.retain(|_, waiter| catch_unwind(AssertUnwindSafe(|| !(waiter.holds)(&state))).unwrap_or(false));
        }
        std::future::pending().await
    }

    fn latest(&self) -> Arc<State> {
        self.states.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use drover_model::{Index, Timestamp};
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_wakes_for_its_own_condition_and_one_that_leaves_is_forgotten() {
        let states = watch::Sender::new(Arc::new(State::default()));
        let waiters = Waiters::new(states.subscribe());
        let mut rounds = waiters.run().boxed();
        let mut reach = |index: u64| {
            states.send_replace(Arc::new(State::default().succeeding(Index(index - 1), Timestamp(0))));
            (&mut rounds).now_or_never();
        };
        let from = |index| waiters.until(Box::new(move |state| state.index() >= Index(index))).boxed();
        let faulty = waiters.until(Box::new(|state| state.index() > Index(0) && panic!("a bug"))).boxed();
        let mut waits = vec![from(0), from(1), from(2), from(9), faulty];
        let mut left = || {
            waits.retain_mut(|wait| wait.now_or_never().is_none());
            waits.len()
        };
        assert_eq!(left(), 4);
        reach(1);
        assert_eq!(left(), 2);
        reach(3);
        assert_eq!(left(), 1);
        drop(waits);
        assert!(lock(&waiters.waiting).is_empty());
    }
}
