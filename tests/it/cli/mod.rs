//! The command line.

mod commands;
mod doctor;
mod files;
mod import;
mod job;
mod var_lock;
