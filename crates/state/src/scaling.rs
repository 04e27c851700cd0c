//! Scaling: changes of a group's count, their events, and the ids of `scaling` blocks.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::job::{Group, Scaling};
use drover_model::scaling::{Policy, ScalingEvent, ScalingRequest, Target};
use drover_model::version::{JobVersion, Submission};
use drover_model::{EvalId, Index, JobKey, PolicyId};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{JobStatus, Rejection, State, Txn};

/// How many events are kept for each group.
const EVENTS_MAX: usize = 20;

/// Scaling policies and events. Most jobs have none.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scalings {
    policies: OrdMap<JobKey, BTreeMap<Target, Policy>>,
    targets: OrdMap<PolicyId, (JobKey, Target)>,
    /// By job and group, newest first.
    events: OrdMap<JobKey, OrdMap<String, Arc<[ScalingEvent]>>>,
    /// The index of the latest change to a policy.
    pub(crate) modified: Index,
}

/// Changes a group's count, or only records a scaling event.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ScaleCommand {
    pub job: JobKey,
    pub group: String,
    pub request: ScalingRequest,
    /// The revision that the job must have.
    pub expected: Option<Index>,
    pub eval: EvalId,
}

/// A `scaling` block, with its policy and the job version that it is in.
#[derive(Clone, Copy)]
pub struct Scalable<'a> {
    pub policy: Policy,
    pub version: &'a JobVersion,
    pub target: &'a Target,
    pub scaling: &'a Scaling,
}

impl State {
    /// The blocks whose ids lie in `ids`, in order of id.
    pub fn scalable(&self, ids: impl RangeBounds<PolicyId>) -> impl Iterator<Item = Scalable<'_>> {
        self.scalings.targets.range(ids).filter_map(|(_, (job, target))| {
            let policy = *self.scalings.policies.get(job)?.get(target)?;
            let version = &*self.job(job)?.current;
            Some(Scalable { policy, version, target, scaling: version.job.scaling_of(target)? })
        })
    }

    /// A group's scaling events, newest first.
    pub fn scaling_events(&self, job: &JobKey, group: &str) -> &[ScalingEvent] {
        self.scalings.events.get(job).and_then(|groups| groups.get(group)).map_or(&[], |events| events)
    }
}

impl Txn<'_> {
    pub(crate) fn scale(&mut self, command: &ScaleCommand) -> Result<(), Rejection> {
        let ScaleCommand { job: key, group, request, expected, eval } = command;
        let record = self.state.job(key).ok_or_else(|| Rejection::NoSuchJob(key.clone()))?;
        let was_running = record.gate.is_none() && record.status() == JobStatus::Running;
        let current = record.current.clone();
        Rejection::unless_index(*expected, current.submitted.index)?;
        let missing = || Rejection::NoSuchGroup { job: key.clone(), group: group.clone() };
        let Group { count: previous_count, ref scaling, .. } = *current.job.group(group).ok_or_else(missing)?;
        let (min, max) = scaling.as_ref().map_or((None, None), |scaling| (scaling.min, scaling.max));
        let min = min.unwrap_or(0);
        let max = max.unwrap_or(u32::MAX);
        match request.count {
            Some(_) if current.stopped => return Err(Rejection::Stopped(key.clone())),
            Some(count) if !(min..=max).contains(&count) => return Err(Rejection::OutOfScale { count, min, max }),
            Some(count) if count == previous_count => self.evaluate(key, false, *eval)?,
            Some(_) if self.state.active_deployment(key).is_some() => return Err(Rejection::ScaleBlocked(key.clone())),
            Some(count) => {
                // Drop the file's text, which has the old count. Its line numbers are still right.
                let source = current
                    .source
                    .as_ref()
                    .map(|source| Submission { lines: source.lines.clone(), ..Submission::default() });
                self.register_job(&Arc::new(current.job.scaled(group, count)), &source.map(Arc::new), None, *eval)?;
                // Scaling a running job is not a first start, so `after` does not hold it back.
                if was_running && !current.job.after.is_empty() {
                    self.open_gate(key)?;
                }
            }
            None => {}
        }
        let eval = request.count.map(|_| *eval);
        let event = ScalingEvent { request: request.clone(), previous_count, eval, created: self.now };
        let earlier = self.state.scaling_events(key, group).iter().take(EVENTS_MAX - 1).cloned();
        let events = std::iter::once(event).chain(earlier).collect();
        self.state.scalings.events.entry(key.clone()).or_default().insert(group.clone(), events);
        self.touch_job(key);
        Ok(())
    }

    /// Keeps a job's policies and events in step with its groups, as it goes from the version `old` to `new`.
    pub(crate) fn update_scaling(&mut self, key: &JobKey, old: Option<&JobVersion>, new: Option<&JobVersion>) {
        let table = &mut self.state.scalings;
        let now = self.now;
        let groups = new.map_or(&[][..], |version| &version.job.groups);
        if let Some(events) = table.events.remove(key).filter(|_| new.is_some()) {
            let kept = groups.iter().filter_map(|group| Some((group.name.clone(), events.get(&group.name)?.clone())));
            table.events.insert(key.clone(), kept.collect());
        }

        let before = table.policies.remove(key).unwrap_or_default();
        let renew = |(position, target): (usize, Target)| {
            let is_same = |(old, new): (&JobVersion, &JobVersion)| {
                old.stopped == new.stopped && old.job.scaling_of(&target) == new.job.scaling_of(&target)
            };
            let policy = match before.get(&target) {
                Some(&policy) if old.zip(new).is_some_and(is_same) => policy,
                Some(&policy) => Policy { modified: now, ..policy },
                None => Policy { id: policy_id(now.index, position), created: now, modified: now },
            };
            (target, policy)
        };
        let after: BTreeMap<_, _> =
            new.iter().flat_map(|new| new.job.scaling_targets()).enumerate().map(renew).collect();
        if after != before {
            for policy in before.values() {
                table.targets.remove(&policy.id);
            }
            table.targets.extend(after.iter().map(|(target, policy)| (policy.id, (key.clone(), target.clone()))));
            table.modified = now.index;
        }
        if !after.is_empty() {
            table.policies.insert(key.clone(), after);
        }
    }
}

/// A policy's id. Multiplying by an odd number keeps ids distinct, and spreads their first digits.
fn policy_id(created: Index, position: usize) -> PolicyId {
    const SCATTER: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    PolicyId::from_bits((u128::from(created.0) << 32 | position as u128).wrapping_mul(SCATTER))
}
