//! Questions about a snapshot, for a reader that is not the leader's planner.

use std::sync::Arc;

use drover_model::node::NodeInfo;
use drover_model::plan::MoveOrder;
use drover_model::reason::{Displaced, DrainWait, Why};
use drover_model::version::Submission;
use drover_model::{Job, JobKey, NodeId, Timestamp};
use drover_state::{Rejection, State};

use crate::cluster::SnapshotIndex;
use crate::volume_moves::{self, Unfit};
use crate::{Preview, explain, preview};

/// Its first answer scans the cluster. It keeps the index, so a later one costs as much as has changed since.
#[derive(Default)]
pub struct Explainer(SnapshotIndex);

impl Explainer {
    /// Why `job` runs where it does, or does not. With a `node`, only its copies are listed, and it is judged too.
    pub fn explain(&mut self, state: &State, job: &JobKey, node: Option<NodeId>, now: Timestamp) -> Why {
        explain::why(&mut self.0, state, job, node, now)
    }

    /// Each allocation that keeps the drain of `node` from its end, by name.
    pub fn drain_waits(&mut self, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
        explain::drain_waits(&mut self.0, state, node, now)
    }

    /// Whether the work that owns a volume could run on the node that `order` takes it to.
    pub fn check_move(&mut self, state: &State, order: MoveOrder, now: Timestamp) -> Result<(), Unfit> {
        volume_moves::check_target(state, self.0.of(state), order, now)
    }

    /// The running copies that would break a rule, which they do not break now, if their node described itself so.
    pub fn displaced(&mut self, state: &State, info: &NodeInfo) -> Vec<Displaced> {
        explain::displaced(&mut self.0, state, info)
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
        preview::preview(&mut self.0, state, job, source, redeploy, now)
    }

    /// Brings the index, if there is one, up to `state`, so that it keeps no older snapshot alive.
    pub fn follow(&mut self, state: &State) {
        self.0.follow(state);
    }
}
