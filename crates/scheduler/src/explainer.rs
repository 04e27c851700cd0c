//! Runs the scheduler's code on a snapshot to answer questions, without changing anything.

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

/// Answers `why`, `job plan` and similar questions. The first answer scans the cluster; the index is kept, so later
/// answers cost only as much as has changed.
#[derive(Default)]
pub struct Explainer(SnapshotIndex);

impl Explainer {
    /// Why `job` runs where it does, or does not run. With `node`, only allocations there are listed, and that node is
    /// checked against the job's rules.
    pub fn explain(&mut self, state: &State, job: &JobKey, node: Option<NodeId>, now: Timestamp) -> Why {
        explain::why(&mut self.0, state, job, node, now)
    }

    /// The allocations that the drain of `node` is waiting for, sorted by name.
    pub fn drain_waits(&mut self, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
        explain::drain_waits(&mut self.0, state, node, now)
    }

    /// Checks that the allocations which have claimed a volume could run on the node that `order` moves it to.
    pub fn check_move(&mut self, state: &State, order: MoveOrder, now: Timestamp) -> Result<(), Unfit> {
        volume_moves::check_target(state, self.0.of(state), order, now)
    }

    /// The running allocations that would newly break a rule if their node's description became `info`.
    pub fn displaced(&mut self, state: &State, info: &NodeInfo) -> Vec<Displaced> {
        explain::displaced(&mut self.0, state, info)
    }

    /// What submitting `job` would do. It fails as the submission would. `source` gives the reasons their line numbers.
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
