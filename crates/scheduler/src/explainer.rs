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
use crate::{Preview, Quarantine, SchedulerPanic, explain, preview};

/// Answers `why`, `job plan` and similar questions. The first answer scans the cluster; the index is kept, so later
/// answers cost only as much as has changed.
#[derive(Default)]
pub struct Explainer {
    index: SnapshotIndex,
    quarantine: Arc<Quarantine>,
}

impl Explainer {
    /// Sets the jobs that the leader has set aside, for `why` to show. They are not part of any snapshot.
    pub fn set_quarantine(&mut self, quarantine: Arc<Quarantine>) {
        self.quarantine = quarantine;
    }
    /// Why `job` runs where it does, or does not run. With `node`, only allocations there are listed, and that node is
    /// checked against the job's rules.
    pub fn explain(&mut self, state: &State, job: &JobKey, node: Option<NodeId>, now: Timestamp) -> Why {
        let quarantine = &self.quarantine;
        let why = contain(&mut self.index, |index| explain::why(index, quarantine, state, job, node, now));
        why.unwrap_or_else(|_| explain::why_after_panic(quarantine, state, job, now))
    }

    /// The allocations that the drain of `node` is waiting for, sorted by name.
    pub fn drain_waits(&mut self, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
        explain::drain_waits(&mut self.index, state, node, now)
    }

    /// Checks that the allocations which have claimed a volume could run on the node that `order` moves it to.
    pub fn check_move(&mut self, state: &State, order: MoveOrder, now: Timestamp) -> Result<(), Unfit> {
        volume_moves::check_target(state, self.index.of(state), order, now)
    }

    /// The allocations that would newly break a rule if their node's description became `info`.
    pub fn displaced(&mut self, state: &State, info: &NodeInfo) -> Vec<Displaced> {
        explain::displaced(&mut self.index, state, info)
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
        let preview =
            contain(&mut self.index, |index| preview::preview(index, state, job, source.clone(), redeploy, now));
        preview.unwrap_or_else(|_| Err(Rejection::SchedulerFault(job.key())))
    }

    /// Brings the index, if there is one, up to `state`, so that it keeps no older snapshot alive.
    pub fn follow(&mut self, state: &State) {
        self.index.follow(state);
    }
}

/// Answers a question, and discards the index after a panic. The question is tried once more on a new index, in case
/// the old one was the cause.
fn contain<T>(index: &mut SnapshotIndex, question: impl Fn(&mut SnapshotIndex) -> T) -> Result<T, SchedulerPanic> {
    let mut attempt = || SchedulerPanic::catch(|| question(index)).inspect_err(|_| *index = SnapshotIndex::default());
    attempt().or_else(|_| attempt())
}
