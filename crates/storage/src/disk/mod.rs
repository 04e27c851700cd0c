//! How full a file system is, and how much of it a directory takes.

pub(crate) mod meter;
pub(crate) mod space;
pub(crate) mod walk;
