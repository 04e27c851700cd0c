//! drover as its users meet it: real agents, the real command line, and HTTP.

#![expect(clippy::unwrap_used, reason = "in a test, a panic is the way to fail")]

mod access;
mod api;
mod artifacts;
mod cluster;
mod commands;
mod docker;
mod docker_images;
mod docker_rig;
mod harness;
mod isolation;
mod machines;
mod networks;
mod placement;
mod services;
mod services_peers;
mod tasks;
mod tasks_calls;
mod tasks_stats;
mod tasks_survival;
mod tasks_values;
mod templates;
mod templates_consul;
mod units;
mod units_systemd;
mod variables;
mod vault;
mod volumes;
