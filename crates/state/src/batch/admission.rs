//! Checks on parent jobs and `after` blocks that need the cluster's other jobs.

use std::collections::{BTreeMap, VecDeque};

use drover_model::launch::JobRole;
use drover_model::{Job, JobKey};

use super::LaunchRejection;
use crate::{Rejection, State};

impl State {
    pub(crate) fn check_batch(&self, job: &Job) -> Result<(), Rejection> {
        let key = job.key();
        if let Some(current) = self.job(&key).map(|record| &record.current) {
            let role = JobRole::of(job, current.origin.as_deref());
            if let Some(origin) = current.origin.as_ref().filter(|_| *current.job != *job) {
                return Err(LaunchRejection::EditOfRun { job: key, parent: origin.parent.clone() }.into());
            } else if role != current.role() {
                return Err(Rejection::KindChanged {
                    job: key,
                    old: current.role().to_string(),
                    new: role.to_string(),
                });
            }
        }
        self.cycle_through(job).map_or(Ok(()), |cycle| Err(LaunchRejection::Cycle(cycle).into()))
    }

    /// The shortest cycle of `after` blocks through `job`. Stopped jobs are skipped: they are checked when they start.
    fn cycle_through(&self, job: &Job) -> Option<Vec<String>> {
        let mut reached_from: BTreeMap<&str, &str> = BTreeMap::new();
        let mut queue = VecDeque::from([job]);
        while let Some(waiter) = queue.pop_front() {
            for name in waiter.after.iter().map(|after| after.name.as_str()) {
                if name == job.id {
                    let back = std::iter::successors(Some(&*waiter.id), |id| reached_from.get(id).copied());
                    let mut cycle: Vec<_> = [name].into_iter().chain(back).map(str::to_owned).collect();
                    cycle.reverse();
                    return Some(cycle);
                }
                let next = self.job(&JobKey::new(&job.namespace, name)).filter(|record| !record.current.stopped);
                if let Some(next) = next.filter(|_| !reached_from.contains_key(name)) {
                    reached_from.insert(name, &waiter.id);
                    queue.push_back(next.job());
                }
            }
        }
        None
    }
}
