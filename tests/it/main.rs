//! drover as its users meet it: real agents, the real command line, and HTTP.

#![expect(clippy::unwrap_used, reason = "in a test, a panic is the way to fail")]

mod api;
mod cli;
mod cluster;
mod compat;
mod drivers;
mod limits;
mod node;
mod parsers;
mod project;
mod scheduling;
mod secrets;
mod services;
mod support;
mod tasks;
mod templates;
mod ui;
mod volumes;
