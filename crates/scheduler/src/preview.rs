//! `job plan`: runs the scheduler on a scratch state to show what submitting a job would do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::{Change, Job, change};
use drover_model::plan::Plan;
use drover_model::reason::{DataNote, Unplaced};
use drover_model::version::{JobVersion, Revision, Submission};
use drover_model::{AllocId, EvalId, Timestamp};
use drover_state::{Command, Rejection, State};

use crate::cluster::SnapshotIndex;
use crate::deployment::canaries_wanted;
use crate::ids::SeededIds;
use crate::pass::pass;
use crate::place::Pace;
use crate::reconcile::JobContext;

/// For how many allocations a preview names the paths that they leave behind.
const PATHS_LEFT_MAX: usize = 20;

/// The effect of the whole rollout, not only of its first step.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Preview {
    pub groups: BTreeMap<Arc<str>, Updates>,
    pub unplaced: Vec<Unplaced>,
    /// The allocations of other jobs that would be preempted.
    pub preempted: Vec<Arc<Alloc>>,
    /// Host paths that containers have written to on nodes that their allocations would leave.
    pub paths_left: Vec<DataNote>,
}

/// What would happen to a group's allocations: Nomad's `DesiredUpdates`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Updates {
    /// New allocations, whether or not a node can take them.
    pub place: u32,
    pub stop: u32,
    pub migrate: u32,
    pub in_place: u32,
    /// Allocations to be replaced, whether or not a node can take them.
    pub destructive: u32,
    /// Canaries. In a system job they are also counted in `destructive`.
    pub canary: u32,
    pub ignore: u32,
    pub preemptions: u32,
}

pub(crate) fn preview(
    index: &mut SnapshotIndex,
    state: &State,
    job: &Arc<Job>,
    source: Option<Arc<Submission>>,
    redeploy: bool,
    now: Timestamp,
) -> Result<Preview, Rejection> {
    let key = job.key();
    let mut scratch = state.clone();
    scratch.apply(now, &state.submission(job.clone(), source.clone(), None, redeploy, EvalId::default()))?;
    if scratch.job(&key).is_some_and(|record| record.current.is_parent()) {
        // A parent places nothing itself, so preview one of its runs. No real job's id has a space.
        let run = Job { id: format!("{}/a run", job.id), periodic: None, parameterized: None, ..Job::clone(job) };
        let Preview { groups, unplaced, .. } = preview(index, &scratch, &Arc::new(run), source, false, now)?;
        let groups = groups.into_keys().map(|name| (name, Updates::default())).collect();
        return Ok(Preview { groups, unplaced, ..Preview::default() });
    }
    // Show what happens once the job's `after` dependencies are met.
    while scratch.job(&key).is_some_and(|record| record.gate.is_some()) {
        scratch.apply(now, &Command::Launch(drover_state::LaunchCommand::Release(key.clone())))?;
    }
    let mut ids = SeededIds::new(0, scratch.index());
    let mut builder = PreviewBuilder {
        before: state,
        job,
        redeploy,
        preview: Preview::default(),
        touched: BTreeSet::new(),
        edited: BTreeMap::new(),
    };
    let ctx = JobContext::new(&scratch, &key, now).filter(|ctx| ctx.deployment().is_none());
    for (name, canaries) in ctx.iter().flat_map(|ctx| canaries_wanted(ctx, index.of(&scratch))) {
        builder.group(&name).canary = canaries;
    }
    while let Some(plan) = JobContext::new(&scratch, &key, now)
        .map(|ctx| JobContext { assumes_stops: true, ..ctx })
        .and_then(|ctx| pass(&ctx, index.of(&scratch), &mut ids, Pace::AllAtOnce).plan)
    {
        builder.add(&plan);
        if let Some(backlog) = plan.backlog {
            builder.preview.unplaced = backlog.unplaced;
            break;
        }
        scratch.apply(now, &Command::Plan(plan))?;
    }
    Ok(builder.finish(&scratch))
}

struct PreviewBuilder<'a> {
    before: &'a State,
    job: &'a Job,
    redeploy: bool,
    preview: Preview,
    touched: BTreeSet<AllocId>,
    /// Caches whether each group differs from each earlier version.
    edited: BTreeMap<(Revision, Arc<str>), bool>,
}

impl PreviewBuilder<'_> {
    fn group(&mut self, name: &Arc<str>) -> &mut Updates {
        self.preview.groups.entry(name.clone()).or_default()
    }

    fn add(&mut self, plan: &Plan) {
        let before = self.before;
        let stops: BTreeMap<_, _> = plan.stop.iter().copied().collect();
        let mut groups = BTreeMap::new();
        for new in &plan.place {
            groups.insert(new.id, &new.group);
            let left = new
                .previous
                .and_then(|id| before.alloc(id))
                .filter(|previous| previous.node != new.node && previous.has_started());
            if let Some(left) = left.filter(|_| self.preview.paths_left.len() < PATHS_LEFT_MAX) {
                self.preview.paths_left.extend(crate::claims::paths_left(before, left));
            }
            let previous = new.previous.and_then(|id| before.alloc(id)).filter(|alloc| alloc.is_live());
            let replaced = previous.filter(|alloc| !self.touched.contains(&alloc.id) || stops.contains_key(&alloc.id));
            let updates = self.group(&new.group);
            match replaced.map(|alloc| stops.get(&alloc.id)) {
                Some(Some(StopCause::Updated)) => updates.destructive += 1,
                Some(_) => updates.migrate += 1,
                None => updates.place += 1,
            }
            self.touched.extend(replaced.map(|alloc| alloc.id));
        }
        for (alloc, cause) in stops.iter().filter_map(|(&id, cause)| Some((before.alloc(id)?, cause))) {
            if let StopCause::Preempted { by } = cause {
                if let Some(group) = groups.get(by) {
                    self.group(group).preemptions += 1;
                }
                self.preview.preempted.push(alloc.clone());
            } else if self.touched.insert(alloc.id) {
                let stays = self.stays_canary(alloc);
                let updates = self.group(&alloc.group);
                *(if stays { &mut updates.in_place } else { &mut updates.stop }) += 1;
            }
        }
        for alloc in plan.update.iter().filter_map(|&id| before.alloc(id)) {
            let differs = || {
                before
                    .version(alloc.revision)
                    .is_none_or(|old| change(&old.job, self.job, &alloc.group) != Change::None)
            };
            if *self.edited.entry((alloc.revision, alloc.group.clone())).or_insert_with(differs) {
                self.touched.insert(alloc.id);
                self.group(&alloc.group).in_place += 1;
            }
        }
    }

    /// Whether the next deployment would keep `alloc` as its own canary. A preview has no deployment, so its plans stop
    /// every canary.
    fn stays_canary(&self, alloc: &Alloc) -> bool {
        let is_wanted = self.preview.groups.get(&alloc.group).is_some_and(|updates| alloc.index < updates.canary);
        let is_same = |old: &Arc<JobVersion>| change(&old.job, self.job, &alloc.group) != Change::Replace;
        alloc.is_canary() && is_wanted && !self.redeploy && self.before.version(alloc.revision).is_some_and(is_same)
    }

    /// `scratch` is the state after all in-place updates.
    fn finish(mut self, scratch: &State) -> Preview {
        let key = self.job.key();
        let current = scratch.job(&key).map(|record| record.current.revision());
        let mut waiting: BTreeMap<_, _> =
            self.preview.unplaced.iter().map(|unplaced| (unplaced.group.clone(), unplaced.count)).collect();
        let live = self.before.allocs_of_job(&key).filter(|alloc| alloc.is_live() && !self.touched.contains(&alloc.id));
        for alloc in live.collect::<Vec<_>>() {
            let outdated = scratch.alloc(alloc.id).map(|alloc| alloc.revision) != current;
            match waiting.get_mut(&alloc.group).filter(|count| outdated && **count > 0) {
                Some(count) => {
                    *count -= 1;
                    self.group(&alloc.group).destructive += 1;
                }
                None => self.group(&alloc.group).ignore += 1,
            }
        }
        for group in &self.job.groups {
            let name = group.name.as_str().into();
            self.group(&name).place += waiting.get(&name).copied().unwrap_or(0);
        }
        self.preview
    }
}
