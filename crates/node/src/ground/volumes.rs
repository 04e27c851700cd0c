//! The node's host volumes: those that its settings name, and those that it makes on request and keeps a record of.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use drover_model::VolumeId;
use drover_model::volume::{Dynamic, HostVolume};
use drover_protocol::call::CallError;

use super::{record, sharing};
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::site::Site;
use crate::{Config, StartError};

/// They are part of the node's description, which must stay small.
const VOLUMES_MAX: usize = 1000;

type Volumes = BTreeMap<String, HostVolume>;

fn record_path(config: &Config) -> PathBuf {
    config.state_dir.join("volumes.json")
}

/// For each static volume that is an old copy, the volume that has its data now.
fn moves_path(config: &Config) -> PathBuf {
    config.state_dir.join("moved-volumes.json")
}

pub(crate) fn find(config: &Config) -> Result<Volumes, StartError> {
    let path = record_path(config);
    let mut volumes: Volumes =
        record::read(&path).map_err(|cause| StartError::folder(&path, cause))?.unwrap_or_default();
    let path = moves_path(config);
    let moves: BTreeMap<String, (PathBuf, VolumeId)> =
        record::read(&path).map_err(|cause| StartError::folder(&path, cause))?.unwrap_or_default();
    for (name, volume) in &config.isolation.volumes {
        let unusable = |cause| StartError::Volume { name: name.clone(), cause };
        let path = volume.path.canonicalize();
        let path = path.map_err(|error| unusable(format!("{}: {error}", volume.path.display())))?;
        let sharing = volume.sharing.clone().or_else(|| sharing::find(&path));
        let moved_to = moves.get(name).filter(|(old, _)| *old == path).map(|&(_, target)| target);
        if volumes.insert(name.clone(), HostVolume { path, sharing, moved_to, ..volume.clone() }).is_some() {
            return Err(unusable("a volume of that name has been made on request".into()));
        }
    }
    Ok(volumes)
}

/// What to do to a volume. Only a dynamic one is made or deleted.
pub(crate) enum Edit {
    Put(String, Dynamic),
    Register(String, Dynamic, PathBuf),
    Delete(VolumeId),
    MarkMoved(VolumeId, Option<VolumeId>),
}

/// `running` is all work that has not ended. Only the node's own loop calls this, so none can begin meanwhile.
/// Returns a folder that is left to [`erase`], which may take longer than that loop can wait.
pub(crate) async fn edit(
    site: &Arc<Site>,
    edit: Edit,
    running: &[Arc<Allocation>],
) -> Result<Option<PathBuf>, CallError> {
    let mut volumes = site.info().volumes.clone();
    let id_of = |volume: &HostVolume| Some(volume.dynamic.as_ref()?.id);
    if let Edit::Put(name, dynamic) | Edit::Register(name, dynamic, _) = &edit {
        if volumes.get(name).is_some_and(|volume| id_of(volume) != Some(dynamic.id)) {
            return Err(CallError::Invalid(format!("node {} has a volume {name:?} already", site.config.name)));
        } else if volumes.len() >= VOLUMES_MAX && !volumes.contains_key(name) {
            return Err(CallError::Invalid(format!("the node has the limit of {VOLUMES_MAX} volumes already")));
        }
    }
    match edit {
        Edit::Register(name, dynamic, path) => {
            let others = volumes.iter().filter(|(other, _)| **other != name).map(|(_, volume)| &volume.path);
            let own = [&site.config.state_dir, &site.config.alloc_dir, &site.config.volumes_dir];
            let taken: Vec<_> = others.chain(own).cloned().collect();
            let path = blocking(move || existing_folder(&path, &taken)).await?;
            if let Some(known) = volumes.get(&name).filter(|known| known.path != path) {
                return Err(CallError::Invalid(format!("volume {name:?} is at {} already", known.path.display())));
            }
            volumes.insert(name, HostVolume { path, dynamic: Some(dynamic), ..HostVolume::default() });
            save(site, volumes).await.map(|()| None)
        }
        Edit::Put(name, dynamic) => {
            let folder = Folder::read(&dynamic)?;
            let path = volumes.get(&name).map(|known| known.path.clone());
            let path = path.unwrap_or_else(|| site.config.volumes_dir.join(dynamic.id.to_string()));
            volumes.insert(name, HostVolume { path: path.clone(), dynamic: Some(dynamic), ..HostVolume::default() });
            blocking(move || folder.make(&path)).await.map_err(failed)?;
            save(site, volumes).await.map(|()| None)
        }
        Edit::MarkMoved(id, target) => {
            let node = site.info().id;
            let found = volumes.iter_mut().find(|(name, volume)| volume.id(node, name) == id);
            found.ok_or_else(|| CallError::NotFound(format!("the node has no volume {id}")))?.1.moved_to = target;
            let of_static = volumes.iter().filter(|(_, volume)| volume.dynamic.is_none());
            let moves = of_static.filter_map(|(name, it)| Some((name.clone(), (it.path.clone(), it.moved_to?))));
            let (path, moves) = (moves_path(&site.config), moves.collect::<BTreeMap<_, _>>());
            blocking(move || record::write(&path, &moves)).await.map_err(failed)?;
            save(site, volumes).await.map(|()| None)
        }
        Edit::Delete(id) => {
            let found = volumes.extract_if(.., |_, volume| id_of(volume) == Some(id)).next();
            let (name, volume) = found.ok_or_else(|| CallError::NotFound(format!("the node has no volume {id}")))?;
            if let Some(user) = running.iter().find(|work| work.volume_requests().any(|it| it.source == name)) {
                return Err(CallError::Invalid(format!(
                    "volume {name:?} is in use by allocation {}",
                    user.id().short()
                )));
            }
            save(site, volumes).await.map(|()| (!volume.is_registered()).then_some(volume.path))
        }
    }
}

/// One folder under two names would be two volumes to the servers, each with a writer of its own.
fn existing_folder(path: &std::path::Path, taken: &[PathBuf]) -> Result<PathBuf, CallError> {
    let refuse = |why: &dyn std::fmt::Display| CallError::Invalid(format!("cannot register {}: {why}", path.display()));
    if !path.is_absolute() {
        return Err(refuse(&"the path must start with `/`"));
    }
    let folder = path.canonicalize().map_err(|error| refuse(&error))?;
    let overlaps = |other: &PathBuf| other.starts_with(&folder) || folder.starts_with(other);
    match taken.iter().map(|other| other.canonicalize().unwrap_or_else(|_| other.clone())).find(overlaps) {
        Some(other) => Err(refuse(&format_args!("it overlaps {}, a volume or the agent's own", other.display()))),
        None if folder.is_dir() => Ok(folder),
        None => Err(refuse(&"it is not a folder")),
    }
}

pub(crate) async fn erase(folder: PathBuf) -> Result<(), CallError> {
    match tokio::fs::remove_dir_all(&folder).await {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(CallError::Failed(format!("the volume is deleted, but {} is not: {error}", folder.display())))
        }
        _ => Ok(()),
    }
}

async fn save(site: &Site, volumes: Volumes) -> Result<(), CallError> {
    let dynamic: Volumes = volumes.clone().into_iter().filter(|(_, volume)| volume.dynamic.is_some()).collect();
    let path = record_path(&site.config);
    blocking(move || record::write(&path, &dynamic)).await.map_err(failed)?;
    site.redescribe(|info| info.volumes = volumes);
    Ok(())
}

fn failed(error: io::Error) -> CallError {
    CallError::Failed(format!("cannot store the volume: {error}"))
}

/// The parameters of the `mkdir` plugin.
struct Folder {
    mode: u32,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl Folder {
    fn read(volume: &Dynamic) -> Result<Self, CallError> {
        let mut folder = Self { mode: 0o700, uid: None, gid: None };
        for (key, text) in &volume.parameters {
            let bad = |expected| CallError::Invalid(format!("the parameter {key} = {text:?}: expected {expected}"));
            let id = || text.trim().parse().map(Some).map_err(|_| bad("a number"));
            match key.as_str() {
                "mode" => {
                    let mode = u32::from_str_radix(text.trim(), 8).ok().filter(|&mode| mode <= 0o7777);
                    folder.mode = mode.ok_or_else(|| bad("an octal mode such as \"0755\""))?;
                }
                "uid" => folder.uid = id()?,
                "gid" => folder.gid = id()?,
                _ => return Err(bad("one of mode, uid and gid")),
            }
        }
        Ok(folder)
    }

    fn make(&self, path: &std::path::Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        std::os::unix::fs::chown(path, self.uid, self.gid).inspect_err(|_| drop(fs::remove_dir(path)))?;
        fs::set_permissions(path, fs::Permissions::from_mode(self.mode))
    }
}
