//! Copies on nodes that go down and come back, and copies that have two allocations for a while.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::DeploymentRole;
use drover_model::job::{JobKind, Reconcile};
use drover_model::node::NodeStatus;
use drover_model::progress::{AllocStatus, TaskPhase};

use super::edits::REPORT_TIME;
use super::health::{healthy_at, running_since};
use super::judge::Judge;
use super::{Chore, Fate};
use crate::data::claimed_volumes;
use crate::place::Affinities;

/// How long a node that has come back is given to say what became of its work.
const RETURN_GRACE: Duration = Duration::from_secs(5);

impl Judge<'_, '_> {
    /// A live allocation whose node is down or gone.
    pub(super) fn out_of_touch(&mut self, alloc: &Alloc) -> Fate {
        let policy = &self.group.disconnect;
        let down_since = self.subject.state.node(alloc.node).map(|node| node.status_since);
        let is_awaited = self.awaits_its_node(alloc);
        let kept = match (down_since, policy.lost_after) {
            (None, _) => false,
            _ if alloc.awaits_previous => false,
            _ if !policy.replace => true,
            (Some(_), None) => is_awaited,
            (Some(since), Some(wait)) => !self.has_come(since + *wait),
        };
        if !kept {
            self.stop(alloc, StopCause::NodeLost)
        } else if !alloc.disconnected || alloc.progress.status != AllocStatus::Unknown {
            self.chore(Chore::Disconnect(alloc.id))
        } else {
            self.recall.on_report = true;
            let may_move = policy.replace && !self.kind.is_system() && self.group.reschedule.is_enabled();
            Fate::Unknown { replace: may_move && !is_awaited }
        }
    }

    /// Whether nothing could take the place of `alloc` while its node is down, so that it is best left running.
    fn awaits_its_node(&mut self, alloc: &Alloc) -> bool {
        let state = self.subject.state;
        if self.group.disconnect.stop_on_client_after.is_some() || self.kind.is_system() {
            return false;
        }
        let owner = state.owner_of(alloc);
        let is_pinned =
            claimed_volumes(state, &owner, self.group).any(|(.., volume)| volume.node() == Some(alloc.node));
        is_pinned || state.fence(alloc).is_some_and(|fence| fence.until.is_none_or(|until| !self.has_come(until)))
    }

    /// An allocation that was given up with its node. `counts`: whether its result would still be of use.
    pub(super) fn lost(&mut self, alloc: &Alloc, counts: bool) -> Fate {
        if self.kind == JobKind::Sysbatch && counts {
            return Fate::GivenUp;
        }
        let Some(node) = self.subject.state.node(alloc.node) else { return Fate::Vacant };
        let tasks = &alloc.progress.tasks;
        let accounted_for = !tasks.is_empty() && tasks.iter().all(|task| task.phase == TaskPhase::Dead);
        let stops_itself_at = self.subject.state.self_stop_time(alloc);
        // An operator may have said that it has stopped.
        let is_confirmed = self.subject.state.has_volume_records() && !alloc.unconfirmed;
        let wait = match node.status {
            NodeStatus::Down => stops_itself_at.filter(|_| !is_confirmed).map(|at| at.since(node.status_since)),
            // Its job asks that it never run twice, and its node came back before stopping it.
            NodeStatus::Ready if stops_itself_at.is_some() && !accounted_for && !is_confirmed => {
                Some(RETURN_GRACE.saturating_add(self.group.time_to_stop()))
            }
            // It may have finished while its node was out of touch.
            NodeStatus::Ready => (self.kind.is_batch() && counts && !accounted_for).then_some(RETURN_GRACE),
        };
        match wait.map(|wait| node.status_since + wait).filter(|&until| !self.has_come(until)) {
            Some(until) => {
                self.recall.on_report = true;
                Fate::Deferred(Some(until))
            }
            None => Fate::Vacant,
        }
    }

    /// Decides between a copy's head and an elder. Returns whether that takes any chore.
    pub(super) fn settle(&mut self, elder: &Alloc, head: &Alloc) -> bool {
        self.recall.on_report = true;
        let chores_before = self.chores.len();
        let succeeded =
            |alloc: &Alloc| self.kind.is_batch() && self.subject.record.is_alike(alloc) && alloc.has_succeeded();
        let node = self.subject.state.node(elder.node).filter(|node| node.status == NodeStatus::Ready);
        if !elder.is_live() {
            if succeeded(elder) && !succeeded(head) {
                self.take_back(elder, head);
            }
        } else if succeeded(head) {
            self.stop(elder, StopCause::Duplicate);
        } else if let Some(node) = node {
            if elder.disconnected {
                self.returned(elder, head, node.status_since);
            } else if let Some(promoted) = head.deployment_status.filter(|trial| trial.role == DeploymentRole::Promoted)
            {
                // The canary's node is given the time to swap its `canary_tags`, so that the usual ones never lack a copy.
                if running_since(head, self.group).is_some() && self.has_come(promoted.since + REPORT_TIME) {
                    self.stop(elder, StopCause::Updated);
                }
            } else if healthy_at(
                head,
                self.group,
                self.group.migrate.health_check,
                *self.group.migrate.min_healthy_time,
            )
            .is_some_and(|at| self.has_come(at))
            {
                let was_drained = node.drain.as_ref().is_some_and(|drain| drain.was_under_way(head.created.at));
                self.stop(elder, if was_drained { StopCause::Drained } else { StopCause::NoLongerMatches });
            }
        } else {
            self.out_of_touch(elder);
        }
        self.chores.len() > chores_before
    }

    fn returned(&mut self, original: &Alloc, replacement: &Alloc, back_since: Timestamp) {
        if original.progress.status == AllocStatus::Unknown && !self.has_come(back_since + RETURN_GRACE) {
            return;
        }
        if self.prefers_original(original, replacement) {
            self.take_back(original, replacement);
        } else {
            self.stop(original, StopCause::Duplicate);
        }
    }

    fn take_back(&mut self, original: &Alloc, replacement: &Alloc) {
        self.chore(Chore::TakeBack { original: original.id, replacement: replacement.id });
    }

    fn prefers_original(&self, original: &Alloc, replacement: &Alloc) -> bool {
        if !replacement.is_live() || !self.subject.state.node_is_up(replacement.node) {
            return true;
        }
        if !self.subject.record.is_alike(original) && original.revision != replacement.revision {
            return false;
        }
        let since = |alloc| running_since(alloc, self.group);
        match (self.group.disconnect.reconcile, since(original), since(replacement)) {
            (Reconcile::KeepOriginal, ..) => true,
            (Reconcile::KeepReplacement, ..) => false,
            (_, _, None) => true,
            (_, None, Some(_)) => false,
            (Reconcile::LongestRunning, Some(original), Some(replacement)) => original <= replacement,
            (Reconcile::BestScore, ..) => {
                let affinities = Affinities::of(self.subject.record.job(), self.group, self.cluster);
                let score = |alloc: &Alloc| self.cluster.slot(alloc.node).map(|slot| affinities.score(slot));
                score(original) >= score(replacement)
            }
        }
    }
}
