//! Questions about a snapshot, for a reader that is not the leader's planner.

use std::sync::Arc;

use drover_model::node::NodeInfo;
use drover_model::plan::MoveOrder;
use drover_model::reason::{Displaced, DrainWait, Why};
use drover_model::version::Submission;
use drover_model::{Job, JobKey, NodeId, Timestamp};
use drover_state::{Change, Rejection, State};

use crate::cluster::Cluster;
use crate::volume_moves::{self, Unfit};
use crate::{Preview, explain, preview};

/// Its first answer scans the cluster. It keeps the index, so a later one costs as much as has changed since.
#[derive(Default)]
pub struct Explainer(Option<Indexed>);

struct Indexed {
    state: State,
    cluster: Cluster,
}

impl Explainer {
    /// Why `job` runs where it does, or does not. With a `node`, only its copies are listed, and it is judged too.
    pub fn explain(&mut self, state: &State, job: &JobKey, node: Option<NodeId>, now: Timestamp) -> Why {
        explain::why(self, state, job, node, now)
    }

    /// Each allocation that keeps the drain of `node` from its end, by name.
    pub fn drain_waits(&mut self, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
        explain::drain_waits(self, state, node, now)
    }

    /// Whether the work that owns a volume could run on the node that `order` takes it to.
    pub fn check_move(&mut self, state: &State, order: MoveOrder, now: Timestamp) -> Result<(), Unfit> {
        volume_moves::check_target(state, self.index(state), order, now)
    }

    /// The running copies that would break a rule, which they do not break now, if their node described itself so.
    pub fn displaced(&mut self, state: &State, info: &NodeInfo) -> Vec<Displaced> {
        explain::displaced(self, state, info)
    }

    /// What submitting `job` would come to. It fails as that would. `source` gives the reasons their lines.
    pub fn preview(
        &mut self,
        state: &State,
        job: &Arc<Job>,
        source: Option<Arc<Submission>>,
        redeploy: bool,
        now: Timestamp,
    ) -> Result<Preview, Rejection> {
        preview::preview(self, state, job, source, redeploy, now)
    }

    /// Moves its index, if it has one, to `state`, which may also be an earlier one or a trial.
    pub fn follow(&mut self, state: &State) {
        let Some(Indexed { state: old, mut cluster }) = self.0.take() else { return };
        let changes = state.changes_since(&old);
        // Nodes seldom come or go, and their work would have to be taken in the order in which it happened.
        if changes.iter().any(|it| matches!(it, Change::Node { before: None, .. } | Change::Node { after: None, .. })) {
            return;
        }
        // All room is given back before any is taken, since a port may have passed from one allocation to another.
        for change in &changes {
            if let Change::Alloc { before: Some(before), .. } = change {
                cluster.unbook(&old, before);
            }
        }
        for change in &changes {
            match change {
                Change::Alloc { after, .. } => after.iter().for_each(|after| cluster.book(state, after)),
                other => cluster.observe(state, other),
            }
        }
        cluster.observe(state, &Change::SchedulerConfig);
        self.0 = Some(Indexed { state: state.clone(), cluster });
    }

    /// The index of `state`. Whoever borrows it leaves it as it was.
    pub(crate) fn index(&mut self, state: &State) -> &mut Cluster {
        self.follow(state);
        &mut self.0.get_or_insert_with(|| Indexed { state: state.clone(), cluster: Cluster::new(state) }).cluster
    }
}
