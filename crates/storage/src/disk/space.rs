//! How full a file system is, and what counts as nearly full.

use std::io;
use std::ops::Add;
use std::path::Path;

/// A disk is nearly full with less than a tenth of it available, or less than this if that is smaller.
const RESERVE_BYTES_MAX: u64 = 4 << 30;

/// An amount of a file system.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount {
    pub bytes: u64,
    pub inodes: u64,
}

impl Amount {
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_sub(other.bytes), inodes: self.inodes.saturating_sub(other.inodes) }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), inodes: self.inodes.saturating_add(other.inodes) }
    }
}

/// How full a file system is. The default is one that gives no figures, and is never full.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Space {
    pub size: Amount,
    pub used: Amount,
    /// The bytes that a user other than root may still write.
    pub available: u64,
}

impl Space {
    /// The file system that `dir` is on, or the default if that cannot be asked.
    pub fn of(dir: &Path) -> Self {
        Self::read(dir).unwrap_or_default()
    }

    pub(crate) fn read(dir: &Path) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(dir)?;
        let size = Amount { bytes: disk.f_blocks.saturating_mul(disk.f_frsize), inodes: disk.f_files };
        let free = Amount { bytes: disk.f_bfree.saturating_mul(disk.f_frsize), inodes: disk.f_ffree };
        Ok(Self { size, used: size.saturating_sub(free), available: disk.f_bavail.saturating_mul(disk.f_frsize) })
    }

    /// The bytes that the node tries to keep available.
    pub fn reserve(self) -> u64 {
        (self.size.bytes / 10).min(RESERVE_BYTES_MAX)
    }

    pub fn is_nearly_full(self) -> bool {
        self.available < self.reserve()
    }

    /// Whether so little is left that nothing slow may be waited for.
    pub fn is_critical(self) -> bool {
        self.available < self.reserve() / 2
    }
}
