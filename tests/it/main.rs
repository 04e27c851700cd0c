//! drover as its users meet it: real agents, the real command line, and HTTP.

#![expect(clippy::unwrap_used, reason = "in a test, a panic is the way to fail")]

mod access;
mod api;
mod commands;
mod cluster;
mod harness;
mod machines;
mod placement;
mod tasks;
mod tasks_calls;
mod tasks_survival;
mod tasks_values;
