//! Evaluations: created by writes, and completed by the plan that covers them.

use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::eval::{Eval, EvalStatus, Trigger};
use drover_model::plan::Backlog;
use drover_model::{EvalId, Index, JobKey};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::multi_index::MultiIndex;
use crate::{Change, EventKind, EventSubject, State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(crate) struct Evals {
    by_id: OrdMap<EvalId, Arc<Eval>>,
    by_job: MultiIndex<JobKey, EvalId>,
    pending: MultiIndex<JobKey, EvalId>,
    pub(crate) modified: Index,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    evals: Vec<Arc<Eval>>,
    modified: Index,
}

impl From<Evals> for Stored {
    fn from(table: Evals) -> Self {
        Self { evals: table.by_id.values().cloned().collect(), modified: table.modified }
    }
}

impl From<Stored> for Evals {
    fn from(stored: Stored) -> Self {
        let mut table = Self { modified: stored.modified, ..Self::default() };
        for eval in stored.evals {
            table.insert(eval);
        }
        table
    }
}

impl Evals {
    fn insert(&mut self, eval: Arc<Eval>) {
        self.by_job.insert(&eval.job, eval.id);
        match eval.status {
            EvalStatus::Pending => self.pending.insert(&eval.job, eval.id),
            EvalStatus::Blocked | EvalStatus::Complete => self.pending.remove(&eval.job, eval.id),
        }
        self.by_id.insert(eval.id, eval);
    }
}

impl State {
    pub fn eval(&self, id: EvalId) -> Option<&Arc<Eval>> {
        self.evals.by_id.get(&id)
    }

    /// The evaluations whose ids lie in `ids`, in order of id.
    pub fn evals(&self, ids: impl RangeBounds<EvalId>) -> impl DoubleEndedIterator<Item = &Arc<Eval>> {
        self.evals.by_id.range(ids).map(|(_, eval)| eval)
    }

    pub fn evals_of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Eval>> + use<'_> {
        self.evals.by_job.members(job).filter_map(|id| self.eval(id))
    }

    /// The evaluation to record on allocations that are placed for `job` now.
    pub(crate) fn open_eval_of(&self, job: &JobKey) -> Option<EvalId> {
        let pending = self.evals.pending.members(job).filter_map(|id| self.eval(id));
        pending.max_by_key(|eval| eval.created).map(|eval| eval.id).or(self.job(job)?.backlog.blocked)
    }
}

impl Txn<'_> {
    pub(crate) fn open_eval(&mut self, id: EvalId, job: &JobKey, trigger: Trigger) {
        self.put_eval(self.new_eval(id, job, trigger));
        self.mark_unplanned(job);
        self.changes.push(Change::Job(job.clone()));
    }

    /// Records that `job` is planned except for `backlog`, and completes its pending evaluations.
    pub(crate) fn close_evals(&mut self, job: &JobKey, backlog: &Backlog) {
        self.announce_prefetches(job, backlog);
        let Some(record) = self.touch_job(job) else { return };
        record.unplanned = false;
        let was_blocked = std::mem::replace(&mut record.backlog, backlog.clone()).blocked;

        let pending: Vec<_> = self.state.evals.pending.members(job).collect();
        for id in pending {
            self.edit_eval(id, |eval| {
                eval.status = EvalStatus::Complete;
                eval.unplaced = backlog.unplaced.clone();
                eval.blocked = backlog.blocked;
            });
        }
        if let Some(id) = was_blocked.filter(|&id| backlog.blocked != Some(id)) {
            self.edit_eval(id, |eval| {
                eval.status = EvalStatus::Complete;
                eval.unplaced.clear();
            });
        }
        if let Some(id) = backlog.blocked {
            if self.state.eval(id).is_none() {
                self.put_eval(Eval { status: EvalStatus::Blocked, ..self.new_eval(id, job, Trigger::QueuedAllocs) });
            }
            self.edit_eval(id, |eval| eval.unplaced = backlog.unplaced.clone());
        }
    }

    pub(crate) fn remove_eval(&mut self, id: EvalId) {
        let table = &mut self.state.evals;
        if let Some(eval) = table.by_id.remove(&id) {
            table.by_job.remove(&eval.job, id);
            table.pending.remove(&eval.job, id);
            table.modified = self.now.index;
        }
    }

    fn new_eval(&self, id: EvalId, job: &JobKey, trigger: Trigger) -> Eval {
        Eval {
            id,
            job: job.clone(),
            trigger,
            status: EvalStatus::Pending,
            unplaced: Vec::new(),
            blocked: None,
            created: self.now,
            modified: self.now,
        }
    }

    fn put_eval(&mut self, eval: Eval) {
        let eval = Arc::new(Eval { modified: self.now, ..eval });
        self.emit(EventKind::EvaluationUpdated, EventSubject::Eval(eval.clone()));
        self.state.evals.insert(eval);
        self.state.evals.modified = self.now.index;
    }

    fn edit_eval(&mut self, id: EvalId, edit: impl FnOnce(&mut Eval)) {
        if let Some(eval) = self.state.eval(id) {
            let mut eval = Eval::clone(eval);
            edit(&mut eval);
            self.put_eval(eval);
        }
    }
}
