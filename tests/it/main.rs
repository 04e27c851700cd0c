//! Integration tests: real agents, driven through the command line and HTTP. Each module is one area of the product,
//! and `support` has what they share.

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
