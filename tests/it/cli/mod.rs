//! The command line.

mod client;
mod commands;
mod connection;
mod doctor;
mod files;
mod import;
mod job;
mod var_lock;
