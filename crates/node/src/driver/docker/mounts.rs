//! What a container has mounted: its task's folders, the group's volumes, and what its `config` asks for.

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, Path, PathBuf};

use drover_model::job::{Bind, DockerConfig, DockerMount, MountKind, Propagation};
use drover_model::plugin::DockerPlugin;
use drover_model::privilege::Privilege;
use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};

use super::pins::{Pins, open_without_links};
use crate::folders::Folders;
use crate::ground::Mount;

/// Docker's `Binds` and `Mounts`.
#[derive(Default)]
pub(super) struct Mounts {
    pub binds: Vec<String>,
    pub mounts: Vec<Value>,
    targets: BTreeSet<PathBuf>,
}

/// Finds the sources of mounts. Its methods block.
pub(super) struct Sources<'a> {
    pub folders: &'a Folders,
    pub task: &'a str,
    pub plugin: &'a DockerPlugin,
    pub pins: Option<&'a Pins>,
}

impl Sources<'_> {
    /// Where a path leads from the task's folder. Tasks can plant links there, so it is judged by where it ends.
    pub(super) fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf, String> {
        let path = path.as_ref();
        let real = real_path(&self.folders.task(self.task).join(path));
        let real = real.map_err(|error| format!("cannot follow {}: {error}", path.display()))?;
        if real.starts_with(&self.folders.root) || self.plugin.allow_host_paths {
            return Ok(real);
        }
        let setting = Privilege::HostPaths.setting();
        Err(format!("{} is outside the allocation's folder, which needs {setting} on the node", path.display()))
    }

    /// What to tell Docker for a mount of `path`.
    fn source(&self, path: impl AsRef<Path>) -> Result<PathBuf, String> {
        let path = path.as_ref();
        match self.pins {
            _ if path.is_absolute() && self.plugin.allow_host_paths => Ok(path.into()),
            Some(pins) => {
                pins.pin(&self.resolve(path)?).map_err(|error| format!("cannot mount {}: {error}", path.display()))
            }
            None => self.resolve(path),
        }
    }

    /// A container may run as any user, so its folders are open to all, behind one that only the agent may enter.
    fn own_folders(&self) -> Result<[(PathBuf, &'static str); 3], String> {
        let dir = self.folders.task(self.task);
        let own = [(self.folders.shared(), "/alloc"), (dir.join("local"), "/local"), (dir.join("secrets"), "/secrets")];
        for (path, mode) in [(&dir, 0o700), (&own[1].0, 0o777), (&own[2].0, 0o777)] {
            let set = open_without_links(path, OFlags::DIRECTORY)
                .and_then(|dir| Ok(rustix::fs::fchmod(dir, Mode::from(mode))?));
            set.map_err(|error| format!("cannot use {}: {error}", path.display()))?;
        }
        Ok(own)
    }

    /// What the `config` mounts comes first, and hides a mount of the node's at the same place.
    pub(super) fn gather(&self, config: &DockerConfig, of_group: Vec<Mount>) -> Result<Mounts, String> {
        let (own, label) = (self.own_folders()?, self.plugin.selinux_label.as_deref());
        let mut all = Mounts::default();
        for volume in &config.volumes {
            let Bind { source, target, options } = Bind::read(volume).ok_or("a volume is not SOURCE:/TARGET")?;
            let is_named = config.volume_driver.is_some() && !source.contains('/');
            let source = if is_named { source.into() } else { self.source(source)? };
            all.bind(&source, target.as_ref(), [options, label])?;
        }
        for mount in config.mount.iter().chain(&config.mounts) {
            all.targets.insert(mount.target.clone().into());
            all.mounts.push(self.mount(mount)?);
        }
        for Mount { source, target, read_only, propagation, selinux_label, .. } in of_group {
            let propagation = match propagation {
                Propagation::Private => None,
                Propagation::HostToTask => Some("rslave"),
                Propagation::Bidirectional => Some("rshared"),
            };
            let target = Path::new("/").join(target);
            if !(target.starts_with("/etc") && all.targets.contains(&target)) {
                all.bind(&source, &target, [read_only.then_some("ro"), propagation, selinux_label.as_deref()])?;
            }
        }
        for (source, target) in own {
            if !all.targets.contains(Path::new(target)) {
                all.bind(&self.source(source)?, target.as_ref(), [label])?;
            }
        }
        Ok(all)
    }

    fn mount(&self, mount: &DockerMount) -> Result<Value, String> {
        let DockerMount { kind, target, source, readonly, bind_options, volume_options, tmpfs_options } = mount;
        let mut json = json!({ "Type": kind.as_str(), "Source": source, "Target": target, "ReadOnly": readonly });
        match kind {
            MountKind::Bind => {
                json["Source"] = self.source(source)?.display().to_string().into();
                json["BindOptions"] = json!({ "Propagation": bind_options.propagation });
            }
            MountKind::Volume => {
                let driver = volume_options.driver_config.as_ref();
                json["VolumeOptions"] = json!({
                    "NoCopy": volume_options.no_copy,
                    "Labels": volume_options.labels,
                    "DriverConfig": driver.map(|driver| json!({ "Name": driver.name, "Options": driver.options })),
                });
            }
            MountKind::Tmpfs => {
                json["TmpfsOptions"] = json!({ "SizeBytes": tmpfs_options.size, "Mode": tmpfs_options.mode });
            }
        }
        Ok(json)
    }
}

impl Mounts {
    fn bind<const N: usize>(&mut self, source: &Path, target: &Path, options: [Option<&str>; N]) -> Result<(), String> {
        let paths = [source, target].map(|path| path.display().to_string());
        if let Some(path) = paths.iter().find(|path| path.contains(':')) {
            return Err(format!("Docker cannot mount {path}, since it has a colon"));
        }
        let options: BTreeSet<_> = options.into_iter().flatten().flat_map(|options| options.split(',')).collect();
        let options = (!options.is_empty()).then(|| Vec::from_iter(options).join(","));
        self.binds.push(paths.into_iter().chain(options).collect::<Vec<_>>().join(":"));
        self.targets.insert(target.into());
        Ok(())
    }
}

/// The path without links or `..`. Its last parts need not exist, since Docker makes a missing folder.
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
        let (top, plugin) = (dir.path().canonicalize().unwrap(), DockerPlugin::default());
        let folders = Folders { root: top.join("a") };
        std::fs::create_dir_all(top.join("a/t/local")).unwrap();
        for (link, target) in [("out", top.clone()), ("dangling", top.join("new")), ("in", "..".into())] {
            std::os::unix::fs::symlink(target, top.join("a/t/local").join(link)).unwrap();
        }
        let sources = Sources { folders: &folders, task: "t", plugin: &plugin, pins: None };
        assert_eq!(sources.resolve("local/in/../alloc/new").unwrap(), top.join("a/alloc/new"));
        for path in ["local/out", "local/out/new", "local/dangling", "local/new/../../../..", "../..", "/srv"] {
            assert!(sources.resolve(path).is_err(), "{path}");
        }
    }
}
