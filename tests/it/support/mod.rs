//! What the tests share. Nearly all start a [`Cluster`] of [`Agent`]s, run a command for its [`Output`], and poll with
//! [`until`]. `jobspec` writes job files and `jobs` runs them; each other module wraps one outside program or protocol.

pub(crate) mod acl;
mod agent;
pub(crate) mod artifacts;
pub(crate) mod browser;
mod cluster;
mod command;
pub(crate) mod consul;
pub(crate) mod daemon;
pub(crate) mod docker;
mod fleet;
pub(crate) mod http;
pub(crate) mod jobs;
pub(crate) mod jobspec;
pub(crate) mod lan;
pub(crate) mod secrets;
mod settings;
pub(crate) mod systemd;
mod wait;

pub(crate) use agent::Agent;
pub(crate) use cluster::{Cluster, single_with, single_with_shop};
pub(crate) use command::{DROVER, Output, drover};
pub(crate) use settings::{CLUSTER_KEY, NO_ACL, RAW_EXEC_ONLY, client_block, fresh_ip, server_block};
pub(crate) use wait::{until, until_some};
