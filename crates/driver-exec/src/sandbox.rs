//! What an isolated task sees of its node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use drover_driver::{NameOverrides, NetworkFileError, TaskConfig};
use drover_model::job::Propagation;
use drover_supervisor::{Bind, Sandbox};

/// These are bound one by one, because they may be mounts of their own or links that lead out of the system's
/// directories.
const NETWORK_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// The part of the node's file system that every sandbox shows.
#[derive(Debug, Clone)]
pub(crate) struct SystemView {
    /// The node's directories, each with its place in the sandbox.
    pub dirs: BTreeMap<PathBuf, PathBuf>,
    /// The agent's own files, which no task may see even if they lie in one of those directories.
    pub hidden: Vec<PathBuf>,
}

impl SystemView {
    /// The strictest sandbox with this root: every namespace is private, and there are no capabilities.
    pub(crate) fn sandbox(&self, root: PathBuf) -> Sandbox {
        let present = self.dirs.iter().filter(|(source, _)| source.exists());
        Sandbox {
            root,
            system: present.map(|(source, target)| read_only(source, target)).collect(),
            binds: Vec::new(),
            hidden: self.hidden.iter().flat_map(|path| path.canonicalize()).collect(),
            own_pids: true,
            own_ipc: true,
            hostname: None,
            capabilities: 0,
        }
    }
}

fn read_only(source: &Path, target: &Path) -> Bind {
    Bind { source: source.into(), target: target.into(), shown: None, read_only: true, follows_mounts: false }
}

/// The group's shared directory, the task's volumes, and the files that describe its network. This call blocks.
pub(crate) fn task_binds(task: &TaskConfig) -> Result<Vec<Bind>, NetworkFileError> {
    let mut binds = vec![Bind { read_only: false, ..read_only(&task.dirs.shared, Path::new("/alloc")) }];
    binds.extend(task.mounts_with_network_files(&NameOverrides::default())?.into_iter().map(|mount| Bind {
        source: mount.source,
        target: mount.target,
        shown: mount.written_target,
        read_only: mount.read_only,
        follows_mounts: mount.propagation != Propagation::Private,
    }));
    for file in NETWORK_FILES.map(Path::new) {
        if file.exists() && !binds.iter().any(|bind| file.starts_with(&bind.target)) {
            binds.push(read_only(file, file));
        }
    }
    Ok(binds)
}
