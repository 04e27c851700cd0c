//! What a container has mounted: its task's directories, the group's volumes, and what its `config` asks for.

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, Path, PathBuf};

use bollard::models::{
    Mount as ApiMount, MountBindOptions, MountTmpfsOptions, MountType, MountVolumeOptions,
    MountVolumeOptionsDriverConfig,
};
use drover_driver::{Mount, TaskDirs};
use drover_model::job::{Bind, DockerConfig, DockerMount, MountKind, Propagation, VolumeOptions};
use drover_model::plugin::DockerPlugin;
use rustix::fs::{Mode, OFlags};

use super::convert::{hash_map, signed};
use super::error::SpecError;
use crate::pins::{Pins, open_without_links};

/// Docker's `Binds` and `Mounts`.
#[derive(Default)]
pub(super) struct Mounts {
    pub binds: Vec<String>,
    pub mounts: Vec<ApiMount>,
    targets: BTreeSet<PathBuf>,
}

/// Finds the sources of a task's mounts. Its methods block.
pub(super) struct MountSources<'a> {
    pub dirs: &'a TaskDirs,
    pub plugin: &'a DockerPlugin,
    pub pins: Option<&'a Pins>,
}

impl MountSources<'_> {
    /// Where a path leads from the task's directory. Tasks can plant links there, so it is judged by where it ends.
    pub(super) fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf, SpecError> {
        let path = path.as_ref();
        let real = real_path(&self.dirs.task.join(path))
            .map_err(|cause| SpecError::ResolvePath { path: path.into(), cause })?;
        if real.starts_with(&self.dirs.alloc) || self.plugin.allow_host_paths {
            Ok(real)
        } else {
            Err(SpecError::OutsideAllocation { path: path.into() })
        }
    }

    /// The path to give Docker for a mount of `path`.
    fn source(&self, path: impl AsRef<Path>) -> Result<PathBuf, SpecError> {
        let path = path.as_ref();
        if path.is_absolute() && self.plugin.allow_host_paths {
            return Ok(path.into());
        }
        let real = self.resolve(path)?;
        match self.pins {
            Some(pins) => pins.pin(&real).map_err(|cause| SpecError::Pin { path: path.into(), cause }),
            None => Ok(real),
        }
    }

    /// Returns the directories that every task has, each with its target.
    ///
    /// A container may run as any user, so these are opened to all, behind a directory that only the agent may enter.
    fn open_task_dirs(&self) -> Result<[(PathBuf, &'static str); 3], SpecError> {
        let local = self.dirs.task.join("local");
        let secrets = self.dirs.task.join("secrets");
        for (path, mode) in [(&self.dirs.task, 0o700), (&local, 0o777), (&secrets, 0o777)] {
            set_dir_mode(path, mode).map_err(|cause| SpecError::UseDir { path: path.clone(), cause })?;
        }
        Ok([(self.dirs.shared.clone(), "/alloc"), (local, "/local"), (secrets, "/secrets")])
    }

    /// What the `config` mounts comes first, and replaces a task directory or a network file at the same target.
    pub(super) fn all_mounts(&self, config: &DockerConfig, node_mounts: Vec<Mount>) -> Result<Mounts, SpecError> {
        let task_dirs = self.open_task_dirs()?;
        let selinux_label = self.plugin.selinux_label.as_deref();
        let mut all = Mounts::default();
        for volume in &config.volumes {
            let Bind { source, target, options } = Bind::read(volume).ok_or(SpecError::VolumeSyntax)?;
            let is_named_volume = config.volume_driver.is_some() && !source.contains('/');
            let source = if is_named_volume { source.into() } else { self.source(source)? };
            all.bind(&source, target.as_ref(), [options, selinux_label])?;
        }
        for mount in config.mount.iter().chain(&config.mounts) {
            all.targets.insert(mount.target.clone().into());
            all.mounts.push(self.api_mount(mount)?);
        }
        for Mount { source, target, read_only, propagation, selinux_label, .. } in node_mounts {
            let propagation = match propagation {
                Propagation::Private => None,
                Propagation::HostToTask => Some("rslave"),
                Propagation::Bidirectional => Some("rshared"),
            };
            let is_replaced = target.starts_with("/etc") && all.targets.contains(&target);
            if !is_replaced {
                all.bind(&source, &target, [read_only.then_some("ro"), propagation, selinux_label.as_deref()])?;
            }
        }
        for (source, target) in task_dirs {
            if !all.targets.contains(Path::new(target)) {
                all.bind(&self.source(source)?, target.as_ref(), [selinux_label])?;
            }
        }
        Ok(all)
    }

    fn api_mount(&self, mount: &DockerMount) -> Result<ApiMount, SpecError> {
        let base = ApiMount {
            source: Some(mount.source.clone()),
            target: Some(mount.target.clone()),
            read_only: Some(mount.readonly),
            ..ApiMount::default()
        };
        Ok(match mount.kind {
            MountKind::Bind => {
                let source = Some(self.source(&mount.source)?.display().to_string());
                let expected = "private, rprivate, shared, rshared, slave or rslave";
                let propagation = mount.bind_options.propagation.as_deref().map(str::parse).transpose();
                let propagation = propagation.map_err(|_| SpecError::UnknownWord { key: "propagation", expected })?;
                let options = MountBindOptions { propagation, ..MountBindOptions::default() };
                ApiMount { typ: Some(MountType::BIND), source, bind_options: Some(options), ..base }
            }
            MountKind::Volume => ApiMount {
                typ: Some(MountType::VOLUME),
                volume_options: Some(volume_options(&mount.volume_options)),
                ..base
            },
            MountKind::Tmpfs => {
                let size_bytes = Some(signed(mount.tmpfs_options.size));
                let options =
                    MountTmpfsOptions { size_bytes, mode: Some(mount.tmpfs_options.mode.into()), options: None };
                ApiMount { typ: Some(MountType::TMPFS), tmpfs_options: Some(options), ..base }
            }
        })
    }
}

impl Mounts {
    /// Adds an entry to `Binds`. Each of the `options` may be a list with commas.
    fn bind<const N: usize>(
        &mut self,
        source: &Path,
        target: &Path,
        options: [Option<&str>; N],
    ) -> Result<(), SpecError> {
        let paths = [source, target].map(|path| path.display().to_string());
        if let Some(path) = paths.iter().find(|path| path.contains(':')) {
            return Err(SpecError::ColonInPath { path: path.clone() });
        }
        let options: BTreeSet<_> = options.into_iter().flatten().flat_map(|options| options.split(',')).collect();
        let options = (!options.is_empty()).then(|| Vec::from_iter(options).join(","));
        self.binds.push(paths.into_iter().chain(options).collect::<Vec<_>>().join(":"));
        self.targets.insert(target.into());
        Ok(())
    }
}

fn volume_options(options: &VolumeOptions) -> MountVolumeOptions {
    let driver_config = options.driver_config.as_ref().map(|driver| MountVolumeOptionsDriverConfig {
        name: Some(driver.name.clone()),
        options: Some(hash_map(&driver.options)),
    });
    MountVolumeOptions {
        no_copy: Some(options.no_copy),
        labels: Some(hash_map(&options.labels)),
        driver_config,
        subpath: None,
    }
}

fn set_dir_mode(path: &Path, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::fchmod(open_without_links(path, OFlags::DIRECTORY)?, Mode::from(mode))?)
}

/// The path without links or `..`. Its last parts need not exist, since Docker makes a missing directory.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    let existing = path.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(path);
    let missing = path.components().skip(existing.components().count());
    if missing.clone().any(|part| part == Component::ParentDir) {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(existing.canonicalize()?.components().chain(missing).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_leads_a_mount_out_of_the_allocation() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().canonicalize().unwrap();
        let dirs = TaskDirs::new(&top.join("a"), "t");
        std::fs::create_dir_all(top.join("a/t/local")).unwrap();
        for (link, target) in [("out", top.clone()), ("dangling", top.join("new")), ("in", "..".into())] {
            std::os::unix::fs::symlink(target, top.join("a/t/local").join(link)).unwrap();
        }
        let sources = MountSources { dirs: &dirs, plugin: &DockerPlugin::default(), pins: None };
        assert_eq!(sources.resolve("local/in/../alloc/new").unwrap(), top.join("a/alloc/new"));
        for path in ["local/out", "local/out/new", "local/dangling", "local/new/../../../..", "../..", "/srv"] {
            assert!(sources.resolve(path).is_err(), "{path}");
        }
    }
}
