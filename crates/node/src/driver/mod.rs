//! The boundary between a task's lifecycle and whatever runs it.

mod raw_exec;
mod setup;

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_keeper::Keeper;
use drover_model::event::Happening;
use drover_model::job::interpolate::Scope;
use drover_model::job::{RAW_EXEC, Signal};
use drover_model::node::DriverHealth;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use crate::config::TaskRules;
use crate::life::Sighting;
pub(crate) use setup::Setup;

/// Runs tasks, each known by a key and its attempts by number. A driver's tasks outlive the agent, and it makes each
/// attempt at most once, however often it is asked.
pub(crate) trait Driver: Send + Sync {
    /// Its health now, and whenever that changes.
    fn health(&self) -> BoxStream<'static, DriverHealth>;

    /// Fills in and checks the task's config, and may block. Nothing starts until the returned future is polled.
    fn plan(
        &self,
        setup: &Setup,
        scope: &mut Scope<'_>,
        attempt: u64,
    ) -> Result<BoxFuture<'static, Sighting>, Happening>;

    /// What it knows of a task now, and whenever that changes.
    fn follow(&self, key: String) -> BoxStream<'static, Option<Sighting>>;

    fn signal(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()>;

    /// Resolves when no process of the task is left.
    fn kill(&self, key: String) -> BoxFuture<'static, ()>;

    /// A command that runs inside the task, in a session of its own.
    fn exec(&self, setup: Setup, words: Vec<String>) -> BoxFuture<'static, Result<tokio::process::Command, String>>;

    /// Every task that it has a record of.
    fn keys(&self) -> BoxFuture<'static, Vec<String>>;

    /// Kills the task and drops its record.
    fn forget(&self, key: String) -> BoxFuture<'static, ()>;
}

pub(crate) type Drivers = BTreeMap<&'static str, Arc<dyn Driver>>;

/// A driver that is switched off is here too, to stop what it started before.
pub(crate) fn all(keeper: Keeper, rules: &TaskRules) -> Drivers {
    [(RAW_EXEC, Arc::new(raw_exec::RawExec { keeper, settings: rules.raw_exec.clone() }) as Arc<dyn Driver>)].into()
}
