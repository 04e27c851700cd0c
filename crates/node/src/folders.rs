//! An allocation's folders, laid out as Nomad has them.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use drover_model::{AllocId, Mib};
use drover_supervisor::User;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

/// The folder that a group's tasks share, beside their own.
pub(crate) const SHARED: &str = "alloc";
/// The parts of a task's folder that are never served.
pub(crate) const HIDDEN: [&str; 2] = ["secrets", "private"];
/// Begins the name of a folder in which an artifact is fetched. It may hold secrets and keys, and is never served.
pub(crate) const YARD: &str = ".artifact-";
/// Begins the name of a folder with what the agent keeps for a task and from it. It is never served.
pub(crate) const SAFE: &str = ".safe-";
/// Holds what an allocation has taken over, until each part has its place.
const INHERITANCE: &str = ".inherited";

/// Who must get at an allocation's folders.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Users {
    /// The agent's own.
    One,
    Many,
    /// Many, but all through mounts. No user of the machine may then find what they make, set-user-id files included.
    Isolated,
}

#[derive(Debug, Clone)]
pub(crate) struct Folders {
    pub root: PathBuf,
}

impl Folders {
    pub(crate) fn new(alloc_dir: &Path, id: AllocId) -> Self {
        Self { root: alloc_dir.join(id.to_string()) }
    }

    pub(crate) fn shared(&self) -> PathBuf {
        self.root.join(SHARED)
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.shared().join("logs")
    }

    pub(crate) fn task(&self, task: &str) -> PathBuf {
        self.root.join(task)
    }

    /// Outside the task's folder, all of which an `exec` task can read, and so can its templates.
    pub(crate) fn safe(&self, task: &str) -> PathBuf {
        self.root.join(format!("{SAFE}{task}"))
    }

    pub(crate) fn make_safe(&self, task: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.safe(task))?;
        keep_in_memory(&self.safe(task), Mib(1))
    }

    /// Makes what a task needs, unless it is there.
    pub(crate) fn make(&self, task: &str, owner: Option<&User>, users: Users) -> io::Result<()> {
        if task.starts_with(YARD)
            || task.starts_with(SAFE)
            || task.contains('/')
            || matches!(task, "" | "." | ".." | SHARED | INHERITANCE)
        {
            return Err(io::Error::other(format!("{task:?} cannot name a task's folder")));
        }
        DirBuilder::new().recursive(true).create(&self.root)?;
        fs::set_permissions(&self.root, Permissions::from_mode(if users == Users::Isolated { 0o700 } else { 0o711 }))?;
        let open = if users == Users::One { 0o755 } else { 0o777 };
        make_tree(&self.shared(), open, &[("data", open), ("logs", 0o755), ("tmp", 0o1777)], None)?;
        let own = [("local", 0o755), (HIDDEN[0], 0o700), (HIDDEN[1], 0o700), ("tmp", 0o1777)];
        make_tree(&self.task(task), 0o755, &own, owner)?;
        if self.inheritance().exists() {
            for name in [SHARED, task] {
                match fs::rename(self.inheritance().join(name), self.lasting(name)) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    outcome => outcome?,
                }
            }
            fs::remove_dir(self.inheritance()).ok();
        }
        Ok(())
    }

    pub(crate) fn inheritance(&self) -> PathBuf {
        self.root.join(INHERITANCE)
    }

    /// The part of the shared folder, or of a task's, that a sticky disk keeps.
    fn lasting(&self, name: &str) -> PathBuf {
        self.root.join(name).join(if name == SHARED { "data" } else { "local" })
    }

    /// What it has to leave to the next allocation, each part by its name in an inheritance. A link in place of a
    /// folder is nothing.
    pub(crate) fn bequest(&self) -> BTreeMap<String, PathBuf> {
        let is_agents = |name: &String| [YARD, SAFE, INHERITANCE].iter().any(|start| name.starts_with(start));
        let placed = subfolders(&self.root).into_iter().filter(|name| !is_agents(name));
        let placed = placed.map(|name| (self.lasting(&name), name));
        let waiting = subfolders(&self.inheritance()).into_iter().map(|name| (self.inheritance().join(&name), name));
        let is_folder = |place: &Path| place.symlink_metadata().is_ok_and(|found| found.is_dir());
        placed.chain(waiting).filter(|(place, _)| is_folder(place)).map(|(place, name)| (name, place)).collect()
    }

    /// Every place where the data of a sticky disk can be, also while it is being taken over.
    pub(crate) fn data<'a>(&self, tasks: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
        let lasting = tasks.chain([SHARED]).map(|name| self.lasting(name));
        lasting.chain([self.inheritance(), self.inheritance().with_extension("draft")]).collect()
    }

    /// The fewest paths that cover all of its files except the `spared`. None of them passes through a link.
    pub(crate) fn all_but(&self, spared: &[PathBuf]) -> Vec<PathBuf> {
        let mut found = Vec::new();
        let mut pending = vec![self.root.clone()];
        while let Some(folder) = pending.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let path = entry.path();
                if !spared.iter().any(|spared| spared.starts_with(&path)) {
                    found.push(path);
                } else if !spared.contains(&path) && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(path);
                }
            }
        }
        found
    }

    pub(crate) fn keep_secrets_in_memory(&self, task: &str, size: Mib) -> io::Result<()> {
        keep_in_memory(&self.task(task).join(HIDDEN[0]), size)
    }

    pub(crate) fn drop_secrets(&self) {
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let is_agents = [YARD, SAFE].iter().any(|start| entry.file_name().to_string_lossy().starts_with(start));
            unmount(&if is_agents { entry.path() } else { entry.path().join(HIDDEN[0]) });
        }
    }
}

/// The names of the folders in `folder`, without links to folders.
pub(crate) fn subfolders(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Removes a file or a tree, if it is there. A link is removed, and not followed.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    let remove = || if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match remove() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !path.is_symlink() && path.is_dir() => {
            unlock(path);
            remove()
        }
        outcome => outcome,
    }
}

/// Mounts memory on a folder, unless that is done. Where the agent may not mount, it stays on the disk.
pub(crate) fn keep_in_memory(path: &Path, size: Mib) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let place = fs::File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    let folder = place.metadata()?;
    if folder.dev() != path.parent().unwrap_or(path).metadata()?.dev() {
        return Ok(());
    }
    let options =
        format!("size={}m,mode={:o},uid={},gid={}", size.0, folder.mode() & 0o777, folder.uid(), folder.gid());
    let (target, flags) = (format!("/proc/self/fd/{}", place.as_raw_fd()), MountFlags::NOSUID | MountFlags::NODEV);
    match rustix::mount::mount("secrets", target, "tmpfs", flags, &*std::ffi::CString::new(options)?) {
        Ok(()) | Err(Errno::PERM | Errno::ACCESS) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

pub(crate) fn unmount(path: &Path) {
    rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).ok();
}

/// Builds the tree out of reach and renames it into place. So it is never half there, and no folder is touched
/// after a task could have swapped it for a link.
fn make_tree(dir: &Path, mode: u32, children: &[(&str, u32)], owner: Option<&User>) -> io::Result<()> {
    if dir.symlink_metadata().is_ok() {
        return Ok(());
    }
    let draft = dir.with_file_name(format!(".new-{:x}", fastrand::u64(..)));
    let finish = |dir: &Path, mode| {
        fs::set_permissions(dir, Permissions::from_mode(mode))?;
        owner.map_or(Ok(()), |owner| std::os::unix::fs::chown(dir, Some(owner.uid), Some(owner.gid)))
    };
    DirBuilder::new().mode(0o700).create(&draft)?;
    for &(name, mode) in children {
        fs::create_dir(draft.join(name))?;
        finish(&draft.join(name), mode)?;
    }
    finish(&draft, mode)?;
    match fs::rename(&draft, dir) {
        // Another task of the group was quicker.
        Err(_) if dir.is_dir() => fs::remove_dir_all(&draft),
        outcome => outcome,
    }
}

/// Without root, a folder that a task made read-only cannot be emptied, and build tools make many.
fn unlock(root: &Path) {
    let mut pending = vec![root.to_owned()];
    while let Some(dir) = pending.pop() {
        fs::set_permissions(&dir, Permissions::from_mode(0o700)).ok();
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        pending.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
    }
}
