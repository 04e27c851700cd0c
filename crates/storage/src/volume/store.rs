//! The node's host volumes: the static ones that its settings name, and the dynamic ones that it keeps a record of.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use drover_fs::{blocking, record};
use drover_model::node::NodeInfo;
use drover_model::volume::{Dynamic, HostVolume};
use drover_model::{AllocId, VolumeId};
use drover_protocol::call::CallError;

use super::sharing;

/// Volumes are part of the node's description, which must stay small.
const VOLUMES_MAX: usize = 1000;

/// By name.
pub type Volumes = BTreeMap<String, HostVolume>;
/// For each static volume whose data has been moved: its path then, and the volume that has the data now.
type Moves = BTreeMap<String, (PathBuf, VolumeId)>;

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("cannot use the folder {}: {cause}", path.display())]
    ReadRecord { path: PathBuf, cause: io::Error },
    #[error("cannot use the host volume {name:?}: {}: {cause}", path.display())]
    StaticPath { name: String, path: PathBuf, cause: io::Error },
    #[error("cannot use the host volume {0:?}: a volume of that name has been made on request")]
    StaticNameTaken(String),

    #[error("the node has no volume {0}")]
    NotFound(VolumeId),
    #[error("node {node} has a volume {name:?} already")]
    NameTaken { node: String, name: String },
    #[error("the node has the limit of {VOLUMES_MAX} volumes already")]
    TooMany,
    #[error("volume {name:?} is at {} already", path.display())]
    RegisteredElsewhere { name: String, path: PathBuf },
    #[error("volume {name:?} is in use by allocation {}", alloc.short())]
    InUse { name: String, alloc: AllocId },
    #[error("the parameter {key} = {value:?}: expected {expected}")]
    BadParameter { key: String, value: String, expected: &'static str },
    #[error("cannot register {}: the path must start with `/`", .0.display())]
    RelativePath(PathBuf),
    #[error("cannot register {}: {cause}", path.display())]
    BadPath { path: PathBuf, cause: io::Error },
    #[error("cannot register {}: it overlaps {}, a volume or the agent's own", path.display(), other.display())]
    Overlaps { path: PathBuf, other: PathBuf },
    #[error("cannot register {}: it is not a folder", .0.display())]
    NotADir(PathBuf),
    #[error("cannot store the volume: {0}")]
    Store(io::Error),
    #[error("the volume is deleted, but {} is not: {cause}", path.display())]
    Erase { path: PathBuf, cause: io::Error },
}

impl From<VolumeError> for CallError {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::NotFound(_) => Self::NotFound(error.to_string()),
            VolumeError::ReadRecord { .. } | VolumeError::Store(_) | VolumeError::Erase { .. } => {
                Self::Failed(error.to_string())
            }
            _ => Self::Invalid(error.to_string()),
        }
    }
}

/// A change to the node's volumes. Only a dynamic volume is created or deleted.
pub enum VolumeEdit {
    /// Creates a volume with this name and its directory, or updates it.
    Put(String, Dynamic),
    /// Adopts a directory that exists, which is never erased.
    Register(String, Dynamic, PathBuf),
    Delete(VolumeId),
    /// Records which volume has this one's data now, or that none has.
    MarkMoved(VolumeId, Option<VolumeId>),
}

/// The outcome of a [`VolumeEdit`], which is durable by now.
pub struct EditedVolumes {
    /// For the node's description.
    pub volumes: Volumes,
    /// A deleted volume's directory, for [`erase_volume_dir`]. That may take longer than the next edit can wait.
    pub to_erase: Option<PathBuf>,
}

/// Where a node keeps its volumes and its records of them. The volumes themselves are in the node's description.
pub struct VolumeStore {
    pub state_dir: PathBuf,
    /// No volume may be registered inside it.
    pub alloc_dir: PathBuf,
    /// Holds the directories of the volumes that the node creates.
    pub volumes_dir: PathBuf,
}

impl VolumeStore {
    /// The recorded volumes and the `configured` ones. It blocks.
    pub fn load(&self, configured: &Volumes) -> Result<Volumes, VolumeError> {
        let unreadable = |path| move |cause| VolumeError::ReadRecord { path, cause };
        let mut volumes: Volumes =
            record::read(&self.record_path()).map_err(unreadable(self.record_path()))?.unwrap_or_default();
        let moves: Moves = record::read(&self.moves_path()).map_err(unreadable(self.moves_path()))?.unwrap_or_default();
        for (name, volume) in configured {
            let unusable = |cause| VolumeError::StaticPath { name: name.clone(), path: volume.path.clone(), cause };
            let path = volume.path.canonicalize().map_err(unusable)?;
            let sharing = volume.sharing.clone().or_else(|| sharing::detect(&path));
            let moved_to = moves.get(name).filter(|(old_path, _)| *old_path == path).map(|&(_, target)| target);
            if volumes.insert(name.clone(), HostVolume { path, sharing, moved_to, ..volume.clone() }).is_some() {
                return Err(VolumeError::StaticNameTaken(name.clone()));
            }
        }
        Ok(volumes)
    }

    /// Applies an edit to the volumes of `node`. `user_of` gives an allocation that has not ended and uses the volume
    /// of that name.
    ///
    /// The caller must let no other edit run, and no allocation start, until it has published the outcome.
    pub async fn edit(
        &self,
        node: &NodeInfo,
        edit: VolumeEdit,
        user_of: impl Fn(&str) -> Option<AllocId>,
    ) -> Result<EditedVolumes, VolumeError> {
        let mut volumes = node.volumes.clone();
        let mut to_erase = None;
        match edit {
            VolumeEdit::Put(name, dynamic) => {
                check_can_add(node, &name, dynamic.id)?;
                self.put(&mut volumes, name, dynamic).await?;
            }
            VolumeEdit::Register(name, dynamic, path) => {
                check_can_add(node, &name, dynamic.id)?;
                self.register(&mut volumes, name, dynamic, path).await?;
            }
            VolumeEdit::MarkMoved(id, target) => {
                let found = volumes.iter_mut().find(|(name, volume)| volume.id(node.id, name) == id);
                let (_, volume) = found.ok_or(VolumeError::NotFound(id))?;
                volume.moved_to = target;
                self.save_moves(&volumes).await?;
            }
            VolumeEdit::Delete(id) => {
                let found = volumes.extract_if(.., |_, volume| dynamic_id(volume) == Some(id)).next();
                let (name, volume) = found.ok_or(VolumeError::NotFound(id))?;
                if let Some(alloc) = user_of(&name) {
                    return Err(VolumeError::InUse { name, alloc });
                }
                to_erase = (!volume.is_registered()).then_some(volume.path);
            }
        }
        self.save(&volumes).await?;
        Ok(EditedVolumes { volumes, to_erase })
    }

    async fn put(&self, volumes: &mut Volumes, name: String, dynamic: Dynamic) -> Result<(), VolumeError> {
        let parameters = MkdirParameters::parse(&dynamic)?;
        let path = volumes.get(&name).map(|known| known.path.clone());
        let path = path.unwrap_or_else(|| self.volumes_dir.join(dynamic.id.to_string()));
        volumes.insert(name, HostVolume { path: path.clone(), dynamic: Some(dynamic), ..HostVolume::default() });
        blocking(move || parameters.create(&path)).await.map_err(VolumeError::Store)
    }

    async fn register(
        &self,
        volumes: &mut Volumes,
        name: String,
        dynamic: Dynamic,
        path: PathBuf,
    ) -> Result<(), VolumeError> {
        let others = volumes.iter().filter(|(other, _)| **other != name).map(|(_, volume)| &volume.path);
        let taken: Vec<_> = others.chain([&self.state_dir, &self.alloc_dir, &self.volumes_dir]).cloned().collect();
        let path = blocking(move || resolve_free_dir(path, &taken)).await?;
        if let Some(known) = volumes.get(&name).filter(|known| known.path != path) {
            return Err(VolumeError::RegisteredElsewhere { name, path: known.path.clone() });
        }
        volumes.insert(name, HostVolume { path, dynamic: Some(dynamic), ..HostVolume::default() });
        Ok(())
    }

    async fn save(&self, volumes: &Volumes) -> Result<(), VolumeError> {
        let mut dynamic = volumes.clone();
        dynamic.retain(|_, volume| volume.dynamic.is_some());
        let path = self.record_path();
        blocking(move || record::write(&path, &dynamic)).await.map_err(VolumeError::Store)
    }

    async fn save_moves(&self, volumes: &Volumes) -> Result<(), VolumeError> {
        let moves: Moves = volumes
            .iter()
            .filter(|(_, volume)| volume.dynamic.is_none())
            .filter_map(|(name, volume)| Some((name.clone(), (volume.path.clone(), volume.moved_to?))))
            .collect();
        let path = self.moves_path();
        blocking(move || record::write(&path, &moves)).await.map_err(VolumeError::Store)
    }

    fn record_path(&self) -> PathBuf {
        self.state_dir.join("volumes.json")
    }

    fn moves_path(&self) -> PathBuf {
        self.state_dir.join("moved-volumes.json")
    }
}

/// Removes the directory in [`EditedVolumes::to_erase`].
pub async fn erase_volume_dir(path: PathBuf) -> Result<(), VolumeError> {
    match tokio::fs::remove_dir_all(&path).await {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(VolumeError::Erase { path, cause }),
        _ => Ok(()),
    }
}

fn dynamic_id(volume: &HostVolume) -> Option<VolumeId> {
    Some(volume.dynamic.as_ref()?.id)
}

fn check_can_add(node: &NodeInfo, name: &str, id: VolumeId) -> Result<(), VolumeError> {
    match node.volumes.get(name) {
        Some(known) if dynamic_id(known) != Some(id) => {
            Err(VolumeError::NameTaken { node: node.name.clone(), name: name.to_owned() })
        }
        None if node.volumes.len() >= VOLUMES_MAX => Err(VolumeError::TooMany),
        _ => Ok(()),
    }
}

/// The real path of a directory that overlaps none of those that are `taken`. One directory under two names would be
/// two volumes to the servers, each with a writer of its own.
fn resolve_free_dir(path: PathBuf, taken: &[PathBuf]) -> Result<PathBuf, VolumeError> {
    if !path.is_absolute() {
        return Err(VolumeError::RelativePath(path));
    }
    let dir = path.canonicalize().map_err(|cause| VolumeError::BadPath { path: path.clone(), cause })?;
    let overlaps = |other: &PathBuf| other.starts_with(&dir) || dir.starts_with(other);
    match taken.iter().map(|other| other.canonicalize().unwrap_or_else(|_| other.clone())).find(overlaps) {
        Some(other) => Err(VolumeError::Overlaps { path, other }),
        None if dir.is_dir() => Ok(dir),
        None => Err(VolumeError::NotADir(path)),
    }
}

/// The parameters of the `mkdir` plugin.
struct MkdirParameters {
    mode: u32,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl MkdirParameters {
    fn parse(volume: &Dynamic) -> Result<Self, VolumeError> {
        let mut parameters = Self { mode: 0o700, uid: None, gid: None };
        for (key, value) in &volume.parameters {
            let bad = |expected| VolumeError::BadParameter { key: key.clone(), value: value.clone(), expected };
            let id = || value.trim().parse().map(Some).map_err(|_| bad("a number"));
            match key.as_str() {
                "mode" => {
                    let mode = u32::from_str_radix(value.trim(), 8).ok().filter(|&mode| mode <= 0o7777);
                    parameters.mode = mode.ok_or_else(|| bad("an octal mode such as \"0755\""))?;
                }
                "uid" => parameters.uid = id()?,
                "gid" => parameters.gid = id()?,
                _ => return Err(bad("one of mode, uid and gid")),
            }
        }
        Ok(parameters)
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        if let Err(error) = std::os::unix::fs::chown(path, self.uid, self.gid) {
            // This removes only an empty directory, so a volume that is being updated keeps its data.
            fs::remove_dir(path).ok();
            return Err(error);
        }
        fs::set_permissions(path, Permissions::from_mode(self.mode))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dynamic(number: u8) -> Dynamic {
        Dynamic { id: format!("00000000-0000-4000-8000-{number:012x}").parse().unwrap(), ..Dynamic::default() }
    }

    #[tokio::test]
    async fn a_volume_is_recorded_and_cannot_be_shadowed_or_deleted_while_in_use() {
        let dir = tempfile::tempdir().unwrap();
        let store = VolumeStore {
            state_dir: dir.path().into(),
            alloc_dir: dir.path().join("alloc"),
            volumes_dir: dir.path().join("volumes"),
        };
        let created = store.edit(&NodeInfo::default(), VolumeEdit::Put("db".into(), dynamic(1)), |_| None).await;
        let node = NodeInfo { volumes: created.unwrap().volumes, ..NodeInfo::default() };
        let path = node.volumes["db"].path.clone();
        assert_eq!(store.load(&Volumes::new()).unwrap(), node.volumes);

        let refusal = async |edit| store.edit(&node, edit, |_| Some(AllocId::default())).await.err().unwrap();
        assert!(matches!(refusal(VolumeEdit::Put("db".into(), dynamic(2))).await, VolumeError::NameTaken { .. }));
        let twin = VolumeEdit::Register("twin".into(), dynamic(2), path.clone());
        assert!(matches!(refusal(twin).await, VolumeError::Overlaps { .. }));
        assert!(matches!(refusal(VolumeEdit::Delete(dynamic(1).id)).await, VolumeError::InUse { .. }));
        assert_eq!(store.load(&Volumes::new()).unwrap(), node.volumes);

        let deleted = store.edit(&node, VolumeEdit::Delete(dynamic(1).id), |_| None).await.unwrap();
        assert_eq!(deleted.to_erase, Some(path));
        assert_eq!(store.load(&Volumes::new()).unwrap(), Volumes::new());
    }
}
