//! What a drain asks of one group: which copies move, how many at a time, and which are simply stopped.

use drover_model::Timestamp;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::drain::DrainStage;
use drover_model::job::JobKind;

use crate::cluster::Cluster;
use crate::recall::Recall;
use crate::survey::health::healthy_at;
use crate::survey::{Chore, Copy, Fate, Subject, Survey};

/// Stops that wait for no replacement: of all that a deadline has overtaken, and of system jobs once their turn has come.
pub(crate) fn stops(subject: &Subject, surveys: &[Survey], cluster: &Cluster, recall: &mut Recall) -> Vec<Chore> {
    if cluster.drains.is_empty() {
        return Vec::new();
    }
    let groups = surveys.chunk_by(|one, other| one.group.name == other.group.name);
    groups.flat_map(|parts| stops_in_group(subject, &parts[0], cluster, recall)).collect()
}

fn stops_in_group(subject: &Subject, survey: &Survey, cluster: &Cluster, recall: &mut Recall) -> Vec<Chore> {
    let is_system = subject.record.job().kind == JobKind::System;
    let (mut overdue, mut last) = (Vec::new(), Vec::new());
    for alloc in subject.allocs_of(survey.group).iter().filter(|alloc| alloc.is_live()) {
        let Some(drain) = cluster.drains.get(&alloc.node) else { continue };
        // To give it up while it may still run would be to run it twice, which its job forbids.
        let is_irreplaceable = !survey.group.disconnect.replace && !subject.state.node_is_up(alloc.node);
        if is_system && drain.spec.ignore_system || is_irreplaceable {
            continue;
        }
        match drain.ends {
            Some(ends) if ends <= subject.now => overdue.push(alloc.id),
            ends => {
                ends.into_iter().for_each(|ends| recall.by(ends));
                last.extend((is_system && drain.stage == DrainStage::System).then_some(alloc.id));
            }
        }
    }
    if !last.is_empty() {
        recall.on_report = true;
        let others_stop = survey.copies.iter().any(|copy| matches!(copy.fate, Fate::Misplaced { stays: None, .. }));
        last.truncate(if others_stop { 0 } else { survey.migrate_allowance(subject, recall) });
    }
    overdue.into_iter().chain(last).map(|id| Chore::Stop(id, StopCause::Drained)).collect()
}

/// Whether a drain wants `copy` on another node. Batch work that has begun is left to finish.
pub(crate) fn moves(subject: &Subject, copy: &Copy, cluster: &Cluster) -> bool {
    let kind = subject.record.job().kind;
    let is_movable = |head: &Alloc| {
        let is_held_back = head.awaits_previous || head.is_parked() || head.progress.hold.is_some();
        head.is_live() && !head.disconnected && (!kind.is_batch() || is_held_back && !head.has_started())
    };
    !kind.is_system()
        && copy.fate != Fate::Resumable
        && copy.head.is_some_and(|head| cluster.drains.contains_key(&head.node) && is_movable(head))
}

/// A copy that counts against the limit of `migrate`.
pub(crate) struct Absence<'a> {
    /// The allocation that is not healthy yet, if it has one.
    pub(crate) alloc: Option<&'a Alloc>,
    until: Option<Timestamp>,
}

impl<'a> Survey<'a> {
    /// How many more running copies a drain may take off their nodes.
    pub(crate) fn drain_allowance(&self, subject: &Subject, cluster: &Cluster, recall: &mut Recall) -> usize {
        let absences = self.absences(subject, cluster);
        absences.iter().filter_map(|absence| absence.until).for_each(|at| recall.by(at));
        (self.group.migrate.max_parallel.max(1) as usize).saturating_sub(absences.len())
    }

    /// The copies that the group must do without for now, whatever the cause, other than those that have yet to move.
    ///
    /// One that is placed counts until it is healthy or past its `healthy_deadline`. With `overlap` a move takes no copy
    /// away, so only the moves under way count.
    pub(crate) fn absences(&self, subject: &Subject, cluster: &Cluster) -> Vec<Absence<'a>> {
        let policy = &self.group.migrate;
        let absence = |head: Option<&'a Alloc>| match head.filter(|head| head.is_live()) {
            Some(head) if policy.overlap && head.previous.is_none() => None,
            Some(head) => {
                let deadline = head.created.at + *policy.healthy_deadline;
                let until = self.fit_to_serve_at(head).map_or(deadline, |at| at.min(deadline));
                (until > subject.now).then_some(Absence { alloc: Some(head), until: Some(until) })
            }
            None if policy.overlap => None,
            None => Some(Absence { alloc: None, until: None }),
        };
        let is_due =
            |copy: &&Copy| !matches!(copy.fate, Fate::GivenUp | Fate::Succeeded) && !moves(subject, copy, cluster);
        let others = self.others.iter().copied().map(Some);
        self.copies.iter().filter(is_due).map(|copy| copy.head).chain(others).filter_map(absence).collect()
    }

    /// When `alloc` counts as healthy by the terms of `migrate`. Only a replacement has `min_healthy_time` to serve.
    pub(crate) fn fit_to_serve_at(&self, alloc: &Alloc) -> Option<Timestamp> {
        let policy = &self.group.migrate;
        let trial = alloc.previous.map(|_| *policy.min_healthy_time).unwrap_or_default();
        healthy_at(alloc, self.group, policy.health_check, trial)
    }
}
