//! Reads Docker's log from a bookmark on, and writes what is new to the task's files.

use std::pin::pin;
use std::time::Duration;

use bollard::query_parameters::LogsOptions;
use drover_driver::runtime::sleep_or_forever;
use drover_fs::blocking;
use drover_model::Timestamp;
use drover_supervisor::{LogRotator, Logs};
use futures_util::StreamExt;
use tokio::time::Instant;

use super::bookmark::{Bookmark, EntryId, Mark, STREAMS};
use super::entries::{self, Entry};
use crate::client::{Client, Error};
use crate::handle::TaskHandle;
use crate::record::ContainerRecord;
use crate::store::Store;

/// Output is gathered for this long, or up to this size, for one write.
const BATCH_TIME: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 256 << 10;
/// How many entries that have arrived already are taken at once.
const ENTRIES_PER_READ_MAX: usize = 64;
/// How far one stream's entries may trail the other's in Docker's log.
const DISORDER_SECONDS_MAX: i64 = 5;

const GAP_NOTICE: &[u8] = b"\n[drover may have missed output here: Docker had already dropped that part of its log]\n";

/// Picks what is not in the task's files yet from one reading of one stream.
#[derive(Default)]
struct NewOutput {
    /// What was copied last before this reading, until the reading has got past it. From then on times do not count,
    /// since the clock may be set back.
    copied: Option<EntryId>,
    current: EntryId,
    /// Bytes past `copied` that are in the files already.
    skip_bytes: u64,
    unwritten: Vec<u8>,
}

impl NewOutput {
    fn read(&mut self, at: Option<Timestamp>, text: &[u8]) {
        self.current = self.current.next(at);
        self.copied.take_if(|copied| self.current > *copied);
        if self.copied.is_none() {
            let skipped = self.skip_bytes.min(text.len() as u64);
            self.skip_bytes -= skipped;
            self.unwritten.extend(&text[skipped as usize..]);
        }
    }
}

/// One reading of both streams.
struct Reading {
    streams: [NewOutput; 2],
    /// The time of the latest entry that was copied before, until the first entry has been read.
    copied_until: Option<Timestamp>,
}

impl Reading {
    /// Reads the entries up to the first error.
    fn read_all(&mut self, entries: Vec<Result<Entry, Error>>) -> Result<(), Error> {
        for entry in entries {
            self.read(entry?);
        }
        Ok(())
    }

    fn read(&mut self, entry: Entry) {
        // A reading that starts after everything that was copied may have missed something in between.
        if self.copied_until.take().is_some_and(|copied_until| entry.at > Some(copied_until)) {
            self.streams = Default::default();
            self.streams[entry.stream].unwritten.extend(GAP_NOTICE);
        }
        self.streams[entry.stream].read(entry.at, &entry.text);
    }

    fn unwritten_bytes(&self) -> usize {
        self.streams.iter().map(|stream| stream.unwritten.len()).sum()
    }
}

pub(crate) struct LogCopier<'a> {
    pub client: &'a Client,
    pub store: &'a Store,
    pub handle: &'a TaskHandle,
    pub record: &'a ContainerRecord,
    pub logs: &'a Logs,
    pub bookmark: &'a mut Bookmark,
}

impl LogCopier<'_> {
    /// Copies what Docker has, and with `follow_until` also what comes until that resolves.
    pub(crate) async fn copy(mut self, follow_until: Option<impl Future>) -> Result<(), Error> {
        let (mut files, mut reading) = self.open().await;
        let options = LogsOptions { follow: follow_until.is_some(), since: self.since(), ..LogsOptions::default() };
        let mut log = entries::read(self.client, self.record, options).ready_chunks(ENTRIES_PER_READ_MAX);
        let mut stop = pin!(async {
            match follow_until {
                Some(until) => drop(until.await),
                None => std::future::pending().await,
            }
        });
        let mut write_at = None::<Instant>;
        loop {
            let arrived = tokio::select! {
                entries = log.next() => entries,
                () = sleep_or_forever(write_at.map(|at| at - Instant::now())) => Some(Vec::new()),
                // What is not written yet is not bookmarked either, so the next reading has it again.
                () = &mut stop => return Ok(()),
            };
            let end = match arrived {
                Some(entries) => reading.read_all(entries).err().map(Err),
                None => Some(Ok(())),
            };
            if reading.unwritten_bytes() > 0 {
                let deadline = *write_at.get_or_insert_with(|| Instant::now() + BATCH_TIME);
                if end.is_some() || reading.unwritten_bytes() >= BATCH_BYTES || deadline <= Instant::now() {
                    files = self.write(files, &mut reading).await;
                    write_at = None;
                }
            }
            if let Some(outcome) = end {
                return outcome;
            }
        }
    }

    /// From when the log is asked for, in Unix seconds. With 0 Docker gives all of it.
    fn since(&self) -> i32 {
        let times = self.bookmark.0.iter().map(|mark| mark.last.at.0 / 1_000_000_000).filter(|&seconds| seconds > 0);
        // `bollard` takes 32 bits. Asking from the last time that fits only means more entries to skip.
        times.min().map_or(0, |seconds| i32::try_from(seconds - DISORDER_SECONDS_MAX).unwrap_or(i32::MAX))
    }

    async fn open(&mut self) -> ([LogRotator; 2], Reading) {
        let logs = self.logs.clone();
        let Bookmark(marks) = *self.bookmark;
        let (files, streams) = blocking(move || {
            let files = STREAMS.map(|stream| LogRotator::new(&logs, stream));
            let streams = [0, 1].map(|stream| NewOutput {
                copied: Some(marks[stream].last),
                skip_bytes: marks[stream].ahead + marks[stream].end.map_or(0, |end| files[stream].written_since(end)),
                ..NewOutput::default()
            });
            (files, streams)
        })
        .await;
        for (mark, file) in self.bookmark.0.iter_mut().zip(&files) {
            mark.end = mark.end.or(file.position());
        }
        self.store.put_or_warn(&self.record.id, *self.bookmark).await;
        let latest = marks.iter().map(|mark| mark.last).max().filter(|&latest| latest != EntryId::default());
        (files, Reading { streams, copied_until: latest.map(|latest| latest.at) })
    }

    /// Writes what is new, and moves the bookmark past it.
    async fn write(&mut self, mut files: [LogRotator; 2], reading: &mut Reading) -> [LogRotator; 2] {
        let batch = reading.streams.each_mut().map(|stream| std::mem::take(&mut stream.unwritten));
        let has_output = batch.each_ref().map(|bytes| !bytes.is_empty());
        let files = blocking(move || {
            for (file, bytes) in files.iter_mut().zip(batch) {
                file.write(&bytes);
            }
            files
        })
        .await;
        for stream in (0..2).filter(|&stream| has_output[stream]) {
            self.bookmark.0[stream] =
                Mark { last: reading.streams[stream].current, end: files[stream].position(), ahead: 0 };
        }
        self.store.put_or_warn(&self.record.id, *self.bookmark).await;
        self.handle.set_log_error(files.iter().find_map(LogRotator::error).map(Into::into));
        files
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_output(copied: (i64, u64), skip_bytes: u64, entries: &[(i64, &str)]) -> String {
        let copied = Some(EntryId { at: Timestamp(copied.0), ordinal: copied.1 });
        let mut stream = NewOutput { copied, skip_bytes, ..NewOutput::default() };
        for &(at, text) in entries {
            stream.read(Some(Timestamp(at)), text.as_bytes());
        }
        String::from_utf8(stream.unwritten).unwrap()
    }

    #[test]
    fn a_reading_goes_on_between_entries_of_one_time() {
        assert_eq!(new_output((5, 2), 0, &[(4, "a"), (5, "b"), (5, "c"), (5, "d"), (6, "e")]), "de");
    }

    #[test]
    fn what_was_written_but_not_bookmarked_is_not_written_again() {
        assert_eq!(new_output((1, 1), 6, &[(1, "one\n"), (2, "two\n"), (3, "three\n")]), "ree\n");
    }

    #[test]
    fn a_clock_that_is_set_back_loses_nothing() {
        assert_eq!(new_output((5, 1), 0, &[(5, "a"), (6, "b"), (2, "c")]), "bc");
    }
}
