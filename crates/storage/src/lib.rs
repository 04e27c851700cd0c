//! The directories of a node: allocations' own, host volumes, and the disks under them. It knows no job or runner.
//!
//! | Module | Job |
//! |---|---|
//! | `alloc::dir` | [`AllocDir`]: the layout of an allocation's directory |
//! | `alloc::task_file` | [`TaskFile`]: reads and writes a file where a task may have put a link |
//! | `alloc::served` | [`ServedPath`]: opens what a user asks for by `alloc fs`, and never a secret |
//! | `volume::store` | [`VolumeStore`]: which host volumes the node has, and its record of them |
//! | `volume::transfer` | [`VolumeTransfers`]: exports, imports and erases a volume's files |
//! | `volume::sharing` | Whether a volume is on a network file system |
//! | [`archive`] | Directories as tar archives, with every attribute |
//! | `stream` | Carries an archive over a call's messages |
//! | `tree` | Walks a directory at rest, and gives its digest |
//! | `disk` | How full a file system is, and how much of it a directory takes |

mod alloc;
pub mod archive;
mod disk;
mod stream;
mod tree;
mod volume;

pub use drover_fs::remove;

pub use self::alloc::dir::{AllocDir, Owner, PRIVATE_DIR, SECRETS_DIR, SHARED_DIR, TaskUsers, subdirs};
pub use self::alloc::served::{ServedPath, read_error};
pub use self::alloc::task_file::{FileAccess, OutsideTaskDir, TaskFile};
pub use self::disk::meter::DiskMeter;
pub use self::disk::space::{Amount, Space};
pub use self::disk::walk::measure;
pub use self::stream::{ChunkReader, send_archive};
pub use self::tree::sync_file_system;
pub use self::volume::sharing::{NotMounted, check_mounted};
pub use self::volume::store::{EditedVolumes, VolumeEdit, VolumeError, VolumeStore, Volumes, erase_volume_dir};
pub use self::volume::transfer::VolumeTransfers;
