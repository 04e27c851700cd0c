//! The task drivers other than `raw_exec`, which the other tests use.

mod docker;
mod exec;
mod units;
