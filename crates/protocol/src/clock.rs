//! The time of day, real or simulated.

use std::time::SystemTime;

use drover_model::Timestamp;
use tokio::time::Instant;

#[derive(Debug, Clone, Copy)]
pub enum Clock {
    System,
    /// Reads `shows` at the instant `at`, and follows the runtime's clock, which a test may pause and advance.
    Simulated {
        shows: Timestamp,
        at: Instant,
    },
}

impl Clock {
    pub fn now(self) -> Timestamp {
        match self {
            Self::System => SystemTime::now().into(),
            Self::Simulated { shows, at } => shows + at.elapsed(),
        }
    }
}
