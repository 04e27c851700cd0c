//! Fencing: how long an allocation on a down node must be assumed to be running, so that no replacement runs beside it.

use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::job::{Group, JobKind};
use drover_model::node::{Node, NodeStatus};
use drover_model::volume::{Backing, Claimed};
use drover_model::{Format, NodeId, Timestamp, VolumeId};

use crate::State;

/// How long a replacement waits for the node that has its sticky disk, unless `lost_after` says otherwise.
const DISK_WAIT: Duration = Duration::from_mins(5);
/// The margin between the time at which a node kills tasks by itself and the start of their replacements.
const KILL_MARGIN: Duration = Duration::from_secs(2);
/// How long a node that has come back takes to learn that it must stop an allocation.
const RETURN_GRACE: Duration = Duration::from_secs(5);

/// Keeps a replacement from starting until the old allocation's node, or an operator, confirms that it has stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fence {
    /// When the fence expires by itself, if it does.
    pub until: Option<Timestamp>,
    /// The shared volume of which the allocation may be the only writer.
    pub volume: Option<VolumeId>,
}

impl Fence {
    pub fn holds_at(self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

impl State {
    /// Whether it matters that `alloc` may keep running after the servers have marked it lost.
    pub(crate) fn needs_confirmation(&self, alloc: &Alloc) -> bool {
        let stops_itself =
            || self.group_of(alloc).is_some_and(|(_, group)| group.disconnect.stop_on_client_after.is_some());
        let has_data = || alloc.volumes.iter().any(|used| used.writes) || self.claim_held_by(alloc.id).is_some();
        let may_run = !alloc.awaits_previous && self.node(alloc.node).is_some();
        self.has_volume_records() && may_run && (has_data() || stops_itself())
    }

    /// When the node of `alloc`, which is down, must have stopped it under `stop_on_client_after`.
    pub fn self_stop_time(&self, alloc: &Alloc) -> Option<Timestamp> {
        let (_, group) = self.group_of(alloc)?;
        let wait = group.disconnect.stop_on_client_after?.saturating_add(group.time_to_stop());
        Some(self.node(alloc.node)?.status_since + wait.saturating_add(KILL_MARGIN))
    }

    /// Until when a replacement waits for the sticky disk that `group` has on `node`, which is down.
    pub fn disk_wait_end(&self, group: &Group, node: &Node) -> Timestamp {
        node.status_since + group.disconnect.lost_after.map_or(DISK_WAIT, |wait| *wait)
    }

    /// The fence against replacing `alloc` on another node. `alloc` is unconfirmed, or live on a node that is down.
    pub fn fence(&self, alloc: &Alloc) -> Option<Fence> {
        let node = self.node(alloc.node).filter(|_| self.has_volume_records() && !alloc.awaits_previous)?;
        let (kind, group) = self.group_of(alloc)?;
        let volume = self.sole_shared_write(alloc, kind, group);
        let self_stop = self.self_stop_time(alloc);
        let is_disk = |claim: &std::sync::Arc<drover_model::volume::Claim>| matches!(claim.data, Claimed::Disk { .. });
        let has_disk = kind == JobKind::Service && self.claim_held_by(alloc.id).is_some_and(is_disk);
        if volume.is_none() && self_stop.is_none() && !has_disk {
            return None;
        }
        let until = match node.status {
            NodeStatus::Ready => format_2_fence_end(node, group),
            NodeStatus::Down if volume.is_some() && self_stop.is_none() => None,
            NodeStatus::Down => self_stop.max(has_disk.then(|| self.disk_wait_end(group, node))),
        };
        Some(Fence { until, volume })
    }

    /// The fence against replacing `alloc`, which has ended, with an allocation on `node`.
    pub fn fence_against(&self, alloc: &Alloc, node: NodeId) -> Option<Fence> {
        if !alloc.unconfirmed {
            return None;
        } else if alloc.node != node {
            return self.fence(alloc);
        }
        // On its own node, the allocation shares every volume and disk with its replacement.
        let (_, group) = self.group_of(alloc)?;
        let node = self.node(node)?;
        let until = format_2_fence_end(node, group).filter(|_| node.status == NodeStatus::Ready);
        Some(Fence { until, volume: None })
    }

    /// Whether a replacement of `alloc` on `node` must wait for it.
    pub fn must_await(&self, alloc: &Alloc, node: NodeId, now: Timestamp) -> bool {
        !alloc.has_ended() || self.fence_against(alloc, node).is_some_and(|fence| fence.holds_at(now))
    }

    fn sole_shared_write(&self, alloc: &Alloc, kind: JobKind, group: &Group) -> Option<VolumeId> {
        // Read the current version, since the setting can be added while the replacement waits.
        let current = self.job(&alloc.job).and_then(|record| record.job().group(&alloc.group));
        if current.unwrap_or(group).disconnect.replace_writer {
            return None;
        }
        let mut written = alloc.volumes.iter().filter(|used| used.writes).filter_map(|used| self.volume(used.volume));
        let is_sole = |name: &str| {
            group
                .volumes
                .values()
                .any(|volume| volume.source_of(alloc.index) == name && group.is_sole_writer(kind, volume))
        };
        written
            .find(|volume| matches!(volume.backing, Backing::Shared(_)) && is_sole(&volume.name))
            .map(|volume| volume.id)
    }
}

/// When to stop waiting for a format-2 node's confirmation, since it never reports an allocation that it was not sent.
/// Newer nodes always report, so they get `None`.
fn format_2_fence_end(node: &Node, group: &Group) -> Option<Timestamp> {
    let is_old = node.info.format() < Format::Three;
    is_old.then(|| node.status_since + RETURN_GRACE.saturating_add(group.time_to_stop()))
}
