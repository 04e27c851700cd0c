//! Host volumes, their claims and their moves.

use std::collections::BTreeMap;
use std::path::Path;

use drover_model::node::Node;
use drover_model::volume::{
    AccessMode, Backing, Claim, Claimed, FILE_SYSTEM, HostVolume, MKDIR, MoveStage, VolumeMove, VolumeRecord,
    VolumeStatus,
};
use drover_model::{AllocId, ClaimId, Index, MoveId, NodeId, Stamp, VolumeId};
use drover_server::{MoveProgress, MoveStep};
use drover_state::State;
use serde::Serialize;

use super::Text;
use crate::form::Described;

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct HostVolumeView<'a> {
    #[serde(rename = "ID")]
    id: VolumeId,
    name: &'a str,
    /// Empty for a static volume, which is offered to every namespace.
    namespace: &'a str,
    #[serde(rename = "PluginID")]
    plugin_id: &'a str,
    /// Empty for a shared volume.
    #[serde(rename = "NodeID")]
    node_id: Text<NodeId>,
    node_pool: &'a str,
    state: &'static str,
    host_path: &'a Path,
    capacity_bytes: u64,
    requested_capabilities: Vec<VolumeCapabilityView>,
    parameters: BTreeMap<String, String>,
    /// `dynamic`, `registered`, `static` or `shared`.
    kind: &'static str,
    /// Why it is not `ready`.
    state_description: String,
    create_time: i64,
    modify_time: i64,
    create_index: Index,
    modify_index: Index,
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct VolumeCapabilityView {
    access_mode: AccessMode,
    attachment_mode: &'static str,
}

impl<'a> HostVolumeView<'a> {
    pub(crate) fn new(state: &'a State, volume: &'a VolumeRecord) -> Self {
        let offering = || state.nodes_offering(volume.id);
        let node = volume.node().or_else(|| offering().next()).and_then(|id| state.node(id));
        let folder = match &volume.backing {
            Backing::Local { folder, .. } => Some(folder),
            Backing::Shared(_) => node.and_then(|node| node.info.volumes.get(&volume.name)),
        };
        let (status, state_description) = match volume.status {
            VolumeStatus::Ready if offering().any(|id| state.node_is_up(id)) => ("ready", String::new()),
            VolumeStatus::Ready if offering().next().is_some() => ("unavailable", "its node is down".into()),
            VolumeStatus::Ready => ("unavailable", "no node offers it".into()),
            VolumeStatus::Receiving(_) => ("pending", volume.status.to_string()),
            status => ("unavailable", status.to_string()),
        };
        let view = Self::of_folder(volume.id, &volume.name, folder, (volume.created, volume.modified));
        Self {
            node_id: Text(volume.node()),
            node_pool: node.filter(|_| volume.node().is_some()).map_or("", |node| &node.info.pool),
            state: status,
            state_description,
            ..view
        }
    }

    /// A dynamic volume as an event shows it: as its node described it at that moment.
    pub(crate) fn of_event(node: &'a Node, name: &'a str) -> Option<Self> {
        let folder = node.info.volumes.get(name)?;
        let view = Self::of_folder(folder.id(node.id(), name), name, Some(folder), (node.created, node.modified));
        Some(Self { node_id: Text(Some(node.id())), node_pool: &node.info.pool, ..view })
    }

    fn of_folder(
        id: VolumeId,
        name: &'a str,
        folder: Option<&'a HostVolume>,
        (created, modified): (Stamp, Stamp),
    ) -> Self {
        let dynamic = folder.and_then(|folder| folder.dynamic.as_ref());
        let modes = dynamic.iter().flat_map(|it| &it.modes);
        let kind = match dynamic {
            Some(dynamic) if dynamic.registered => "registered",
            Some(_) => "dynamic",
            None if folder.is_some_and(|folder| folder.sharing.is_none()) => "static",
            None => "shared",
        };
        Self {
            id,
            name,
            namespace: dynamic.map_or("", |it| &it.namespace),
            plugin_id: if kind == "dynamic" { MKDIR } else { "" },
            node_id: Text(None),
            node_pool: "",
            state: "ready",
            host_path: folder.map_or(Path::new(""), |folder| &folder.path),
            capacity_bytes: 0,
            requested_capabilities: modes
                .map(|&access_mode| VolumeCapabilityView { access_mode, attachment_mode: FILE_SYSTEM })
                .collect(),
            parameters: dynamic.map(|it| it.parameters.clone()).unwrap_or_default(),
            kind,
            state_description: String::new(),
            create_time: dynamic.map_or(created.at, |it| it.created).0,
            modify_time: modified.at.0,
            create_index: created.index,
            modify_index: modified.index,
        }
    }
}

/// Nomad's `TaskGroupHostVolumeClaim`. The claim on a sticky disk has no volume.
#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct VolumeClaimView<'a> {
    #[serde(rename = "ID")]
    id: ClaimId,
    namespace: &'a str,
    #[serde(rename = "JobID")]
    job_id: &'a str,
    task_group_name: &'a str,
    alloc_index: u32,
    #[serde(rename = "AllocID")]
    alloc_id: AllocId,
    /// `volume`, `disk`, or `old-disk` for one that a replacement had to start without.
    kind: &'static str,
    #[serde(rename = "VolumeID")]
    volume_id: Text<VolumeId>,
    volume_name: &'a str,
    /// The node that has the data; empty for a shared volume.
    #[serde(rename = "NodeID")]
    node_id: Text<NodeId>,
    node_name: &'a str,
    create_index: Index,
    modify_index: Index,
}

impl<'a> VolumeClaimView<'a> {
    pub(crate) fn new(state: &'a State, claim: &'a Claim) -> Self {
        let (kind, volume_name, alloc) = match &claim.data {
            Claimed::Volume { source, .. } => ("volume", source.as_str(), None),
            Claimed::Disk { .. } => ("disk", "", None),
            Claimed::LeftBehind { .. } => ("old-disk", "", state.last_user_of(claim)),
        };
        let node = state.node_of_claim(claim);
        Self {
            id: claim.id,
            namespace: &claim.owner.job.namespace,
            job_id: &claim.owner.job.id,
            task_group_name: &claim.owner.group,
            alloc_index: claim.owner.number(),
            alloc_id: alloc.map_or(claim.alloc, |alloc| alloc.id),
            kind,
            volume_id: Text(claim.volume()),
            volume_name,
            node_id: Text(node),
            node_name: node.and_then(|id| state.node(id)).map_or("", |node| &node.info.name),
            create_index: claim.created.index,
            modify_index: claim.modified.index,
        }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct VolumeMoveView<'a> {
    #[serde(rename = "ID")]
    id: MoveId,
    #[serde(rename = "FromNodeID")]
    from: NodeId,
    #[serde(rename = "ToNodeID")]
    to: NodeId,
    volumes: Vec<MovedVolumeView<'a>>,
    /// `running`, `complete`, `failed` or `canceled`.
    status: &'static str,
    error: &'a str,
    /// While it runs: `preparing`, `queued`, `stopping`, `copying` or `verifying`.
    step: Option<MoveStep>,
    copied_bytes: u64,
    total_bytes: u64,
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct MovedVolumeView<'a> {
    name: &'a str,
    #[serde(rename = "SourceID")]
    source: VolumeId,
    #[serde(rename = "TargetID")]
    target: VolumeId,
}

impl<'a> VolumeMoveView<'a> {
    pub(crate) fn new(state: &'a State, record: &'a VolumeMove, progress: Option<MoveProgress>) -> Self {
        let (status, error) = match &record.stage {
            MoveStage::Preparing | MoveStage::Copying => ("running", ""),
            MoveStage::Complete => ("complete", ""),
            MoveStage::Failed(why) => ("failed", why.as_str()),
            MoveStage::Canceled => ("canceled", ""),
        };
        let name = |id| state.volume(id).map_or("", |volume| &volume.name);
        let volumes =
            record.volumes.iter().map(|&(source, target)| MovedVolumeView { name: name(source), source, target });
        let progress = progress.unwrap_or_default();
        Self {
            id: record.id,
            from: record.from,
            to: record.to,
            volumes: volumes.collect(),
            status,
            error,
            step: record.is_active().then_some(progress.step),
            copied_bytes: progress.copied_bytes,
            total_bytes: progress.total_bytes,
        }
    }
}
