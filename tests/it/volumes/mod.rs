//! Host volumes and sticky disks.

mod claims;
mod postgres;
mod transfer;
