//! Volumes, their mounts, and disks that follow an allocation.

use std::path::{Component, Path};

use super::names::clashes;
use crate::job::problem::Problems;
use crate::job::{FieldPath, FsIsolation, Group, Job, JobKind, Propagation, Task, Volume, VolumeKind};
use crate::volume::{AccessMode, FILE_SYSTEM};

pub(super) fn check(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    for (name, volume) in group.volumes.iter().filter(|(_, volume)| volume.kind == VolumeKind::Host) {
        let path = path.field("Volumes").field(name);
        if !volume.name.is_empty() && volume.name != *name {
            problems.warning(path.field("Name"), format_args!("mounts know this volume by its key, {name:?}"));
        }
        check_volume(job, volume, &path, problems);
    }
    for (path, task) in path.each("Tasks", &group.tasks) {
        check_mounts(group, task, &path, problems);
    }
    problems.require(
        !(group.ephemeral_disk.is_kept() && group.migrate.overlap),
        path.field("Migrate").field("Overlap"),
        "two copies cannot `overlap` if the new one takes over the old one's disk",
    );
    check_one_writer(job, group, path, problems);
}

/// A canary, and a move with `overlap`, run an allocation beside the one that it replaces.
fn check_one_writer(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    if job.kind != JobKind::Service {
        return;
    }
    let has_canary = group.update.canary > 0 && group.update.max_parallel > 0;
    let canary = path.field("Update").field("Canary");
    if has_canary && group.ephemeral_disk.is_kept() {
        problems
            .error(
                canary.clone(),
                "a canary runs beside the allocation that has the sticky disk, so it would start empty",
            )
            .help("remove `canary`, or `sticky` and `migrate` from `ephemeral_disk`");
    }
    let Some(volume) = group.unshareable_volume(job.kind) else { return };
    let overlap = path.field("Migrate").field("Overlap");
    let settings = [(has_canary, canary, "canary"), (group.migrate.overlap, overlap, "overlap")];
    for (_, path, setting) in settings.into_iter().filter(|(is_set, ..)| *is_set) {
        problems.error(path, format_args!("`{setting}` would run a second writer of volume {:?}", volume.name)).help(
            format_args!(
                "remove `{setting}`, make the volume `read_only`, or if two writers are safe give it \
                 `access_mode = \"{}\"`",
                AccessMode::MultiWriter
            ),
        );
    }
}

fn check_volume(job: &Job, volume: &Volume, path: &FieldPath, problems: &mut Problems) {
    problems.require(!volume.source.is_empty(), path.field("Source"), "a volume needs a `source`");
    if volume.source.contains("${") {
        problems
            .error(path.field("Source"), "a volume's `source` decides the placement, so it cannot hold a reference")
            .help("for a volume for each copy, write `per_alloc = true`");
    }
    if let Some(Err(unknown)) = volume.access_mode.as_ref().map(|mode| mode.parse::<AccessMode>()) {
        problems.error(path.field("AccessMode"), unknown);
    }
    problems.require(
        volume.attachment_mode.as_ref().is_none_or(|mode| mode == FILE_SYSTEM),
        path.field("AttachmentMode"),
        format_args!("a host volume is attached only as {FILE_SYSTEM:?}"),
    );
    problems.require(
        volume.mount_options.is_none(),
        path.field("MountOptions"),
        "a host volume has no `mount_options`",
    );
    problems.require(
        !(volume.sticky && volume.disposable),
        path.field("Disposable"),
        "a volume cannot be both `sticky` and `disposable`",
    );
    problems.require(
        !(volume.per_alloc && job.kind.is_system()),
        path.field("PerAlloc"),
        "the copies of a system job have no numbers for `per_alloc`",
    );
}

fn check_mounts(group: &Group, task: &Task, path: &FieldPath, problems: &mut Problems) {
    let mounts: Vec<_> = path.each("VolumeMounts", &task.volume_mounts).collect();
    for (path, mount) in &mounts {
        if task.is_known_to_be_unisolated() {
            let message = format_args!("a {} task sees its node's own folders, and can mount nothing", task.driver);
            problems.error(path.clone(), message).help("use the exec driver, or the volume's path on the node");
        }
        if !mount.volume.contains("${") && !group.volumes.contains_key(&mount.volume) {
            problems
                .error(path.field("Volume"), format_args!("group {:?} has no volume {:?}", group.name, mount.volume))
                .help(format_args!("declare it: `volume {:?} {{ source = \"...\" }}`", mount.volume))
                .suggest(&mount.volume, group.volumes.keys().map(String::as_str));
        }
        problems.require(
            target_components(&mount.destination).is_some(),
            path.field("Destination"),
            "`destination` must name a place below `/`, without `..`",
        );
        if task.capabilities().fs_isolation == FsIsolation::Chroot {
            let only_containers = |what| format!("only a container's mount can have {what}");
            let is_one_way = mount.propagation_mode != Propagation::Bidirectional;
            problems.require(is_one_way, path.field("PropagationMode"), only_containers("bidirectional propagation"));
            problems.require(
                mount.selinux_label.is_none(),
                path.field("SELinuxLabel"),
                only_containers("an SELinux label"),
            );
        }
    }
    for (_, (path, second)) in clashes(&mounts, |(_, mount)| target_components(&mount.destination)) {
        problems
            .error(path.field("Destination"), format_args!("a volume is mounted at {:?} already", second.destination));
    }
}

/// The names on the way from `/`, if there are any and none leads up.
fn target_components(destination: &str) -> Option<Vec<Component<'_>>> {
    let steps =
        Path::new(destination).components().filter(|step| !matches!(step, Component::RootDir | Component::CurDir));
    Some(steps.collect::<Vec<_>>()).filter(|steps| !steps.is_empty() && !steps.contains(&Component::ParentDir))
}
