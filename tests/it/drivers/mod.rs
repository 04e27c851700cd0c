//! The task drivers other than `raw_exec`, which the other tests use, and the settings that turn drivers off.

mod docker;
mod exec;
mod settings;
mod units;
