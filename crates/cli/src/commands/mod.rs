//! A module for each command, or group of commands.

pub(crate) mod acl;
pub(crate) mod alloc;
pub(crate) mod deployment;
pub(crate) mod eval;
pub(crate) mod events;
pub(crate) mod fmt;
pub(crate) mod job;
pub(crate) mod manual;
pub(crate) mod monitor;
pub(crate) mod namespace;
pub(crate) mod node;
pub(crate) mod operator;
pub(crate) mod scaling;
pub(crate) mod server;
pub(crate) mod service;
pub(crate) mod status;
pub(crate) mod top;
pub(crate) mod ui;
pub(crate) mod var;
pub(crate) mod volume;
pub(crate) mod why;
