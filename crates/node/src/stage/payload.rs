//! `dispatch_payload`: what a dispatch brought, as a file in the task's `local` folder.

use super::{Access, Place};
use crate::driver::Setup;

/// A dispatch without a payload leaves no file.
pub(super) fn write(setup: &Setup) -> Result<(), String> {
    let payload = setup.work.placement.origin.as_ref().map(|origin| &origin.payload).filter(|it| !it.is_empty());
    let Some((payload, block)) = payload.zip(setup.task.dispatch_payload.as_ref()) else { return Ok(()) };
    let (path, user) = (block.path(), setup.user.as_ref());
    let access = Access { mode: 0o644, uid: user.map(|user| user.uid), gid: user.map(|user| user.gid) };
    let place = Place::new(&setup.folders, &setup.task.name, &path).map_err(std::io::Error::other);
    let written = place.and_then(|place| place.write(payload, access));
    written.map_err(|error| format!("cannot write its payload to {path}: {error}"))
}
