//! Turns drover's cluster state into plans and reasons.
//!
//! The scheduler reads no clock and does no I/O: the time and a seed are passed in. A change goes through these
//! modules:
//!
//! - `scheduler` observes the change, updates `cluster` (the index of nodes and capacity), and puts the affected jobs
//!   on the `queue`. A blocked job is queued only by a change that could unblock it.
//! - `pass` plans one job. `reconcile` decides what should happen to each allocation, and `place` finds nodes within
//!   the limits of `update` and `migrate`.
//! - In the same pass, `deployment` checks the health of a new version and takes the deployment's next step, and
//!   `volume_moves` orders the moves that a drain needs.
//! - `unplaced` records what found no node in the job's backlog, with the reasons.
//!
//! These build on `rules`, `peers` and `affinities` (a group's constraints and preferences), `resources`, `claims`
//! (data that ties an allocation to nodes), `profile` and `ids`.
//!
//! `launcher` launches periodic jobs and releases held ones. `explainer` answers `why` (`explain`) and `job plan`
//! (`preview`) from a snapshot, with the same code and an index of its own. `new_volume` picks the node for a dynamic
//! host volume. `fault` names the job behind a panic.

mod affinities;
mod claims;
mod cluster;
mod deployment;
mod explain;
mod explainer;
mod fault;
mod ids;
mod launcher;
mod new_volume;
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
pub use fault::SchedulerPanic;
pub use launcher::unmet;
pub use new_volume::{NoNodeForVolume, VolumeConstraints};
pub use peers::{BesideCycle, admit};
pub use preview::{Preview, Updates};
pub use queue::Quarantine;
pub use scheduler::Scheduler;
pub use volume_moves::Unfit;
