//! File system calls that the node and its `network`, `storage` and `artifact` crates share.
//!
//! | Module | Job |
//! |---|---|
//! | `thread` | [`blocking`]: runs calls that wait for a disk off the runtime's threads |
//! | [`record`] | Small JSON files, replaced atomically and durably |
//! | `tmpfs` | Keeps a directory in memory |
//! | `remove` | [`remove()`]: removes a tree without following links |

pub mod record;
mod remove;
#[cfg(feature = "simulation")]
pub mod simulation;
mod thread;
mod tmpfs;

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

pub use self::remove::remove;
pub use self::thread::{blocking, blocking_unbounded};
pub use self::tmpfs::{mount_tmpfs, unmount};

/// A path to the very file that is open, whatever is renamed. It is valid while the descriptor is.
pub fn fd_path(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}
