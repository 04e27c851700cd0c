//! What a drain waits for.

use std::collections::BTreeSet;

use drover_model::alloc::Alloc;
use drover_model::drain::DrainStage;
use drover_model::job::JobKind;
use drover_model::reason::{DrainBlocker, DrainWait};
use drover_model::{NodeId, Timestamp};
use drover_state::State;

use super::try_placing;
use crate::Explainer;
use crate::cluster::Cluster;
use crate::dice::Dice;
use crate::place::Draft;
use crate::survey::{Subject, Survey};

pub(crate) fn drain_waits(explainer: &mut Explainer, state: &State, node: NodeId, now: Timestamp) -> Vec<DrainWait> {
    let Some(drain) = state.node(node).and_then(|node| node.draining()) else { return Vec::new() };
    let holds_up = |alloc: &Alloc| !(alloc.has_ended() || drain.spec.ignore_system && state.is_system_service(alloc));
    let (live, stopping): (Vec<_>, Vec<_>) =
        state.allocs_on_node(node).filter(|alloc| holds_up(alloc)).partition(|alloc| alloc.is_live());
    let wait = |alloc: &Alloc, departure, unplaced| DrainWait {
        alloc: alloc.id,
        job: alloc.job.clone(),
        name: alloc.name(),
        blocker: departure,
        unplaced,
    };
    let mut waits: Vec<_> = stopping.iter().map(|alloc| wait(alloc, DrainBlocker::Stopping, None)).collect();

    waits.extend(state.disks_leaving(node, drain, now).map(|alloc| wait(alloc, DrainBlocker::DiskMoving, None)));
    let moving = state.volume_moves().filter(|it| it.is_active() && it.from == node).flat_map(|it| &it.volumes);
    let owners = moving.flat_map(|&(source, _)| state.claims_on(source));
    waits.extend(owners.map(|claim| DrainWait {
        alloc: claim.alloc,
        job: claim.owner.job.clone(),
        name: claim.owner.name(),
        blocker: DrainBlocker::VolumeMoving,
        unplaced: None,
    }));

    let jobs: BTreeSet<_> = live.iter().map(|alloc| &alloc.job).collect();
    let (cluster, mut dice) = (explainer.index(state), Dice::new(0, state.index()));
    for subject in jobs.into_iter().filter_map(|job| Subject::new(state, job, now)) {
        for survey in subject.surveys(cluster) {
            let mut draft = Draft::new(&subject, cluster, &mut dice);
            let (unplaced, stranded) = try_placing(&subject, &survey, &mut draft);
            draft.finish();
            let (departures, mut unplaced) = (Departures::new(&subject, &survey, cluster, stranded), unplaced);
            let replaced = subject.allocs_of(survey.group).iter().copied().filter(|alloc| alloc.next.is_some());
            for alloc in survey.heads().chain(replaced).filter(|alloc| alloc.node == node) {
                waits.extend(departures.of(alloc).map(|departure| wait(alloc, departure, unplaced.take())));
            }
        }
    }
    waits.sort_by(|a, b| (&a.job, a.name.len(), &a.name, a.alloc).cmp(&(&b.job, b.name.len(), &b.name, b.alloc)));
    waits.dedup_by_key(|wait| wait.alloc);
    waits
}

/// What keeps the copies of one group on draining nodes.
pub(super) struct Departures<'a> {
    subject: &'a Subject<'a>,
    cluster: &'a Cluster,
    /// What keeps those that are to move.
    of_movers: DrainBlocker,
}

impl<'a> Departures<'a> {
    /// `stranded`: whether the group has copies with nowhere to move.
    pub(super) fn new(subject: &'a Subject<'a>, survey: &Survey, cluster: &'a Cluster, stranded: bool) -> Self {
        let of_movers = if stranded || cluster.drains.is_empty() {
            DrainBlocker::NowhereToGo
        } else {
            DrainBlocker::InTurn(survey.absences(subject, cluster).iter().find_map(|absence| Some(absence.alloc?.id)))
        };
        Self { subject, cluster, of_movers }
    }

    /// `None` if no drain wants `alloc` gone.
    pub(super) fn of(&self, alloc: &Alloc) -> Option<DrainBlocker> {
        let drain = self.cluster.drains.get(&alloc.node).filter(|_| alloc.is_live())?;
        let state = self.subject.state;
        Some(match (self.subject.record.job().kind, alloc.next) {
            (JobKind::System, _) if drain.spec.ignore_system => return None,
            _ if state.scheduler_config().paused => DrainBlocker::SchedulerPaused,
            _ if !state.node_is_up(alloc.node) => DrainBlocker::OutOfTouch,
            (JobKind::System, _) if drain.stage == DrainStage::Work => DrainBlocker::Last,
            (JobKind::System, _) => DrainBlocker::InTurn(None),
            (_, Some(replacement)) => DrainBlocker::Overlaps(replacement),
            (JobKind::Batch, _) if self.of_movers == DrainBlocker::NowhereToGo && !alloc.has_started() => {
                self.of_movers
            }
            (JobKind::Batch | JobKind::Sysbatch, _) => DrainBlocker::Finishing,
            (JobKind::Service, _) => self.of_movers,
        })
    }
}
