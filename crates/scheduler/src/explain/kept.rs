//! `why` for a reader that asks again and again.

use drover_model::reason::{DrainWait, Why};
use drover_model::{JobKey, NodeId, Timestamp};
use drover_state::{Change, State};

use crate::cluster::Cluster;

/// Keeps the index that [`explain`](super::explain) builds afresh each time, at the cost of a scan of the cluster.
#[derive(Default)]
pub struct Explainer(Option<Cluster>);

impl Explainer {
    /// `state` is the latest that it has followed.
    pub fn explain(&mut self, state: &State, job: &JobKey, now: Timestamp) -> Why {
        super::explain_with(&mut self.0, state, job, None, now)
    }

    pub fn drain_waits(&mut self, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
        super::drain::waits_with(&mut self.0, state, node, now)
    }

    /// Moves from one snapshot to another. `changes` are from [`State::changes_since`].
    pub fn follow(&mut self, old: &State, new: &State, changes: &[Change]) {
        // Nodes seldom come or go, and their work would have to be taken in the order in which it happened.
        if changes.iter().any(|it| matches!(it, Change::Node { before: None, .. } | Change::Node { after: None, .. })) {
            self.0 = None;
        }
        let Some(cluster) = &mut self.0 else { return };
        // All room is given back before any is taken, since a port may have passed from one allocation to another.
        for change in changes {
            if let Change::Alloc { before: Some(before), .. } = change {
                cluster.unbook(old, before);
            }
        }
        for change in changes {
            match change {
                Change::Alloc { after, .. } => after.iter().for_each(|after| cluster.book(new, after)),
                other => cluster.observe(new, other),
            }
        }
        cluster.observe(new, &Change::SchedulerConfig);
    }
}
