//! The disk that holds the allocations' folders: how full it is, and who uses it.
//!
//! `ephemeral_disk.size` is no quota. It only decides which allocation is stopped when the disk is nearly full.

mod meter;
mod monitor;
mod space;
mod walk;

pub(crate) use self::meter::Meter;
pub(crate) use self::monitor::monitor;
pub(crate) use self::space::{Amount, Space};
pub(crate) use self::walk::measure;
