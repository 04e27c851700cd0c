//! Removes what finished allocations leave on the node.

mod collector;
mod policy;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use drover_model::progress::Progress;

pub(crate) use self::collector::Collector;
pub(crate) use self::policy::Pressure;
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::folders::{self, Folders};
use crate::site::Site;

/// Where an allocation may have data for the one that replaces it. Only a sticky or migrating disk has any.
fn data(folders: &Folders, work: &Allocation) -> Vec<PathBuf> {
    let group = work.group();
    if !group.ephemeral_disk.is_kept() {
        return Vec::new();
    }
    folders.data(group.tasks.iter().map(|task| task.name.as_str()))
}

/// Whether it still has such data, which must not go merely to make room. A folder that cannot be read may have some.
pub(crate) fn keeps_data(site: &Site, work: &Allocation) -> bool {
    data(&site.folders(work.id()), work).iter().any(|path| match path.symlink_metadata() {
        Ok(found) => found.is_dir(),
        Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
    })
}

/// The node's own record goes last, so that an agent which dies halfway does it all again.
pub(crate) async fn collect(site: Arc<Site>, work: Arc<Allocation>, last: Progress) {
    let (id, folders) = (work.id(), site.folders(work.id()));
    site.ground.clear(&site, id).await;
    if let Err(error) = blocking(move || folders::remove(&folders.root)).await {
        tracing::warn!("cannot remove the folder of allocation {}: {error}", id.short());
    }
    for task in &work.group().tasks {
        if let Ok(driver) = site.driver(&work, &task.name) {
            driver.forget(work.task_key(&task.name)).await;
        }
    }
    if let Err(error) = site.store.collect(id, &last).await {
        tracing::warn!("{error}");
    }
}
