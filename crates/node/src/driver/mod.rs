//! The boundary between a task's lifecycle and whatever runs it.

mod command;
mod docker;
mod isolated;
mod java;
mod raw_exec;
mod setup;
mod units;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use drover_model::event::TaskEventKind;
use drover_model::job::interpolate::Scope;
use drover_model::job::{DOCKER, EXEC, JAVA, RAW_EXEC, Signal};
use drover_model::node::{DriverHealth, NodeInfo};
use drover_model::privilege::Privilege;
use drover_supervisor::{JournalError, Supervisor};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, Stream};
use tokio::sync::watch;

use crate::Config;
use crate::lifecycle::TaskStatus;
pub(crate) use command::{Exec, Remote, Running, Wires};
pub use docker::helper_main as docker_helper;
pub(crate) use setup::Setup;
pub(crate) use units::Units;
pub(crate) use usage::Usage;

/// How much of the machine a driver's tasks see.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Isolation {
    None,
    /// A root of their own, with their folders at `/alloc`, `/local` and `/secrets`, and none of the agent's variables.
    Root,
    /// The same, and their users are not the machine's.
    Image,
}

/// What a driver adds to its node's description.
#[derive(Debug, Clone, Default)]
pub(crate) struct Offer {
    /// Without `driver.NAME.` before them.
    pub attributes: Vec<(&'static str, String)>,
    pub permits: BTreeSet<Privilege>,
}

/// Runs tasks, each known by a key and its attempts by number. A driver's tasks outlive the agent, and it makes each
/// attempt at most once, however often it is asked.
pub(crate) trait Driver: Send + Sync {
    /// Its health now, and whenever that changes.
    fn health(&self) -> BoxStream<'static, DriverHealth>;

    /// It is asked for again whenever `health` speaks.
    fn offer(&self) -> Offer {
        Offer::default()
    }

    fn isolation(&self) -> Isolation {
        Isolation::None
    }

    /// Fills in and checks the task's config, and may block. Nothing starts until the returned future is polled.
    fn plan(
        &self,
        setup: &Setup,
        scope: &mut Scope<'_>,
        attempt: u64,
    ) -> Result<BoxFuture<'static, TaskStatus>, TaskEventKind>;

    /// What it knows of a task now, and whenever that changes.
    fn follow(&self, key: String) -> BoxStream<'static, Option<TaskStatus>>;

    /// Events for a task that come between its sightings.
    fn news(&self, _key: String) -> BoxStream<'static, TaskEventKind> {
        Box::pin(stream::empty())
    }

    /// Gives up a start that is taking its time. The start still ends with a sighting, which may be that it runs.
    fn abandon(&self, _key: &str) {}

    fn signal(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()>;

    /// Asks the task to end, with its kill signal.
    fn stop(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.signal(key, attempt, signal)
    }

    /// `None` unless it is running.
    fn usage(&self, _key: String) -> BoxFuture<'static, Option<Usage>> {
        Box::pin(async { None })
    }

    /// The address that a running task has in a network of the driver's own.
    fn address(&self, _key: &str) -> Option<IpAddr> {
        None
    }

    /// Resolves when no process of the task is left.
    fn kill(&self, key: String) -> BoxFuture<'static, ()>;

    /// A command that runs inside the task, in a session of its own.
    fn exec(&self, setup: Setup, words: Vec<String>) -> BoxFuture<'static, Result<Exec, String>>;

    /// Every task that it has a record of.
    fn keys(&self) -> BoxFuture<'static, Vec<String>>;

    /// Kills the task and drops its record.
    fn forget(&self, key: String) -> BoxFuture<'static, ()>;
}

pub(crate) type Drivers = BTreeMap<&'static str, Arc<dyn Driver>>;

/// A driver that is switched off is here too, to stop what it started before.
pub(crate) fn all(supervisor: Supervisor, config: &Config, node: &NodeInfo) -> Result<Drivers, JournalError> {
    let (rules, mut all) = (&config.tasks, Drivers::new());
    all.insert(
        DOCKER,
        Arc::new(docker::Docker::new(rules.docker.as_ref(), supervisor.clone(), &config.state_dir, node)?),
    );
    all.insert(EXEC, Arc::new(isolated::Isolated::exec(supervisor.clone(), config)));
    all.insert(JAVA, Arc::new(isolated::Isolated::java(supervisor.clone(), config)));
    all.insert(RAW_EXEC, Arc::new(raw_exec::RawExec { supervisor, settings: rules.raw_exec.clone() }));
    Ok(all)
}

/// The current value, and each later one.
fn values<T: Clone + Send + Sync>(mut receiver: watch::Receiver<T>) -> impl Stream<Item = T> {
    receiver.mark_changed();
    stream::unfold(receiver, |mut receiver| async move {
        receiver.changed().await.ok()?;
        let value = receiver.borrow_and_update().clone();
        Some((value, receiver))
    })
}
