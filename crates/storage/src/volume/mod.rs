//! Host volumes.

pub(crate) mod sharing;
pub(crate) mod store;
pub(crate) mod transfer;
