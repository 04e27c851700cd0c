//! Finds the entry of Docker's log at which a relay broke off, as it does when Docker restarts under a container.
//!
//! The two have no numbering in common, and Docker's log may have lost its beginning. So the entry is found by the last
//! lines in the task's files, and where the container has repeated those, by the time at which they were written.

use bollard::query_parameters::LogsOptions;
use drover_fs::blocking;
use drover_model::Timestamp;
use drover_supervisor::{LogPosition, LogRotator, Logs};
use futures_util::TryStreamExt;

use super::bookmark::{Bookmark, EntryId, Mark, STREAMS};
use super::entries;
use crate::client::{Client, Error};
use crate::record::ContainerRecord;

/// How much of the end of the task's files is read. Its last line may be long.
const TAIL_BYTES: u64 = 1 << 20;
/// How much of the last whole lines is compared.
const COMPARED_BYTES: usize = 1 << 10;

/// The bookmark for a relay that began to write to the task's files at `from`, and has broken off.
pub(crate) async fn bookmark_after_relay(
    client: &Client,
    record: &ContainerRecord,
    logs: &Logs,
    from: [Option<LogPosition>; 2],
) -> Result<Bookmark, Error> {
    let logs = logs.clone();
    let mut streams = blocking(move || [0, 1].map(|stream| Relayed::read(&logs, STREAMS[stream], from[stream]))).await;
    if streams.iter().any(|stream| stream.search.is_possible()) {
        match search_log(client, record, &mut streams).await {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            // The copier meets the same refusal, and reports it.
            Ok(()) | Err(Error::Refused { .. }) => {}
        }
    }
    Ok(Bookmark(streams.map(Relayed::into_mark)))
}

async fn search_log(client: &Client, record: &ContainerRecord, streams: &mut [Relayed; 2]) -> Result<(), Error> {
    let mut log = entries::read(client, record, LogsOptions::default());
    while let Some(entry) = log.try_next().await? {
        streams[entry.stream].search.read(entry.at, &entry.text);
    }
    Ok(())
}

/// What the relay wrote to the files of one stream.
struct Relayed {
    start: Option<LogPosition>,
    end: Option<LogPosition>,
    search: Search,
}

impl Relayed {
    /// This call blocks.
    fn read(logs: &Logs, stream: &str, start: Option<LogPosition>) -> Self {
        let files = LogRotator::new(logs, stream);
        let search = match start.and_then(|start| files.tail(start, TAIL_BYTES)) {
            Some((tail, written_at)) => Search::new(&tail, written_at.into()),
            None => Search::new(&[], Timestamp::default()),
        };
        Self { start, end: files.position(), search }
    }

    fn into_mark(self) -> Mark {
        let Self { start, end, search } = self;
        match search.found() {
            Some(last) => Mark { last, end, ahead: search.unfinished_bytes },
            // Docker has dropped those lines, so go on with whatever came after they were written.
            None if search.is_possible() => {
                Mark { last: EntryId { at: search.written_at, ordinal: u64::MAX }, end, ahead: 0 }
            }
            // The relay wrote no whole line, so start over and skip what it did write.
            None => Mark { end: start, ..Mark::default() },
        }
    }
}

/// Looks through one stream of Docker's log for the last whole lines of the task's files.
struct Search {
    wanted: Vec<u8>,
    written_at: Timestamp,
    /// How many bytes the files have after their last whole line.
    unfinished_bytes: u64,
    current: EntryId,
    /// The end of what has been read.
    window: Vec<u8>,
    /// The entry with which the wanted lines end, and how far its time is from theirs.
    best: Option<(EntryId, u64)>,
}

/// Only ASCII is compared, because Docker's log may have replaced the other bytes.
fn ascii(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().copied().filter(u8::is_ascii)
}

impl Search {
    fn new(tail: &[u8], written_at: Timestamp) -> Self {
        let whole_bytes = tail.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        let mut wanted: Vec<_> = ascii(&tail[..whole_bytes]).collect();
        wanted.drain(..wanted.len().saturating_sub(COMPARED_BYTES));
        let unfinished_bytes = (tail.len() - whole_bytes) as u64;
        Self { wanted, written_at, unfinished_bytes, current: EntryId::default(), window: Vec::new(), best: None }
    }

    /// Whether there is a whole line to look for.
    fn is_possible(&self) -> bool {
        !self.wanted.is_empty()
    }

    fn read(&mut self, at: Option<Timestamp>, text: &[u8]) {
        self.current = self.current.next(at);
        self.window.extend(ascii(text));
        let distance = self.current.at.0.abs_diff(self.written_at.0);
        let is_match = self.is_possible() && self.window.ends_with(&self.wanted);
        if is_match && self.best.is_none_or(|(_, best)| distance < best) {
            self.best = Some((self.current, distance));
        }
        if self.window.len() > 2 * COMPARED_BYTES {
            self.window.drain(..self.window.len() - COMPARED_BYTES);
        }
    }

    fn found(&self) -> Option<EntryId> {
        self.best.map(|(entry, _)| entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The entries come a tick apart. Returns the time of the one that is found, and the bytes after the last line.
    fn search(tail: &[u8], written_at: i64, entries: &[&str]) -> (Option<i64>, u64) {
        let mut search = Search::new(tail, Timestamp(written_at));
        for (at, text) in (1..).zip(entries) {
            search.read(Some(Timestamp(at)), text.as_bytes());
        }
        (search.found().map(|entry| entry.at.0), search.unfinished_bytes)
    }

    #[test]
    fn the_last_whole_lines_are_found_whatever_their_time_and_encoding() {
        assert_eq!(search(b"a\n\xffb\nha", 9, &["a\n", "\u{fffd}b\n", "half\n", "b\n"]), (Some(2), 2));
    }

    #[test]
    fn lines_that_repeat_are_told_apart_by_their_time() {
        assert_eq!(search(b"tick\ntick\n", 3, &["tick\n"; 5]), (Some(3), 0));
    }

    #[test]
    fn lines_that_docker_has_dropped_are_not_found() {
        assert_eq!(search(b"gone\n", 0, &["later\n"]), (None, 0));
    }
}
