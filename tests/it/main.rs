//! drover as its users meet it: real agents, the real command line, and HTTP.

#![expect(clippy::unwrap_used, reason = "in a test, a panic is the way to fail")]

mod access;
mod api;
mod artifacts;
mod batch;
mod browser;
mod cluster;
mod commands;
mod docker;
mod docker_images;
mod docker_rig;
mod doctor;
mod drains;
mod files;
mod harness;
mod import;
mod isolation;
mod limits;
mod machines;
mod networks;
mod observing;
mod package;
mod pages;
mod pages_browser;
mod parsers;
mod placement;
mod rollouts;
mod services;
mod services_peers;
mod tasks;
mod tasks_calls;
mod tasks_stats;
mod tasks_survival;
mod tasks_values;
mod templates;
mod templates_consul;
mod tools;
mod units;
mod units_systemd;
mod upgrades;
mod variables;
mod vault;
mod verbs;
mod volumes;
