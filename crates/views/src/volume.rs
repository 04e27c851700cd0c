//! Host volumes, their claims and their moves.

use drover_model::node::Node;
use drover_model::volume::{
    self as model, Backing, Claim, Claimed, FILE_SYSTEM, MKDIR, MoveStage, VolumeRecord, VolumeStatus,
};
use drover_model::{Stamp, VolumeId};
use drover_server::MoveProgress;
use drover_state::State;
use drover_wire::volume::{
    ClaimKind, HostVolume, MoveStatus, MoveStep, MovedVolume, VolumeCapability, VolumeClaim, VolumeKind, VolumeMove,
    VolumeState,
};

pub fn full(state: &State, volume: &VolumeRecord) -> HostVolume {
    let offering = || state.nodes_offering(volume.id);
    let node = volume.node().or_else(|| offering().next()).and_then(|id| state.node(id));
    let described = match &volume.backing {
        Backing::Local { host_volume: folder, .. } => Some(folder),
        Backing::Shared(_) => node.and_then(|node| node.info.volumes.get(&volume.name)),
    };
    let (volume_state, state_description) = match volume.status {
        VolumeStatus::Ready if offering().any(|id| state.node_is_up(id)) => (VolumeState::Ready, String::new()),
        VolumeStatus::Ready if offering().next().is_some() => (VolumeState::Unavailable, "its node is down".into()),
        VolumeStatus::Ready => (VolumeState::Unavailable, "no node offers it".into()),
        VolumeStatus::Receiving(_) => (VolumeState::Pending, volume.status.to_string()),
        status => (VolumeState::Unavailable, status.to_string()),
    };
    let own_node = node.filter(|_| volume.node().is_some());
    HostVolume {
        node_id: volume.node(),
        node_pool: own_node.map(|node| node.info.pool.clone()).unwrap_or_default(),
        state: volume_state,
        state_description,
        ..without_node(volume.id, &volume.name, described, volume.created, volume.modified)
    }
}

/// The volume as `node` describes it, which is all that an event has.
pub(crate) fn as_described(node: &Node, name: &str) -> Option<HostVolume> {
    let described = node.info.volumes.get(name)?;
    let view = without_node(described.id(node.id(), name), name, Some(described), node.created, node.modified);
    Some(HostVolume { node_id: Some(node.id()), node_pool: node.info.pool.clone(), ..view })
}

fn without_node(
    id: VolumeId,
    name: &str,
    described: Option<&model::HostVolume>,
    created: Stamp,
    modified: Stamp,
) -> HostVolume {
    let dynamic = described.and_then(|described| described.dynamic.as_ref());
    let kind = match dynamic {
        Some(dynamic) if dynamic.registered => VolumeKind::Registered,
        Some(_) => VolumeKind::Dynamic,
        None if described.is_some_and(|described| described.sharing.is_none()) => VolumeKind::Static,
        None => VolumeKind::Shared,
    };
    let modes = dynamic.iter().flat_map(|dynamic| &dynamic.modes);
    HostVolume {
        id,
        name: name.to_owned(),
        namespace: dynamic.map(|dynamic| dynamic.namespace.clone()).unwrap_or_default(),
        plugin_id: if kind == VolumeKind::Dynamic { MKDIR.into() } else { String::new() },
        node_id: None,
        node_pool: String::new(),
        state: VolumeState::Ready,
        host_path: described.map(|described| described.path.clone()).unwrap_or_default(),
        capacity_bytes: 0,
        requested_capabilities: modes
            .map(|&access_mode| VolumeCapability { access_mode, attachment_mode: FILE_SYSTEM.into() })
            .collect(),
        parameters: dynamic.map(|dynamic| dynamic.parameters.clone()).unwrap_or_default(),
        kind,
        state_description: String::new(),
        create_time: dynamic.map_or(created.at, |dynamic| dynamic.created),
        modify_time: modified.at,
        create_index: created.index,
        modify_index: modified.index,
    }
}

pub fn claim(state: &State, claim: &Claim) -> VolumeClaim {
    let (kind, volume_name, last_user) = match &claim.data {
        Claimed::Volume { source, .. } => (ClaimKind::Volume, source.as_str(), None),
        Claimed::Disk { .. } => (ClaimKind::Disk, "", None),
        Claimed::LeftBehind { .. } => (ClaimKind::OldDisk, "", state.last_user_of(claim)),
    };
    let node_id = state.node_of_claim(claim);
    VolumeClaim {
        id: claim.id,
        namespace: claim.owner.job.namespace.clone(),
        job_id: claim.owner.job.id.clone(),
        task_group_name: claim.owner.group.clone(),
        alloc_index: claim.owner.number(),
        alloc_id: last_user.map_or(claim.alloc, |alloc| alloc.id),
        kind,
        volume_id: claim.volume(),
        volume_name: volume_name.to_owned(),
        node_id,
        node_name: node_id.and_then(|id| state.node(id)).map(|node| node.info.name.clone()).unwrap_or_default(),
        create_index: claim.created.index,
        modify_index: claim.modified.index,
    }
}

pub fn volume_move(state: &State, record: &model::VolumeMove, progress: Option<MoveProgress>) -> VolumeMove {
    let (status, error) = match &record.stage {
        MoveStage::Preparing | MoveStage::Copying => (MoveStatus::Running, ""),
        MoveStage::Complete => (MoveStatus::Complete, ""),
        MoveStage::Failed(cause) => (MoveStatus::Failed, cause.as_str()),
        MoveStage::Canceled => (MoveStatus::Canceled, ""),
    };
    let volumes = record.volumes.iter().map(|&(source_id, target_id)| {
        let name = state.volume(source_id).map(|volume| volume.name.clone()).unwrap_or_default();
        MovedVolume { name, source_id, target_id }
    });
    let progress = progress.unwrap_or_default();
    let step = match progress.step {
        drover_server::MoveStep::Preparing => MoveStep::Preparing,
        drover_server::MoveStep::Queued => MoveStep::Queued,
        drover_server::MoveStep::Stopping => MoveStep::Stopping,
        drover_server::MoveStep::Copying => MoveStep::Copying,
        drover_server::MoveStep::Verifying => MoveStep::Verifying,
    };
    VolumeMove {
        id: record.id,
        from_node_id: record.from,
        to_node_id: record.to,
        volumes: volumes.collect(),
        status,
        error: error.to_owned(),
        step: record.is_active().then_some(step),
        copied_bytes: progress.copied_bytes,
        total_bytes: progress.total_bytes,
    }
}
