//! Commands applied to drover's indexed cluster state.
//!
//! Applying is deterministic: ids and times arrive with the command. A [`State`] is made of persistent maps, so a clone
//! is a cheap snapshot that never blocks the writer.
//!
//! - `command` lists the commands. Each table has a module that reads and writes it: `jobs` (with `tags` and
//!   `scaling`), `allocs`, `evals`, `deployments`, `batch`, `nodes` (with `drains`), `services`, `volumes`,
//!   `variables`, `access`, `sessions` and `trust`.
//! - `plans` checks and applies the scheduler's plans, `admission` finds the job that a command would store, and
//!   `garbage` removes finished records.
//! - `events` and `diff` report what has changed. `multi_index` is the tables' secondary index.
//! - `invariants` checks plans before they are logged, and reports what a logged command breaks.

mod access;
mod admission;
mod allocs;
mod batch;
mod command;
mod deployments;
mod diff;
mod drains;
mod evals;
mod events;
mod garbage;
mod invariants;
mod jobs;
mod multi_index;
mod nodes;
mod plans;
mod prefetches;
mod scaling;
mod services;
mod sessions;
mod tags;
#[cfg(test)]
mod tests;
mod trust;
mod variables;
mod volumes;

use std::sync::Arc;

use drover_model::plan::SchedulerConfig;
use drover_model::{Index, Stamp, Timestamp};
use serde::{Deserialize, Serialize};

pub use access::{AccessCommand, AccessRejection, Stamped};
pub use admission::NewVersion;
pub use batch::{DispatchedRun, LaunchCommand, LaunchRejection};
pub use command::{Change, Command, Rejection};
pub use deployments::{DeploymentAction, DeploymentCommand, DeploymentRejection, Resubmission};
pub use drains::{DrainAction, DrainCommand};
pub use drover_model::launch::Outcome;
pub use events::{Event, EventKind, EventSubject};
pub use garbage::{Garbage, Retention};
pub use invariants::{BadPlan, Violation};
pub use jobs::{Counts, JobRecord, JobStatus};
pub use prefetches::PrefetchReport;
pub use scaling::{Scalable, ScaleCommand};
pub use services::Instance;
pub use sessions::{Session, SessionCommand, SessionKind};
pub use tags::TagCommand;
pub use trust::TrustCommand;
pub use variables::{VariableCommand, VariableRejection};
pub use volumes::{Fence, TargetFault, Transfer, Unmovable, VolumeCommand, VolumeRejection};

/// Everything that the servers replicate.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    latest: Stamp,
    restored: Index,
    jobs: jobs::Jobs,
    allocs: allocs::Allocs,
    evals: evals::Evals,
    #[serde(default, skip_serializing_if = "batch::Batch::is_unused")]
    batch: batch::Batch,
    #[serde(default, skip_serializing_if = "deployments::Deployments::is_unused")]
    deployments: deployments::Deployments,
    nodes: nodes::Nodes,
    #[serde(default)]
    services: services::Services,
    #[serde(default)]
    scalings: scaling::Scalings,
    trust: trust::Trust,
    access: access::Access,
    #[serde(rename = "passes", default)]
    sessions: sessions::Sessions,
    #[serde(default)]
    variables: variables::Variables,
    #[serde(default, skip_serializing_if = "volumes::Volumes::is_unused")]
    volumes: volumes::Volumes,
    scheduler: SchedulerConfig,
    scheduler_modified: Index,
}

/// A kind of record, for readers that wait until any of that kind changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Jobs,
    Allocs,
    Evals,
    Deployments,
    Nodes,
    Pools,
    Services,
    ScalingPolicies,
    SchedulerConfig,
    Namespaces,
    Variables,
    /// Volumes, claims and moves.
    Volumes,
    /// ACL policies, roles and tokens, and browser sessions.
    Access,
}

impl State {
    /// The index of the latest command.
    pub fn index(&self) -> Index {
        self.latest.index
    }

    /// The index at which a backup was last restored, which may have changed anything.
    pub fn restored(&self) -> Index {
        self.restored
    }

    /// The index of the latest command that added to, changed or removed from `table`.
    pub fn modified(&self, table: Table) -> Index {
        self.restored.max(match table {
            Table::Jobs => self.jobs.modified,
            Table::Allocs => self.allocs.modified,
            Table::Evals => self.evals.modified,
            Table::Deployments => self.deployments.modified,
            Table::Nodes => self.nodes.modified,
            Table::Pools => self.nodes.pools_modified,
            Table::Services => self.services.modified,
            Table::ScalingPolicies => self.scalings.modified,
            Table::SchedulerConfig => self.scheduler_modified,
            Table::Namespaces => self.access.namespaces_modified,
            Table::Variables => self.variables.modified,
            Table::Volumes => self.volumes.modified,
            Table::Access => self.access.modified.max(self.sessions.modified),
        })
    }

    pub fn scheduler_config(&self) -> &SchedulerConfig {
        &self.scheduler
    }

    /// Turns this state, from a backup, into the successor of one that had reached `latest`. Indexes never go back.
    pub fn succeeding(mut self, latest: Index, at: Timestamp) -> Self {
        let index = latest.max(self.index()).next();
        self.latest = Stamp { index, at };
        self.restored = index;
        self
    }

    /// Applies `command` as of the time `at`, and returns what changed, in order. A rejected command changes nothing.
    pub fn apply(&mut self, at: Timestamp, command: &Command) -> Result<Vec<Change>, Rejection> {
        self.apply_with_events(at, command, &mut Vec::new())
    }

    /// Like [`Self::apply`], and appends the command's events to `out`.
    pub fn apply_with_events(
        &mut self,
        at: Timestamp,
        command: &Command,
        out: &mut Vec<Event>,
    ) -> Result<Vec<Change>, Rejection> {
        if command.format() > self.format() {
            return Err(Rejection::TooNew(command.format()));
        }
        let now = Stamp { index: self.index().next(), at };
        let mut txn = Txn::new(self, now);
        txn.run(command)?;
        txn.update_batch_outcomes();
        txn.flush_events(out);
        let changes = txn.changes;
        self.latest = now;
        Ok(changes)
    }
}

/// The application of one command. Each method that can reject does so before it changes anything.
struct Txn<'a> {
    state: &'a mut State,
    now: Stamp,
    changes: Vec<Change>,
    event_buffer: events::EventBuffer,
    author: Option<Arc<str>>,
}

impl<'a> Txn<'a> {
    fn new(state: &'a mut State, now: Stamp) -> Self {
        Self { state, now, changes: Vec::new(), event_buffer: Default::default(), author: None }
    }

    fn run(&mut self, command: &Command) -> Result<(), Rejection> {
        match command {
            Command::RegisterJob { job, source, expected, eval } => self.register_job(job, source, *expected, *eval)?,
            Command::StoreJob { job, source, expected, eval } => self.store_job(job, source, *expected, *eval)?,
            Command::StopJob { job, purge, skip_delays, eval } => self.stop_job(job, *purge, *skip_delays, *eval)?,
            Command::StopAlloc { alloc, skip_delays, eval } => {
                self.stop_alloc_on_request(*alloc, *skip_delays, *eval)?
            }
            Command::EvaluateJob { job, force_reschedule, eval } => self.evaluate(job, *force_reschedule, *eval)?,
            Command::ScaleJob(command) => self.scale(command)?,
            Command::TagVersion(command) => self.tag(command)?,
            Command::Launch(command) => self.launch(command)?,
            Command::Plan(plan) => self.apply_plan(plan)?,
            Command::Prefetched(report) => self.report_prefetch(report),
            Command::Reports(reports) => {
                for report in reports {
                    self.report(report);
                }
            }
            Command::NodesUp(nodes) => {
                for info in nodes {
                    self.node_up(info);
                }
            }
            Command::NodesDown(nodes) => {
                for &node in nodes {
                    self.node_down(node);
                }
            }
            Command::SetEligibility { node, eligible } => self.set_eligibility(*node, *eligible)?,
            Command::Drain(command) => self.drain(command)?,
            Command::PurgeNode(node) => self.purge_node(*node)?,
            Command::PutPool(pool) => self.put_pool(pool)?,
            Command::DeletePool(name) => self.delete_pool(name)?,
            Command::SetSchedulerConfig { config, expected } => self.set_scheduler_config(config, *expected)?,
            Command::DeleteInstance { namespace, name, id } => self.delete_instance(namespace, name, id)?,
            Command::Collect(garbage) => self.collect(garbage),
            Command::By { author, command } => {
                self.author = Some(author.clone());
                self.run(command)?
            }
            Command::Deployment(command) => self.deployment(command)?,
            Command::Trust(command) => self.trust(command)?,
            Command::Variables(command) => self.variables(command)?,
            Command::Access(command) => self.access(command)?,
            Command::Volume(command) => self.volume(command)?,
            Command::Session(command) => self.session(command)?,
        }
        Ok(())
    }

    fn set_scheduler_config(&mut self, config: &SchedulerConfig, expected: Option<Index>) -> Result<(), Rejection> {
        Rejection::unless_index(expected, self.state.scheduler_modified)?;
        self.state.scheduler = config.clone();
        self.state.scheduler_modified = self.now.index;
        self.changes.push(Change::SchedulerConfig);
        Ok(())
    }
}
