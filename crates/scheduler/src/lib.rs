//! Turns drover's cluster state into plans and reasons.
//!
//! It reads no clock and does no I/O: time and a seed are passed in. The way of one change through it:
//!
//! - `scheduler` hears of the change, keeps `cluster`, the index of nodes, in step, and puts the jobs that it concerns
//!   on the `agenda`. Jobs that are `waiting` are put there only by an opening that could help them.
//! - A `pass` looks at one job. `survey` says what is to become of each copy, `rollout` how many may be
//!   disturbed now, and `place` finds their nodes.
//! - In the same pass, `deployment` judges the copies of a new version, and says how its rollout goes on.
//! - Claims tie a copy to its `data`. For a drain, the pass orders the `volume_moves` that set it free.
//! - What finds none is a `shortage`. It goes on record in the job's `backlog`, with reasons from `explain`.
//! - The job's `recall` says which reports, or what time, bring its next pass.
//!
//! Beside that the `launcher` decides when periodic jobs launch, and when a job that is held back may start. The
//! `explainer` answers `why` and `job plan` from a snapshot, with the same code and an index of its own.

mod affinities;
mod claims;
mod cluster;
mod deployment;
mod explain;
mod explainer;
mod ids;
mod launcher;
mod pass;
mod peers;
mod place;
mod preview;
mod profile;
mod queue;
mod reconcile;
mod resources;
mod rules;
mod scheduler;
#[cfg(test)]
mod tests;
mod unplaced;
mod volume_moves;

pub use claims::{data_not_arrived, data_staying_on};
pub use explain::reported;
pub use explainer::Explainer;
pub use launcher::unmet;
pub use peers::{BesideCycle, admit};
pub use preview::{Preview, Updates};
pub use scheduler::Scheduler;
pub use volume_moves::Unfit;
