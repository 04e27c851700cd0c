//! Serves connections from other agents. `listener` accepts and authorises them, and hands each to its handler.

mod disk_migration;
pub(crate) mod listener;
mod self_drain;
pub(crate) mod variable_watches;
pub(crate) mod watches;
pub(crate) mod workloads;
