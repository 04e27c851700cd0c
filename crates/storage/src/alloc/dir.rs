//! An allocation's directory, laid out as Nomad has it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use drover_fs::{mount_tmpfs, unmount};
use drover_model::{AllocId, Mib};

/// The directory that a group's tasks share, beside their own.
pub const SHARED_DIR: &str = "alloc";
/// In a task's directory. It is in memory where the agent may mount, and is never served.
pub const SECRETS_DIR: &str = "secrets";
/// In a task's directory. It is never served.
pub const PRIVATE_DIR: &str = "private";
/// Starts the name of a directory in which an artifact is fetched, and which may hold secrets and keys.
const STAGING_PREFIX: &str = ".artifact-";
/// Starts the name of a directory of credentials that the agent keeps for a task, out of the task's reach.
const CREDENTIALS_PREFIX: &str = ".safe-";
const CREDENTIALS_SIZE: Mib = Mib(1);
/// Holds the data of a previous allocation, until each part is moved into place.
const MIGRATED_DIR: &str = ".inherited";

/// Who must get at an allocation's directories.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskUsers {
    /// Only the agent's own user.
    One,
    Many,
    /// Many, but all through mounts. No user of the machine may then find what they make, set-user-id files included.
    Isolated,
}

/// The user that a task's directory belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// An allocation's directory, which need not exist. Its methods block.
#[derive(Debug, Clone)]
pub struct AllocDir {
    pub root: PathBuf,
}

impl AllocDir {
    pub fn new(alloc_dir: &Path, id: AllocId) -> Self {
        Self { root: alloc_dir.join(id.to_string()) }
    }

    pub fn shared(&self) -> PathBuf {
        self.root.join(SHARED_DIR)
    }

    pub fn logs(&self) -> PathBuf {
        self.shared().join("logs")
    }

    pub fn task(&self, task: &str) -> PathBuf {
        self.root.join(task)
    }

    /// For credentials that a task must not see. An `exec` task and its templates can read all of its own directory.
    pub fn credentials(&self, task: &str) -> PathBuf {
        self.root.join(format!("{CREDENTIALS_PREFIX}{task}"))
    }

    pub fn create_credentials(&self, task: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.credentials(task))?;
        mount_tmpfs(&self.credentials(task), CREDENTIALS_SIZE)
    }

    /// Creates a task's directory and the shared one, unless they exist, and moves any migrated data into them.
    pub fn create(&self, task: &str, owner: Option<Owner>, users: TaskUsers) -> io::Result<()> {
        let is_reserved = is_agents_own(task) || matches!(task, "" | "." | ".." | SHARED_DIR | MIGRATED_DIR);
        if is_reserved || task.contains('/') {
            return Err(io::Error::other(format!("{task:?} cannot name a task's folder")));
        }
        DirBuilder::new().recursive(true).create(&self.root)?;
        let root_mode = if users == TaskUsers::Isolated { 0o700 } else { 0o711 };
        fs::set_permissions(&self.root, Permissions::from_mode(root_mode))?;
        let shared_mode = if users == TaskUsers::One { 0o755 } else { 0o777 };
        create_tree(&self.shared(), shared_mode, &[("data", shared_mode), ("logs", 0o755), ("tmp", 0o1777)], None)?;
        let task_dirs = [("local", 0o755), (SECRETS_DIR, 0o700), (PRIVATE_DIR, 0o700), ("tmp", 0o1777)];
        create_tree(&self.task(task), 0o755, &task_dirs, owner)?;
        if self.migrated().exists() {
            for name in [SHARED_DIR, task] {
                match fs::rename(self.migrated().join(name), self.sticky(name)) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    outcome => outcome?,
                }
            }
            fs::remove_dir(self.migrated()).ok();
        }
        Ok(())
    }

    /// Holds a previous allocation's data, once all of it has arrived.
    pub fn migrated(&self) -> PathBuf {
        self.root.join(MIGRATED_DIR)
    }

    /// Where that data is gathered, before it is renamed to [`Self::migrated`].
    pub fn migrating(&self) -> PathBuf {
        self.migrated().with_extension("draft")
    }

    /// The part of the shared directory, or of a task's, that a sticky disk keeps.
    fn sticky(&self, name: &str) -> PathBuf {
        self.root.join(name).join(if name == SHARED_DIR { "data" } else { "local" })
    }

    /// The directories that the next allocation gets, by their names in [`Self::migrated`]. Links are left out.
    pub fn to_migrate(&self) -> BTreeMap<String, PathBuf> {
        let is_agents = |name: &String| is_agents_own(name) || name.starts_with(MIGRATED_DIR);
        let placed = subdirs(&self.root).into_iter().filter(|name| !is_agents(name));
        let placed = placed.map(|name| (self.sticky(&name), name));
        let waiting = subdirs(&self.migrated()).into_iter().map(|name| (self.migrated().join(&name), name));
        let is_dir = |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        placed.chain(waiting).filter(|(path, _)| is_dir(path)).map(|(path, name)| (name, path)).collect()
    }

    /// Every place where the data of a sticky disk can be, also while it is being migrated.
    pub fn sticky_paths<'a>(&self, tasks: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
        let sticky = tasks.chain([SHARED_DIR]).map(|name| self.sticky(name));
        sticky.chain([self.migrated(), self.migrating()]).collect()
    }

    /// The fewest paths that cover all of its files except the `spared`. None of them passes through a link.
    pub fn all_but(&self, spared: &[PathBuf]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let mut pending = vec![self.root.clone()];
        while let Some(dir) = pending.pop() {
            for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                let path = entry.path();
                if !spared.iter().any(|spared| spared.starts_with(&path)) {
                    paths.push(path);
                } else if !spared.contains(&path) && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(path);
                }
            }
        }
        paths
    }

    pub fn mount_secrets(&self, task: &str, size: Mib) -> io::Result<()> {
        mount_tmpfs(&self.task(task).join(SECRETS_DIR), size)
    }

    /// A path that does not exist yet, for one attempt at one of a task's artifacts.
    pub fn new_staging_path(&self, task: &str) -> PathBuf {
        self.root.join(format!("{STAGING_PREFIX}{:x}-{task}", fastrand::u64(..)))
    }

    /// Removes the staging directories of a task that an agent left when it was killed.
    pub fn remove_staging(&self, task: &str) {
        for name in subdirs(&self.root) {
            let owner = name.strip_prefix(STAGING_PREFIX).and_then(|rest| Some(rest.split_once('-')?.1));
            if owner == Some(task) {
                unmount(&self.root.join(&name));
                fs::remove_dir_all(self.root.join(&name)).ok();
            }
        }
    }

    /// Unmounts every tmpfs in the directory, which discards what is in them.
    pub fn unmount_secrets(&self) {
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let is_agents = is_agents_own(&entry.file_name().to_string_lossy());
            unmount(&if is_agents { entry.path() } else { entry.path().join(SECRETS_DIR) });
        }
    }
}

/// Whether a name at the top of an allocation's directory is for staging or credentials.
pub(super) fn is_agents_own(name: &str) -> bool {
    name.starts_with(STAGING_PREFIX) || name.starts_with(CREDENTIALS_PREFIX)
}

/// The names of the directories in `dir`, without links to directories.
pub fn subdirs(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Builds the tree out of reach and renames it into place. So it is never half there, and no directory is touched
/// after a task could have swapped it for a link.
fn create_tree(dir: &Path, mode: u32, children: &[(&str, u32)], owner: Option<Owner>) -> io::Result<()> {
    if dir.symlink_metadata().is_ok() {
        return Ok(());
    }
    let temporary = dir.with_file_name(format!(".new-{:x}", fastrand::u64(..)));
    let finish = |dir: &Path, mode| {
        fs::set_permissions(dir, Permissions::from_mode(mode))?;
        match owner {
            Some(Owner { uid, gid }) => std::os::unix::fs::chown(dir, Some(uid), Some(gid)),
            None => Ok(()),
        }
    };
    DirBuilder::new().mode(0o700).create(&temporary)?;
    for &(name, mode) in children {
        fs::create_dir(temporary.join(name))?;
        finish(&temporary.join(name), mode)?;
    }
    finish(&temporary, mode)?;
    match fs::rename(&temporary, dir) {
        // Another task of the group was quicker.
        Err(_) if dir.is_dir() => fs::remove_dir_all(&temporary),
        outcome => outcome,
    }
}
