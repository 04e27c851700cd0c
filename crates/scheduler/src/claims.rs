//! How claims on volumes and sticky disks tie a group's index to nodes, and the notes that explain this in `why`.

use drover_model::alloc::Alloc;
use drover_model::alloc::progress::AllocStatus;
use drover_model::job::{Group, JobKind};
use drover_model::node::{Node, NodeStatus};
use drover_model::reason::{DataNote, NodeRef, VolumeAccess};
use drover_model::volume::{Claim, Claimed, MoveStage, Owner, VolumeRecord, VolumeStatus};
use drover_model::{JobKey, NodeId, Timestamp};
use drover_state::State;

/// How many of the nodes that offer a shared volume a note names.
const NODES_NAMED_MAX: usize = 3;

pub(crate) fn node_ref(state: &State, id: NodeId) -> NodeRef {
    NodeRef { id, name: state.node(id).map_or_else(|| id.short(), |node| node.info.name.clone()) }
}

/// The volumes that `owner` has claimed and must be given again, each with its label in `group`.
pub(crate) fn claimed_volumes<'a>(
    state: &'a State,
    owner: &'a Owner,
    group: &'a Group,
) -> impl Iterator<Item = (&'a str, &'a Claim, &'a VolumeRecord)> {
    group.volumes.iter().filter(|(_, volume)| !volume.disposable).filter_map(|(label, volume)| {
        let claim = state.binding_claim(owner, &volume.source_of(owner.number()))?;
        Some((label.as_str(), &**claim, &**state.volume(claim.volume()?)?))
    })
}

/// Where a service's sticky disk allows its next allocation to go.
pub(crate) enum DiskRule<'a> {
    Anywhere,
    /// To any node that can fetch the disk. A drain or a volume's move takes it along, although `migrate` is off.
    Migrates,
    /// Only to the node that has the disk. If that node is down, the rule expires at `until`.
    Stays {
        claim: &'a Claim,
        node: &'a Node,
        until: Option<Timestamp>,
    },
}

pub(crate) fn disk_rule<'a>(
    state: &'a State,
    owner: &Owner,
    kind: JobKind,
    group: &Group,
    now: Timestamp,
) -> DiskRule<'a> {
    let is_kept = kind == JobKind::Service && group.ephemeral_disk.is_kept();
    let found = is_kept.then(|| state.disk_claim(owner)).flatten().and_then(|claim| {
        let last = state.last_user_of(claim)?;
        Some((claim, last, state.node(last.node)?))
    });
    let Some((claim, last, node)) = found else { return DiskRule::Anywhere };
    let is_elsewhere = |volume: &VolumeRecord| volume.node().is_some_and(|other| other != node.id());
    let follows_volume = claimed_volumes(state, owner, group).any(|(_, _, volume)| is_elsewhere(volume));
    if node.status == NodeStatus::Down {
        let is_given_up = last.progress.status == AllocStatus::Lost && !last.unconfirmed;
        let until = state.disk_wait_end(group, node);
        let waits = !is_given_up && now < until;
        return if waits { DiskRule::Stays { claim, node, until: Some(until) } } else { DiskRule::Anywhere };
    }
    if group.ephemeral_disk.migrate {
        DiskRule::Anywhere
    } else if follows_volume || node.draining().is_some_and(|drain| drain.spec.move_volumes) {
        DiskRule::Migrates
    } else {
        DiskRule::Stays { claim, node, until: None }
    }
}

/// A note for each claim that ties the allocations of `owner` to some nodes.
pub(crate) fn notes(state: &State, owner: &Owner, kind: JobKind, group: &Group, now: Timestamp) -> Vec<DataNote> {
    let volumes = claimed_volumes(state, owner, group).map(|(_, claim, volume)| volume_note(state, claim, volume));
    let disk = match disk_rule(state, owner, kind, group, now) {
        DiskRule::Stays { claim, node, until } => Some(DataNote::Disk {
            owner: owner.name(),
            claim: claim.id,
            node: node_ref(state, node.id()),
            wait: until.map(|until| until.since(now)),
        }),
        DiskRule::Anywhere | DiskRule::Migrates => None,
    };
    volumes.chain(disk).collect()
}

fn volume_note(state: &State, claim: &Claim, volume: &VolumeRecord) -> DataNote {
    let offering = || state.nodes_offering(volume.id);
    let latest_move = state.moves_of(volume.id).max_by_key(|volume_move| volume_move.created.index);
    let access = match (volume.status, volume.node(), latest_move) {
        (VolumeStatus::Moving(_), _, Some(moving)) => VolumeAccess::MovingTo(node_ref(state, moving.to)),
        _ if offering().next().is_none() => VolumeAccess::NotOffered,
        (VolumeStatus::Ready, None, _) => VolumeAccess::Shared,
        (VolumeStatus::Ready, Some(node), _) if !state.node_is_up(node) => VolumeAccess::NodeDown,
        (VolumeStatus::Ready, Some(_), latest) => match latest.map(|volume_move| &volume_move.stage) {
            Some(MoveStage::Failed(why)) => VolumeAccess::Local { failure: Some(why.clone()) },
            _ => VolumeAccess::Local { failure: None },
        },
        (status, ..) => VolumeAccess::Busy(status),
    };
    let nodes: Vec<_> = match volume.node() {
        Some(node) => vec![node],
        None => offering().take(NODES_NAMED_MAX).collect(),
    };
    DataNote::Volume {
        owner: claim.owner.name(),
        claim: claim.id,
        id: volume.id,
        name: volume.name.clone(),
        nodes: nodes.into_iter().map(|node| node_ref(state, node)).collect(),
        access,
    }
}

/// A note if `alloc` may still be running, and so its replacement is fenced: on `node`, or with `None` on any other.
pub(crate) fn fence_note(state: &State, alloc: &Alloc, node: Option<NodeId>, now: Timestamp) -> Option<DataNote> {
    let fence = match node {
        Some(node) => state.fence_against(alloc, node),
        None => state.fence(alloc).filter(|fence| fence.volume.is_some()),
    };
    let fence = fence.filter(|fence| fence.holds_at(now))?;
    Some(DataNote::Unconfirmed {
        alloc: alloc.id,
        node: node_ref(state, alloc.node),
        volume: fence.volume.and_then(|id| state.volume(id)).map(|volume| volume.name.clone()),
        wait: fence.until.map(|until| until.since(now)),
    })
}

/// A note on where the old data is, for each index of `job` that has had to start with an empty sticky disk.
pub(crate) fn disks_left_behind<'a>(
    state: &'a State,
    job: &JobKey,
) -> impl Iterator<Item = (&'a Claim, DataNote)> + use<'a> {
    let left = state.claims_of_job(job).filter(|claim| matches!(claim.data, Claimed::LeftBehind { .. }));
    left.filter_map(|claim| {
        let last = state.last_user_of(claim)?;
        if state.disk_claim(&claim.owner).is_none() {
            return Some((&**claim, unused_note(state, claim, last.node)));
        }
        let node = node_ref(state, last.node);
        Some((&**claim, DataNote::LeftBehind { owner: claim.owner.name(), claim: claim.id, alloc: last.id, node }))
    })
}

/// A note on the host paths that the containers of `alloc` write to, and would not find on another node.
pub(crate) fn paths_left(state: &State, alloc: &Alloc) -> Option<DataNote> {
    let paths: Vec<_> = state.group_of(alloc)?.1.writable_on_node().into_iter().collect();
    (!paths.is_empty()).then(|| DataNote::PathsLeft { owner: alloc.name(), node: node_ref(state, alloc.node), paths })
}

/// The data that stays on `node` when its allocations leave, each note with its job.
///
/// With `moves_volumes`, data that a drain with `-move-volumes` takes along is left out.
pub fn data_staying_on(state: &State, node: NodeId, moves_volumes: bool, now: Timestamp) -> Vec<(JobKey, DataNote)> {
    let mut staying = Vec::new();
    for claim in state.claims_on_node(node) {
        let owner = &claim.owner;
        let running = state.job(&owner.job).filter(|record| !record.current.stopped).map(|record| record.job());
        let group = running.and_then(|job| job.group(&owner.group)).filter(|group| owner.number() < group.count);
        let note = match (&claim.data, running.zip(group)) {
            (Claimed::Volume { .. }, Some(_)) if moves_volumes => None,
            (Claimed::Volume { id, .. }, Some(_)) => state.volume(*id).map(|volume| volume_note(state, claim, volume)),
            (Claimed::Disk { .. }, Some((job, group))) => {
                let stays = matches!(disk_rule(state, owner, job.kind, group, now), DiskRule::Stays { .. });
                (stays && !moves_volumes).then(|| disk_note(state, claim, node))
            }
            (Claimed::Volume { .. } | Claimed::Disk { .. }, None) => Some(unused_note(state, claim, node)),
            (Claimed::LeftBehind { .. }, _) => {
                disks_left_behind(state, &owner.job).find(|(left, _)| left.id == claim.id).map(|(_, note)| note)
            }
        };
        staying.extend(note.map(|note| (owner.job.clone(), note)));
    }
    let is_service = |alloc: &Alloc| state.group_of(alloc).is_some_and(|(kind, _)| kind == JobKind::Service);
    for alloc in state.allocs_on_node(node).filter(|alloc| alloc.is_live() && is_service(alloc)) {
        staying.extend(paths_left(state, alloc).map(|note| (alloc.job.clone(), note)));
    }
    staying.sort_by(|(one, _), (other, _)| one.cmp(other));
    staying
}

/// The claims whose data a drain was to move off `node`, which a service needs and which is still only there.
pub fn data_not_arrived<'a>(state: &'a State, node: &'a Node) -> impl Iterator<Item = &'a Claim> {
    let moves_all = node.drain.as_ref().is_some_and(|drain| drain.spec.move_volumes);
    let is_needed = move |claim: &Claim| {
        let job = state.job(&claim.owner.job).filter(|record| !record.current.stopped)?.job();
        let group = job.group(&claim.owner.group).filter(|group| claim.owner.number() < group.count)?;
        let was_to_move = match claim.data {
            Claimed::Volume { .. } => moves_all && claim.is_wanted_by(job.kind, group),
            Claimed::Disk { .. } => {
                let has_arrived = state.alloc(claim.alloc).is_some_and(|next| next.is_live() && next.is_parked());
                (moves_all || group.ephemeral_disk.migrate) && !has_arrived && state.last_user_of(claim)?.has_ended()
            }
            Claimed::LeftBehind { .. } => false,
        };
        Some(job.kind == JobKind::Service && was_to_move)
    };
    state.claims_on_node(node.id()).map(|claim| &**claim).filter(move |claim| is_needed(claim) == Some(true))
}

fn unused_note(state: &State, claim: &Claim, node: NodeId) -> DataNote {
    let volume = claim.volume().and_then(|id| state.volume(id)).map(|volume| volume.name.clone());
    DataNote::Unused { owner: claim.owner.name(), claim: claim.id, node: node_ref(state, node), volume }
}

fn disk_note(state: &State, claim: &Claim, node: NodeId) -> DataNote {
    DataNote::Disk { owner: claim.owner.name(), claim: claim.id, node: node_ref(state, node), wait: None }
}
