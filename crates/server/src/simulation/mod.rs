//! Whole clusters of real servers and real uplinks, on a simulated network, clock and disk.
//!
//! Each host is a runtime of its own with a paused clock, stepped in turn on one thread. Every choice comes from one
//! seed, so a failure replays exactly.
//!
//! `world`, `network`, `disk` and the `node` modules are the machinery, and `steps` its helpers. `checker` and
//! `data_checker` hold the invariants. `chaos` runs random faults, and `real_nodes` does so with the real
//! node on each machine. The other modules test one subject each.

pub(crate) mod bugs;
mod chaos;
mod checker;
mod data_checker;
mod disk;
mod drains;
mod elections;
mod network;
mod node;
mod node_calls;
mod node_state;
mod real_nodes;
mod rollouts;
mod rotations;
mod scenarios;
mod schedules;
mod steps;
mod units;
mod volumes;
mod workloads;
mod world;
