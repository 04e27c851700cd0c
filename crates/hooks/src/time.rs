//! Jitter and waits. The node's randomness is passed in, so that a simulation can replay it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

/// A source of jitter, shared by its clones. It is not fit for secrets.
#[derive(Clone)]
pub struct Random(Arc<Mutex<fastrand::Rng>>);

impl Random {
    pub fn with_seed(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))))
    }

    /// A number from 0 up to 1.
    pub fn fraction(&self) -> f64 {
        self.0.lock().f64()
    }
}

/// Waits that double after each failure.
pub struct Backoff {
    max: Duration,
    failures: u32,
    random: Random,
}

impl Backoff {
    /// The first wait.
    pub const MIN: Duration = Duration::from_millis(250);

    pub fn new(max: Duration, random: &Random) -> Self {
        Self { max, failures: 0, random: random.clone() }
    }

    /// How many waits there have been since the last reset.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Counts a failure. The wait is up to a quarter shorter, so that tasks which failed together retry apart.
    pub fn next_wait(&mut self) -> Duration {
        let length = Self::MIN.saturating_mul(2_u32.saturating_pow(self.failures)).min(self.max);
        self.failures = self.failures.saturating_add(1);
        length.mul_f64(0.75 + self.random.fraction() / 4.0)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_wait()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_their_limit_and_the_same_seed_gives_the_same_ones() {
        let waits = || {
            let mut backoff = Backoff::new(Duration::from_secs(1), &Random::with_seed(7));
            [(); 4].map(|()| backoff.next_wait().as_millis())
        };
        for (wait, full) in waits().into_iter().zip([250, 500, 1000, 1000]) {
            assert!((full * 3 / 4..=full).contains(&wait), "{wait} for {full}");
        }
        assert_eq!(waits(), waits());
    }
}
