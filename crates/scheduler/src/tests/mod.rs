//! The scheduler and the state together, driven as a leader drives them. A checker judges every plan.

mod batch;
mod checker;
mod edits;
mod faults;
mod fixtures;
mod hints;
mod parking;
mod placing;
mod random;
mod reasons;
mod rolling;
mod waiting;
mod world;
