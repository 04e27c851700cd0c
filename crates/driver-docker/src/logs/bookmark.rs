//! How far a container's log has been copied.

use drover_fs::blocking;
use drover_model::Timestamp;
use drover_supervisor::{LogPosition, LogRotator, Logs};
use serde::{Deserialize, Serialize};

use crate::store::Record;

/// The names of a task's two kinds of file. Each array of two in these modules has this order.
pub(super) const STREAMS: [&str; 2] = ["stdout", "stderr"];

/// One mark for each stream. The record's key is the container's id.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Bookmark(pub(super) [Mark; 2]);

impl Record for Bookmark {
    const PREFIX: &str = "log/";
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Mark {
    /// The last entry that was copied.
    pub last: EntryId,
    /// Where the task's files ended then.
    pub end: Option<LogPosition>,
    /// How many bytes before `end` came after `last`: the start of a line that a relay did not finish.
    #[serde(default)]
    pub ahead: u64,
}

/// Names an entry of one stream by its time, and by which of the entries with that time it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct EntryId {
    pub at: Timestamp,
    pub ordinal: u64,
}

impl EntryId {
    /// The id of the entry after this one. An entry without a time takes that of the one before.
    pub(super) fn next(self, at: Option<Timestamp>) -> Self {
        match at {
            Some(at) if at != self.at => Self { at, ordinal: 1 },
            _ => Self { ordinal: self.ordinal + 1, ..self },
        }
    }
}

/// Where the next output goes in a task's files.
pub(crate) async fn end_positions(logs: Logs) -> [Option<LogPosition>; 2] {
    blocking(move || STREAMS.map(|stream| LogRotator::new(&logs, stream).position())).await
}
