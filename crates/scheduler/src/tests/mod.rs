//! The scheduler and the state together, driven as a leader drives them. A checker verifies every plan.

mod admission;
mod after;
mod batch;
mod checker;
mod checker_rollouts;
mod deployments;
mod drains;
mod edits;
mod faults;
mod finished;
mod fixtures;
mod hints;
mod launches;
mod parking;
mod placing;
mod prefetches;
mod random;
mod reasons;
mod rolling;
mod volumes;
mod volumes_disks;
mod volumes_moves;
mod volumes_races;
mod waiting;
mod world;
