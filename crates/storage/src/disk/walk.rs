//! Adds up what a tree of files takes on its disk, as `du` does.
//!
//! Tasks change the tree meanwhile. So each step starts from an open directory, and the kernel refuses any step
//! through a link.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};

use super::space::Amount;

/// Each level holds a descriptor. What lies deeper is not counted.
const DEPTH_MAX: usize = 128;
/// How many files with several names are remembered, so that each counts once. Any more count for a share per name.
const HARD_LINKS_MAX: usize = 1 << 18;
/// The unit of `stx_blocks`.
const BLOCK_BYTES: u64 = 512;

/// What `path` and all below it take, without other mounts. What cannot be read counts as nothing, so the result is
/// never too high. It blocks.
pub fn measure(path: &Path) -> Amount {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Amount::default() };
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let Ok(parent) = rustix::fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) else {
        return Amount::default();
    };
    let mut walk = Walk::default();
    let top = walk.visit(parent.as_fd(), name);
    walk.finish(top)
}

/// What is inside a volume, with any mounts below it, since an archive of the volume would have those too.
pub(crate) fn measure_contents(dir: &Path) -> Amount {
    let top = rustix::fs::open(dir, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(Dir::new);
    Walk { crosses_mounts: true, ..Walk::default() }.finish(top.ok())
}

#[derive(Default)]
struct Walk {
    crosses_mounts: bool,
    total: Amount,
    /// The device and inode of each file with several names that has been counted.
    hard_links: HashSet<(u64, u64)>,
}

impl Walk {
    /// Counts all that is below `top`.
    fn finish(mut self, top: Option<Dir>) -> Amount {
        let mut open = Vec::from_iter(top);
        while let Some(dir) = open.last_mut() {
            let Some(Ok(entry)) = dir.read() else {
                open.pop();
                continue;
            };
            if ![c".", c".."].contains(&entry.file_name()) {
                let inner = dir.fd().ok().and_then(|dir| self.visit(dir, entry.file_name()));
                open.extend(inner.filter(|_| open.len() < DEPTH_MAX));
            }
        }
        self.total
    }

    /// Counts one entry, and opens it if it is a directory.
    fn visit(&mut self, parent: BorrowedFd<'_>, name: impl rustix::path::Arg + Copy) -> Option<Dir> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let file = rustix::fs::statx(parent, name, flags, StatxFlags::BASIC_STATS).ok()?;
        if !self.crosses_mounts && file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return None;
        }
        let is_dir = FileType::from_raw_mode(file.stx_mode.into()) == FileType::Directory;
        let mut bytes = file.stx_blocks.saturating_mul(BLOCK_BYTES);
        if !is_dir && file.stx_nlink > 1 {
            let inode = (rustix::fs::makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino);
            if self.hard_links.contains(&inode) {
                return None;
            } else if self.hard_links.len() < HARD_LINKS_MAX {
                self.hard_links.insert(inode);
            } else {
                bytes /= u64::from(file.stx_nlink);
            }
        }
        self.total = self.total + Amount { bytes, inodes: 1 };
        if !is_dir {
            return None;
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut resolve = ResolveFlags::NO_SYMLINKS;
        resolve.set(ResolveFlags::NO_XDEV, !self.crosses_mounts);
        Dir::new(rustix::fs::openat2(parent, name, flags, Mode::empty(), resolve).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn links_and_holes_take_no_space() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().canonicalize().unwrap();
        // Random bytes take their full size on a file system that compresses.
        let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(MIB));
        for file in ["outside/file", "tree/a/b/file"] {
            fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
            fs::write(top.join(file), &noise).unwrap();
        }
        fs::hard_link(top.join("tree/a/b/file"), top.join("tree/again")).unwrap();
        symlink(top.join("outside"), top.join("tree/link")).unwrap();
        fs::File::create(top.join("tree/sparse")).unwrap().set_len(1 << 30).unwrap();

        let Amount { bytes, inodes } = measure(&top.join("tree"));
        assert_eq!((bytes as usize / MIB, inodes), (1, 6));
        assert_eq!(measure(&top.join("tree/link/file")), Amount::default());
        assert_eq!(measure_contents(&top.join("tree")).inodes, 5);
        assert_eq!(measure(&top.join("missing")), Amount::default());
    }
}
