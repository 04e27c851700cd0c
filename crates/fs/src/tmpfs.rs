//! Keeps directories of secrets in memory.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use drover_model::Mib;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::fd_path;

/// Mounts a tmpfs on a directory, with the directory's owner and mode, unless it is a mount point already. Where the
/// agent may not mount, the directory stays on the disk.
pub fn mount_tmpfs(path: &Path, size: Mib) -> io::Result<()> {
    #[cfg(feature = "simulation")]
    if crate::simulation::is_entered() {
        return Ok(());
    }
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    // Mount on the open directory: a task could swap the path for a link.
    let dir = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    let metadata = dir.metadata()?;
    if metadata.dev() != path.parent().unwrap_or(path).metadata()?.dev() {
        return Ok(());
    }
    let mode = metadata.mode() & 0o777;
    let options =
        CString::new(format!("size={}m,mode={mode:o},uid={},gid={}", size.0, metadata.uid(), metadata.gid()))?;
    match rustix::mount::mount("secrets", fd_path(&dir), "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options) {
        Ok(()) | Err(Errno::PERM | Errno::ACCESS) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Detaches what is mounted at `path`, if anything is. A link is not followed.
pub fn unmount(path: &Path) {
    rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).ok();
}
