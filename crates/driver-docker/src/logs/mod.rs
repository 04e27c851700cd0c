//! Copies a container's output from Docker's log to the task's files, each byte once.
//!
//! This is the second choice, for a container that has no relay, because Docker may drop or change what is in its log.
//! A [`Bookmark`] says which entry of that log was copied last, and where the files ended then. After any break the log
//! is read again from there, less as many bytes as the files have gained beyond the bookmark.

mod bookmark;
mod copier;
mod entries;
mod resume;

pub(crate) use bookmark::{Bookmark, end_positions};
pub(crate) use copier::LogCopier;
pub(crate) use entries::split_output;
pub(crate) use resume::bookmark_after_relay;
