//! The `disconnect` block: allocations on nodes that go down and come back, and indexes with two allocations.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::progress::{AllocStatus, TaskPhase};
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::DeploymentRole;
use drover_model::job::{JobKind, Reconcile};
use drover_model::node::NodeStatus;

use super::classify::Classifier;
use super::health::{healthy_at, running_since};
use super::in_place::REPORT_TIME;
use super::{AllocAction, Disposition};
use crate::affinities::Affinities;
use crate::claims::claimed_volumes;

/// How long a node that has come back is given to report on its allocations.
const RETURN_GRACE: Duration = Duration::from_secs(5);

impl Classifier<'_, '_> {
    /// Classifies a live allocation whose node is down or gone.
    pub(super) fn disconnected_node(&mut self, alloc: &Alloc) -> Disposition {
        let policy = &self.group.disconnect;
        let down_since = self.ctx.state.node(alloc.node).map(|node| node.status_since);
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
            self.action(AllocAction::Disconnect(alloc.id))
        } else {
            self.requeue.on_report = true;
            let may_move = policy.replace && !self.kind.is_system() && self.group.reschedule.is_enabled();
            Disposition::Unknown { replace: may_move && !is_awaited }
        }
    }

    /// Whether nothing could replace `alloc` while its node is down, so that it is best left running.
    fn awaits_its_node(&mut self, alloc: &Alloc) -> bool {
        let state = self.ctx.state;
        if self.group.disconnect.stop_on_client_after.is_some() || self.kind.is_system() {
            return false;
        }
        let owner = state.owner_of(alloc);
        let is_pinned =
            claimed_volumes(state, &owner, self.group).any(|(.., volume)| volume.node() == Some(alloc.node));
        is_pinned || state.fence(alloc).is_some_and(|fence| fence.until.is_none_or(|until| !self.has_come(until)))
    }

    /// Classifies an allocation that was lost with its node. `counts` says whether its result would still be of use.
    pub(super) fn lost(&mut self, alloc: &Alloc, counts: bool) -> Disposition {
        if self.kind == JobKind::Sysbatch && counts {
            return Disposition::GivenUp;
        }
        let Some(node) = self.ctx.state.node(alloc.node) else { return Disposition::Missing };
        let tasks = &alloc.progress.tasks;
        let accounted_for = !tasks.is_empty() && tasks.iter().all(|task| task.phase == TaskPhase::Dead);
        let stops_itself_at = self.ctx.state.self_stop_time(alloc);
        // An operator may have confirmed that the allocation has stopped.
        let is_confirmed = self.ctx.state.has_volume_records() && !alloc.unconfirmed;
        let wait = match node.status {
            NodeStatus::Down => stops_itself_at.filter(|_| !is_confirmed).map(|at| at.since(node.status_since)),
            // The job must never run twice, and the node came back before it had stopped the allocation.
            NodeStatus::Ready if stops_itself_at.is_some() && !accounted_for && !is_confirmed => {
                Some(RETURN_GRACE.saturating_add(self.group.time_to_stop()))
            }
            // Batch work may have finished while its node was disconnected.
            NodeStatus::Ready => (self.kind.is_batch() && counts && !accounted_for).then_some(RETURN_GRACE),
        };
        match wait.map(|wait| node.status_since + wait).filter(|&until| !self.has_come(until)) {
            Some(until) => {
                self.requeue.on_report = true;
                Disposition::Deferred(Some(until))
            }
            None => Disposition::Missing,
        }
    }

    /// Decides between an index's latest allocation and a predecessor. Returns whether that needs any action.
    pub(super) fn resolve_duplicate(&mut self, predecessor: &Alloc, latest: &Alloc) -> bool {
        self.requeue.on_report = true;
        let actions_before = self.actions.len();
        let succeeded =
            |alloc: &Alloc| self.kind.is_batch() && self.ctx.record.is_alike(alloc) && alloc.has_succeeded();
        let node = self.ctx.state.node(predecessor.node).filter(|node| node.status == NodeStatus::Ready);
        if !predecessor.is_live() {
            if succeeded(predecessor) && !succeeded(latest) {
                self.keep_original(predecessor, latest);
            }
        } else if succeeded(latest) {
            self.stop(predecessor, StopCause::Duplicate);
        } else if let Some(node) = node {
            if predecessor.disconnected {
                self.reconnected(predecessor, latest, node.status_since);
            } else if let Some(promoted) =
                latest.deployment_status.filter(|status| status.role == DeploymentRole::Promoted)
            {
                // Give the canary's node time to swap its `canary_tags`, so that the regular tags always have an
                // instance.
                if running_since(latest, self.group).is_some() && self.has_come(promoted.since + REPORT_TIME) {
                    self.stop(predecessor, StopCause::Updated);
                }
            } else if healthy_at(
                latest,
                self.group,
                self.group.migrate.health_check,
                *self.group.migrate.min_healthy_time,
            )
            .is_some_and(|at| self.has_come(at))
            {
                let was_drained = node.drain.as_ref().is_some_and(|drain| drain.was_active(latest.created.at));
                self.stop(predecessor, if was_drained { StopCause::Drained } else { StopCause::NoLongerMatches });
            }
        } else {
            self.disconnected_node(predecessor);
        }
        self.actions.len() > actions_before
    }

    fn reconnected(&mut self, original: &Alloc, replacement: &Alloc, back_since: Timestamp) {
        if original.progress.status == AllocStatus::Unknown && !self.has_come(back_since + RETURN_GRACE) {
            return;
        }
        if self.prefers_original(original, replacement) {
            self.keep_original(original, replacement);
        } else {
            self.stop(original, StopCause::Duplicate);
        }
    }

    fn keep_original(&mut self, original: &Alloc, replacement: &Alloc) {
        self.action(AllocAction::KeepOriginal { original: original.id, replacement: replacement.id });
    }

    fn prefers_original(&self, original: &Alloc, replacement: &Alloc) -> bool {
        if !replacement.is_live() || !self.ctx.state.node_is_up(replacement.node) {
            return true;
        }
        if !self.ctx.record.is_alike(original) && original.revision != replacement.revision {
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
                let affinities = Affinities::of(self.ctx.record.job(), self.group, self.cluster);
                let score = |alloc: &Alloc| self.cluster.slot(alloc.node).map(|slot| affinities.score(slot));
                score(original) >= score(replacement)
            }
        }
    }
}
