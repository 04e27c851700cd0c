//! An allocation's directory. Its tasks write there, so any name in it may be a link.

pub(crate) mod dir;
pub(crate) mod served;
pub(crate) mod task_file;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// The kernel gives up on a path with `..` if anything on the machine is renamed meanwhile.
const OPEN_TRIES_MAX: usize = 16;

/// Opens a relative `path` inside `dir`. It fails with `XDEV` if the path or a link in it leads out.
fn open_beneath(dir: &File, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let path = Path::new(".").join(path);
    let rules = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    for _ in 0..OPEN_TRIES_MAX {
        match rustix::fs::openat2(dir, &path, flags | OFlags::CLOEXEC, Mode::empty(), rules) {
            Err(Errno::AGAIN) => {}
            opened => return opened,
        }
    }
    Err(Errno::AGAIN)
}
