//! Who may see a volume, and who may read or change its files.

use std::sync::Arc;

use drover_model::acl::{Capability, Resource};
use drover_model::volume::VolumeRecord;
use drover_model::{Viewer, VolumeId};
use drover_state::State;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::AuditObject;

/// The volume that the path names. A static volume is part of its node, so it is seen by those who may read nodes.
pub(super) fn find(cx: &Context, state: &State) -> Result<Arc<VolumeRecord>> {
    let id: VolumeId = cx.id()?;
    let visible = state.volume(id).filter(|volume| match volume.namespace() {
        Some(namespace) => namespace == cx.namespace(),
        None => cx.caller.reads_nodes(),
    });
    visible.cloned().ok_or_else(|| Error::not_found(format_args!("volume {id}")))
}

/// Like [`find`], for a caller who reads or changes the volume's files.
pub(super) fn find_for_files(cx: &Context, mount: Capability) -> Result<Arc<VolumeRecord>> {
    let volume = find(cx, &cx.state.with_volume_records())?;
    audit_as_volume(cx, cx.namespace(), &volume.name);
    require_files(cx, &volume, mount).map(|()| volume)
}

/// Requires what a job would need to mount the volume. A static one may hold any namespace's data, so it also takes the
/// right to change nodes.
pub(super) fn require_files(cx: &Context, volume: &VolumeRecord, mount: Capability) -> Result<()> {
    cx.caller.require(mount, &Resource::HostVolume, &volume.name)?;
    match volume.namespace() {
        Some(namespace) => cx.caller.require_in(namespace, Capability::HostVolumeWrite),
        None => cx.caller.require(Capability::Write, &Resource::Node, ""),
    }
}

/// Names the volume in the audit trail. No command does, because the volume's node makes the change.
pub(super) fn audit_as_volume(cx: &Context, namespace: &str, name: &str) {
    cx.audit_object
        .get_or_init(|| AuditObject { namespace: Some(namespace.to_owned()), name: format!("volume {name}") });
}
