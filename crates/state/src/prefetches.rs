//! The results of prefetches. A job's [`Backlog`] lists those that its plan has ordered.

use drover_model::plan::Backlog;
use drover_model::prefetch::PrefetchStatus;
use drover_model::version::Revision;
use drover_model::{AllocId, JobKey, NodeId};
use serde::{Deserialize, Serialize};

use crate::{Change, Txn};

/// What a node has answered when it was asked for the images of one version of a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PrefetchReport {
    pub job: JobKey,
    pub revision: Revision,
    pub node: NodeId,
    /// The allocations whose replacements need those images.
    pub allocs: Vec<AllocId>,
    pub status: PrefetchStatus,
}

impl Txn<'_> {
    /// A report on a prefetch that a later plan has dropped changes nothing.
    pub(crate) fn report_prefetch(&mut self, report: &PrefetchReport) {
        let Some(record) = self.touch_job(&report.job) else { return };
        for prefetch in &mut record.backlog.prefetches {
            let is_same_order = prefetch.revision == report.revision && prefetch.node == report.node;
            if is_same_order && report.allocs.contains(&prefetch.alloc) {
                prefetch.status = report.status.clone();
            }
        }
        self.changes.push(Change::PrefetchReported(report.job.clone()));
    }

    /// Call this before `backlog` is stored.
    pub(crate) fn announce_prefetches(&mut self, job: &JobKey, backlog: &Backlog) {
        if self.state.job(job).is_some_and(|record| record.backlog.prefetches != backlog.prefetches) {
            self.changes.push(Change::PrefetchesOrdered(job.clone()));
        }
    }
}
