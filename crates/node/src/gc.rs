//! Removes what finished allocations leave on the node.

use std::sync::Arc;

use drover_model::progress::Progress;

use crate::blocking::blocking;
use crate::site::Site;
use crate::work::Work;

/// Whether the disk of the allocations' folders is fuller than the settings allow.
pub(crate) fn disk_is_tight(site: &Site) -> bool {
    let Ok(disk) = rustix::fs::statvfs(&site.config.alloc_dir) else { return false };
    let over = |total: u64, free: u64, percent_max: f64| {
        100.0 * total.saturating_sub(free) as f64 > percent_max * total as f64
    };
    let gc = &site.config.gc;
    over(disk.f_blocks, disk.f_bfree, gc.disk_percent_max) || over(disk.f_files, disk.f_ffree, gc.inode_percent_max)
}

/// Whether it still has the data of a sticky disk, which must not go merely to make room.
pub(crate) fn awaits_heir(site: &Site, work: &Work) -> bool {
    work.group().ephemeral_disk.is_kept() && !site.folders(work.id()).bequest(std::iter::empty()).is_empty()
}

/// The node's own record goes last, so that an agent which dies halfway does it all again.
pub(crate) async fn collect(site: Arc<Site>, work: Arc<Work>, last: Progress) {
    let (id, folders) = (work.id(), site.folders(work.id()));
    site.ground.clear(&site, id).await;
    if let Err(error) = blocking(move || folders.remove()).await {
        tracing::warn!("cannot remove the folder of allocation {}: {error}", id.short());
    }
    for task in &work.group().tasks {
        if let Ok(driver) = site.driver(&work, &task.name) {
            driver.forget(work.key(&task.name)).await;
        }
    }
    if let Err(error) = site.store.collect(id, &last).await {
        tracing::warn!("{error}");
    }
}
