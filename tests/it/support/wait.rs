//! Polling for a condition, with one timeout for all tests.

use std::time::{Duration, Instant};

pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

/// The first answer that `probe` returns, or a panic that names what was awaited.
#[track_caller]
pub(crate) fn until_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(answer) = probe() {
            return answer;
        }
        assert!(began.elapsed() < TIMEOUT, "not within {TIMEOUT:?}: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_some(what, || holds().then_some(()));
}
