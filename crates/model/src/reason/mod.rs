//! Why work waits, fails, or runs where it does: typed values, each with its plain text.
//!
//! The texts quote names that users and nodes chose. Those cannot start a line, but are not escaped for a page.
//! Whoever shows a reason first takes out what its reader may not see, with [`Redact`].

mod data;
mod drain;
mod launch;
mod redact;
mod rollout;
mod text;
mod unplaced;
mod why;

pub use data::{Access, DataNote};
pub use drain::{Departure, DrainWait};
pub use launch::{Chain, Lag, Launching, Link, Next, Queued};
pub use redact::Redact;
pub use unplaced::{Condition, Found, Hint, Hurdle, Lack, Miss, NodeRef, Remedy, Requirement, UnknownKey, Unplaced};
pub use why::{CopyWhy, Displaced, Failure, GroupWhy, Obstacle, Outlook, Standing, Stay, Why};
