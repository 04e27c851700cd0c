//! Blocking queries: readers that wait for the state to meet a condition.
//!
//! One task tests all conditions after a change. Waking a task for each would put thousands ahead of the next write.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use drover_state::State;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

/// How many conditions are tested under one hold of the lock. Starting or ending a wait blocks a runtime thread on it.
const TRIED_AT_ONCE: usize = 16;

pub(crate) type Condition = Box<dyn FnMut(&Arc<State>) -> bool + Send>;

pub(crate) struct Waiters {
    states: watch::Receiver<Arc<State>>,
    serial: AtomicU64,
    waiting: Mutex<BTreeMap<u64, Waiter>>,
}

struct Waiter {
    condition: Condition,
    /// Dropping it ends the wait.
    _waker: oneshot::Sender<Infallible>,
}

/// Removes a waiter however its wait ends.
struct WaiterGuard<'a>(&'a Waiters, u64);

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().remove(&self.1);
    }
}

impl Waiters {
    pub(crate) fn new(states: watch::Receiver<Arc<State>>) -> Self {
        Self { states, serial: AtomicU64::new(0), waiting: Mutex::default() }
    }

    pub(crate) async fn until(&self, mut condition: Condition) {
        let (waker, woken) = oneshot::channel();
        let guard = WaiterGuard(self, self.serial.fetch_add(1, Ordering::Relaxed));
        {
            // Test under the lock, so that no change is missed between this test and the next round.
            let mut waiting = self.waiting.lock();
            if condition(&self.latest()) {
                return;
            }
            waiting.insert(guard.1, Waiter { condition, _waker: waker });
        }
        let Err(_) = woken.await;
    }

    pub(crate) async fn run(&self) -> Infallible {
        let mut states = self.states.clone();
        while states.changed().await.is_ok() {
            let mut from = 0;
            while let Some(next) = self.try_some(from) {
                from = next;
                tokio::task::yield_now().await;
            }
        }
        std::future::pending().await
    }

    /// Tests the next few conditions from `from`, and returns where to continue if there are more.
    fn try_some(&self, from: u64) -> Option<u64> {
        let mut waiting = self.waiting.lock();
        let state = self.latest();
        let next = waiting.range(from..).nth(TRIED_AT_ONCE).map(|(&serial, _)| serial);
        // A condition that panics ends only its own wait.
        let condition = |_: &u64, waiter: &mut Waiter| {
            catch_unwind(AssertUnwindSafe(|| (waiter.condition)(&state))).unwrap_or(true)
        };
        waiting.extract_if(from..next.unwrap_or(u64::MAX), condition).for_each(drop);
        next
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
            for _ in 0..10 {
                assert!((&mut rounds).now_or_never().is_none());
            }
        };
        let from = |index| waiters.until(Box::new(move |state| state.index() >= Index(index))).boxed();
        let faulty = waiters.until(Box::new(|state| state.index() > Index(0) && panic!("a bug"))).boxed();
        let mut waits: Vec<_> = (0..100).map(|serial| from(serial % 4)).chain([faulty]).collect();
        let mut left = || {
            waits.retain_mut(|wait| wait.now_or_never().is_none());
            waits.len()
        };
        assert_eq!(left(), 76);
        reach(1);
        assert_eq!(left(), 50);
        reach(2);
        assert_eq!(left(), 25);
        drop(waits);
        assert!(waiters.waiting.lock().is_empty());
    }
}
