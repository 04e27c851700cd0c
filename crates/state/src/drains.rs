//! Node drains. The scheduler migrates and stops the allocations; a drain advances to its next stage as they end.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::job::JobKind;
use drover_model::node::Node;
use drover_model::node::drain::{Drain, DrainSpec, DrainStage};
use drover_model::{AccessorId, NodeId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Rejection, State, Txn};

/// Starts, changes or cancels a node's drain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DrainCommand {
    pub node: NodeId,
    #[serde(rename = "order")]
    pub action: DrainAction,
    pub accessor: Option<AccessorId>,
    /// Merged into the meta of a drain that is under way.
    pub meta: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum DrainAction {
    /// Starts a drain, or changes the one that is under way. The deadline counts from now.
    Start(DrainSpec),
    Cancel {
        make_eligible: bool,
    },
}

impl State {
    /// Whether `alloc` is one of those that a drain stops last.
    pub fn is_system_service(&self, alloc: &Alloc) -> bool {
        self.version(alloc.revision).is_some_and(|version| version.job.kind == JobKind::System)
    }

    /// The stage that the drain should be in, given what is left on `node`.
    fn drain_stage(&self, node: &Node, drain: &Drain, now: Timestamp) -> DrainStage {
        let spec = drain.spec;
        let has_data_leaving = || {
            self.has_volumes_leaving(node, spec.move_volumes)
                || self.disks_leaving(node.id(), drain, now).next().is_some()
        };
        let mut left = self.allocs_on_node(node.id()).filter(|alloc| !alloc.has_ended()).peekable();
        let is_empty = left.peek().is_none();
        if left.any(|alloc| !self.is_system_service(alloc)) || has_data_leaving() {
            DrainStage::Work
        } else if is_empty || spec.ignore_system {
            DrainStage::Complete
        } else {
            DrainStage::System
        }
    }
}

impl Txn<'_> {
    pub(crate) fn drain(&mut self, command: &DrainCommand) -> Result<(), Rejection> {
        let moves_volumes = matches!(command.action, DrainAction::Start(spec) if spec.move_volumes);
        if moves_volumes && self.state.node(command.node).is_some() {
            // Allocations that an earlier drain stopped are waiting for their data, which only a new plan moves.
            self.replan_claimants_on(command.node);
        }
        let node = self.state.node(command.node).ok_or(Rejection::NoSuchNode(command.node))?;
        let under_way = node.draining();
        let now = self.now.at;
        let accessor = command.accessor;
        let mut meta = under_way.map(|drain| drain.meta.clone()).unwrap_or_default();
        meta.extend(command.meta.clone());
        let (drain, eligible) = match command.action {
            DrainAction::Start(spec) => {
                let ends = spec.deadline.counted_from(now);
                let started = under_way.map_or(now, |drain| drain.started);
                let drain = Drain {
                    spec,
                    stage: DrainStage::Work,
                    started,
                    updated: now,
                    force_deadline: ends,
                    accessor,
                    meta,
                };
                (Some(Drain { stage: self.state.drain_stage(node, &drain, now), ..drain }), false)
            }
            DrainAction::Cancel { make_eligible } => {
                let cancel =
                    |drain: &Arc<Drain>| Drain { stage: DrainStage::Canceled, updated: now, accessor, meta, ..**drain };
                (under_way.map(cancel), make_eligible || node.eligible)
            }
        };
        let drain = drain.map(Arc::new).or_else(|| node.drain.clone());
        self.put_node(Node { drain, eligible, ..Node::clone(node) });
        Ok(())
    }

    /// Recomputes the stage of the node's drain, after something that it may wait for has ended.
    pub(crate) fn advance_drain(&mut self, node: NodeId) {
        let Some((node, drain)) = self.state.node(node).and_then(|node| Some((node, node.draining()?))) else { return };
        let stage = self.state.drain_stage(node, drain, self.now.at);
        if stage != drain.stage {
            let updated = if stage == DrainStage::Complete { self.now.at } else { drain.updated };
            let drain = Some(Arc::new(Drain { stage, updated, ..Drain::clone(drain) }));
            self.put_node(Node { drain, ..Node::clone(node) });
        }
    }
}
