//! The job specification: one declaration for each block, from which everything else is derived.

mod connect;
mod docker;
mod driver;
mod exec;
mod files;
mod gateway;
mod group;
mod job;
mod launch;
mod network;
mod placement;
mod policy;
mod resources;
mod secrets;
mod service;
mod signal;
mod storage;
mod task;
mod unit;

use std::collections::BTreeMap;

pub use self::{
    connect::*, docker::*, driver::*, exec::*, files::*, gateway::*, group::*, job::*, launch::*, network::*,
    placement::*, policy::*, resources::*, secrets::*, service::*, signal::*, storage::*, task::*, unit::*,
};

/// A map of strings, such as `env` and `meta`.
pub type Texts = BTreeMap<String, String>;

/// Settings that belong to a driver or to another program. A nested block is a list of objects, as in Nomad.
pub type Settings = BTreeMap<String, serde_json::Value>;
