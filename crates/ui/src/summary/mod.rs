//! Figures about the whole cluster, kept from one page to the next.
//!
//! The summary is brought up to date by comparing snapshots, at a cost that follows the change. So the cluster pays
//! nothing for it while nobody looks, and one scan when somebody starts to.

mod jobs;
mod nodes;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use drover_model::alloc::service::Health;
use drover_model::reason::{DrainWait, Redact, Why};
use drover_model::{Index, JobKey, NodeId, Timestamp, Viewer};
use drover_scheduler::{Explainer, Quarantine};
use drover_state::{Change, State};

pub(crate) use self::nodes::{Group, Member};

/// Counts and sums over all jobs, nodes and services, so that no page has to scan the state.
#[derive(Default)]
pub struct ClusterSummary {
    state: Arc<State>,
    pub(crate) nodes: nodes::Nodes,
    pub(crate) jobs: jobs::Jobs,
    /// Instance counts by namespace and service name, each with the index at which it was counted.
    services: RefCell<HashMap<(String, String), (Index, Instances)>>,
    explainer: RefCell<Explainer>,
}

/// How many instances of a service have each health.
#[derive(Clone, Copy, Default)]
pub(crate) struct Instances([u32; 4]);

impl Instances {
    pub(crate) fn with(self, health: Health) -> u32 {
        self.0[health as usize]
    }

    pub(crate) fn all(self) -> u32 {
        self.0.iter().sum()
    }
}

/// How many services' counts are cached. Past that, the cache is emptied.
const SERVICES_MAX: usize = 10_000;

impl ClusterSummary {
    /// Brings the summary up to date with `state`, which may also be an earlier one.
    pub fn follow(&mut self, state: &Arc<State>) {
        let old = std::mem::replace(&mut self.state, state.clone());
        let changes = state.changes_since(&old);
        self.explainer.get_mut().follow(state);
        self.nodes.follow(state, &changes);
        for change in &changes {
            match change {
                Change::Alloc { before, after } => self.jobs.update_alloc(before.as_deref(), after.as_deref()),
                Change::Job(job) => self.jobs.update_job(state, job),
                _ => {}
            }
        }
    }

    /// Sets the jobs that the leader's scheduler has set aside, which no snapshot holds.
    pub fn set_quarantine(&mut self, quarantine: Arc<Quarantine>) {
        self.explainer.get_mut().set_quarantine(quarantine);
    }

    pub(crate) fn why(&self, job: &JobKey, now: Timestamp, viewer: &dyn Viewer) -> Why {
        self.explainer.borrow_mut().explain(&self.state, job, None, now).redacted(viewer)
    }

    pub(crate) fn drain_waits(&self, node: NodeId, now: Timestamp, viewer: &dyn Viewer) -> Vec<DrainWait> {
        self.explainer.borrow_mut().drain_waits(&self.state, node, now).redacted(viewer)
    }

    pub(crate) fn instances(&self, namespace: &str, name: &str) -> Instances {
        let mut known = self.services.borrow_mut();
        let modified = self.state.service_modified(namespace, name);
        if known.len() >= SERVICES_MAX {
            known.clear();
        }
        let (counted, instances) = known.entry((namespace.into(), name.into())).or_default();
        if *counted != modified {
            *counted = modified;
            *instances = Instances::default();
            for instance in self.state.instances_like(namespace, name) {
                instances.0[instance.registration.health() as usize] += 1;
            }
        }
        *instances
    }
}
