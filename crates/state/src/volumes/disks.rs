//! Tracks a sticky disk from one allocation to the next, and the drains that wait for it.

use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::alloc::event::TaskEventKind;
use drover_model::node::drain::Drain;
use drover_model::volume::{Claim, Claimed, Owner};
use drover_model::{AllocId, JobKey, NodeId, Timestamp};

use super::claims::may_have_run;
use crate::{State, Txn};

/// How many possible holders of a disk are remembered, when several allocations in a row fail to start.
const HOLDERS_MAX: usize = 64;

/// Whether the node has put the allocation's disk in place. That happens before any template is rendered.
fn has_received_disk(alloc: &Alloc) -> bool {
    alloc.has_started() || alloc.is_parked()
}

impl State {
    pub fn disk_claim(&self, owner: &Owner) -> Option<&Arc<Claim>> {
        self.claims_of(owner).find(|claim| matches!(claim.data, Claimed::Disk { .. }))
    }

    /// The node that has a claim's data, if there is any yet. A migrating disk counts as still on the old node.
    pub fn node_of_claim(&self, claim: &Claim) -> Option<NodeId> {
        match claim.volume() {
            Some(volume) => self.volume(volume)?.node(),
            None => Some(self.last_user_of(claim)?.node),
        }
    }

    /// The allocation whose tasks last had a claimed disk.
    pub fn last_user_of(&self, claim: &Claim) -> Option<&Arc<Alloc>> {
        claim.holders().iter().rev().filter_map(|&id| self.alloc(id)).find(|alloc| may_have_run(alloc))
    }

    /// The allocations that may hold the data which `alloc` takes over, the latest first.
    pub fn disk_sources(&self, alloc: &Alloc) -> Vec<(AllocId, NodeId)> {
        let sources = match self.claim_held_by(alloc.id) {
            Some(claim) => claim.holders().iter().copied().skip_while(|&id| id != alloc.id).skip(1).collect(),
            None if self.has_volume_records() => Vec::new(),
            None if self.keeps_disk(alloc) => self.predecessors(alloc),
            None => Vec::new(),
        };
        sources.into_iter().filter_map(|id| Some((id, self.alloc(id)?.node))).collect()
    }

    fn keeps_disk(&self, alloc: &Alloc) -> bool {
        self.group_of(alloc).is_some_and(|(_, group)| group.ephemeral_disk.is_kept())
    }

    /// The predecessors of `alloc`, from the one that it replaces back to the last that ran.
    fn predecessors(&self, alloc: &Alloc) -> Vec<AllocId> {
        let chain = std::iter::successors(Some(alloc), |alloc| Some(&**self.alloc(alloc.previous?)?));
        let chain: Vec<_> = chain.skip(1).take(HOLDERS_MAX - 1).collect();
        let count = chain.iter().position(|alloc| alloc.has_started()).map_or(0, |last| last + 1);
        chain[..count].iter().map(|alloc| alloc.id).collect()
    }

    /// The ended allocations on `node` whose disks have yet to arrive on another node.
    pub fn disks_leaving<'a>(
        &'a self,
        node: NodeId,
        drain: &'a Drain,
        now: Timestamp,
    ) -> impl Iterator<Item = &'a Arc<Alloc>> {
        let is_migrating = move |alloc: &Alloc| {
            let claim = self.claim_held_by(alloc.id).filter(|claim| matches!(claim.data, Claimed::Disk { .. }))?;
            let record = self.job(&alloc.job).filter(|record| !record.current.stopped)?;
            let group = record.job().group(&claim.owner.group).filter(|group| alloc.index < group.count)?;
            let next = self.alloc(claim.alloc).filter(|next| next.node != node && next.is_live());
            let is_coming = match next {
                Some(next) => !has_received_disk(next),
                None if record.job().kind.is_system() || !group.ephemeral_disk.is_kept() => false,
                None if record.unplanned => true,
                // A failed replacement is rescheduled, but the drain waits for that only until its deadline.
                None => record.backlog.retry_at.is_some() && drain.force_deadline.is_none_or(|at| now < at),
            };
            Some(is_coming && self.last_user_of(claim)?.id == alloc.id)
        };
        let stopped = self.allocs_on_node(node).filter(move |alloc| alloc.has_ended() && self.node_is_up(node));
        stopped.filter(move |alloc| is_migrating(alloc) == Some(true))
    }
}

impl Txn<'_> {
    /// Makes a new allocation the next holder of its index's sticky disk.
    pub(crate) fn claim_disk(&mut self, alloc: &Alloc) {
        if !self.state.keeps_disk(alloc) {
            return;
        }
        let Some(claim) = self.state.disk_claim(&self.state.owner_of(alloc)).map(|claim| claim.id) else {
            // The update that makes a disk sticky keeps its contents. A claim that a user has deleted is not restored.
            let previous = alloc.previous.and_then(|id| self.state.alloc(id));
            let becomes_sticky = previous.is_some_and(|previous| !self.state.keeps_disk(previous));
            let earlier = if becomes_sticky { self.state.predecessors(alloc) } else { Vec::new() };
            let holders = [alloc.id].into_iter().chain(earlier).collect();
            return self.put_claim(self.new_claim(alloc, Claimed::Disk { holders }));
        };
        self.edit_holders(claim, alloc.id, |holders| {
            holders.insert(0, alloc.id);
            if holders.len() > HOLDERS_MAX {
                // Keep the oldest and the newest: the data is with the one that last ran, or with one of the latest.
                holders.remove(HOLDERS_MAX - 1);
            }
        });
    }

    pub(super) fn adopt_disk(&mut self, alloc: &Alloc) {
        if !self.state.keeps_disk(alloc) || alloc.is_canary() || alloc.next.is_some() {
            return;
        }
        let earlier = if alloc.has_started() { Vec::new() } else { self.state.predecessors(alloc) };
        let holders = [alloc.id].into_iter().chain(earlier).collect();
        let claim = self.new_claim(alloc, Claimed::Disk { holders });
        let id = self.state.disk_claim(&claim.owner).map_or(claim.id, |earlier| earlier.id);
        self.put_claim(Claim { id, ..claim });
    }

    /// Updates the disk claim of `alloc` after it has started, been parked, or ended.
    pub(crate) fn settle_disk_claim(&mut self, alloc: &Alloc) {
        let is_disk = |claim: &&Arc<Claim>| matches!(claim.data, Claimed::Disk { .. });
        let Some(claim) = self.state.claim_held_by(alloc.id).filter(is_disk).cloned() else { return };
        let old_node = self.state.node_of_claim(&claim);
        let position = claim.holders().iter().position(|&id| id == alloc.id).unwrap_or_default();
        let older = &claim.holders()[position + 1..];
        if alloc.has_started() && !older.is_empty() {
            // Task events are truncated, so `DataLeftBehind` may be gone. A node that was down all along shows the
            // same.
            let was_away = |node| {
                self.state
                    .node(node)
                    .is_some_and(|record| !self.state.node_is_up(node) && record.status_since <= alloc.created.at)
            };
            let is_left = |last: &&Arc<Alloc>| last.node != alloc.node && (started_empty(alloc) || was_away(last.node));
            let left = self.state.last_user_of(&claim).filter(is_left);
            if let Some(node) = left.map(|last| last.node) {
                let is_there = |id: &AllocId| self.state.alloc(*id).is_some_and(|holder| holder.node == node);
                let holders = older.iter().copied().filter(is_there).collect();
                let left = self.new_claim(alloc, Claimed::LeftBehind { holders });
                self.put_claim(Claim { owner: claim.owner.clone(), ..left });
            }
            self.edit_holders(claim.id, claim.alloc, |holders| holders.truncate(position + 1));
        } else if alloc.has_ended() && !may_have_run(alloc) && (older.is_empty() || alloc.awaits_previous) {
            // The allocation had no data to take over, or was never sent to its node.
            self.edit_holders(claim.id, claim.alloc, |holders| holders.retain(|&id| id != alloc.id));
        }
        if let Some(node) = old_node {
            self.advance_drain(node);
        }
    }

    fn edit_holders(&mut self, id: drover_model::ClaimId, latest: AllocId, edit: impl FnOnce(&mut Vec<AllocId>)) {
        self.edit_claim(id, |claim| {
            claim.alloc = latest;
            if let Claimed::Disk { holders } = &mut claim.data {
                edit(holders);
            }
        });
        if self.state.claim(id).is_some_and(|claim| claim.holders().is_empty()) {
            self.remove_claim(id);
        }
    }

    /// Rechecks the drains of the nodes that have data of `job`, which may have been waiting for this plan.
    pub(crate) fn advance_drains_for(&mut self, job: &JobKey) {
        let nodes = self.state.claims_of_job(job).filter_map(|claim| self.state.node_of_claim(claim));
        let is_draining = |node: &NodeId| self.state.node(*node).is_some_and(|node| node.draining().is_some());
        for node in nodes.filter(is_draining).collect::<std::collections::BTreeSet<_>>() {
            self.advance_drain(node);
        }
    }
}

fn started_empty(alloc: &Alloc) -> bool {
    let mut events = alloc.progress.tasks.iter().flat_map(|task| &task.events);
    events.any(|event| matches!(event.kind, TaskEventKind::DataLeftBehind(_)))
}
