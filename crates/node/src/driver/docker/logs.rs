//! Copies a container's output from Docker's log to the task's files, each byte once. It is the second choice, for a
//! container that has no relay, because Docker may drop or change what is in its log.
//!
//! A bookmark says which entry of Docker's log was copied last, and where the files ended then. After any break the log
//! is read again from there, less as many bytes as the files have gained beyond the bookmark.

use std::time::Duration;

use bytes::BytesMut;
use drover_model::Timestamp;
use drover_protocol::call::Output;
use drover_supervisor::{LogPosition, Logs, Rotator};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::container::Container;
use super::engine::{self, Engine, Error};
use super::output::{self, Entry};
use super::records::{Record, Records};
use super::resume::{self, Search};
use crate::blocking::blocking;
use crate::site::sleep;

/// Output is gathered for this long, or up to this size, for one write.
const BATCH_TIME: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 256 << 10;
/// How far one stream's entries may trail the other's in Docker's log.
const DISORDER_MAX_SECONDS: i64 = 5;

const STREAMS: [&str; 2] = ["stdout", "stderr"];

const GAP: &[u8] = b"\n[drover may have missed output here: Docker had already dropped that part of its log]\n";

/// For stdout and for stderr.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Bookmark([Mark; 2]);

impl Record for Bookmark {
    const PREFIX: &str = "log/";
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Mark {
    last: Place,
    end: Option<LogPosition>,
    /// How many bytes before `end` came after `last`: the start of a line that a relay did not finish.
    #[serde(default)]
    ahead: u64,
}

/// Where the next output goes in a task's files.
pub(super) async fn positions(logs: Logs) -> [Option<LogPosition>; 2] {
    blocking(move || STREAMS.map(|stream| Rotator::new(&logs, stream).position())).await
}

fn log_request<'a>(engine: &'a Engine, container: &str) -> engine::Request<'a> {
    let request = engine.get(format!("/containers/{container}/logs"));
    ["stdout", "stderr", "timestamps"].into_iter().fold(request, |it, name| it.with(name, true))
}

impl Bookmark {
    /// The place at which a relay broke off, which began to write to the task's files at `from`.
    pub(super) async fn after_relay(
        engine: &Engine,
        container: &Container,
        logs: &Logs,
        from: [Option<LogPosition>; 2],
    ) -> Result<Self, Error> {
        let logs = logs.clone();
        let tails = blocking(move || {
            [0, 1].map(|stream| {
                let files = Rotator::new(&logs, STREAMS[stream]);
                let (tail, written_at) = from[stream].and_then(|from| files.tail(from, resume::TAIL_BYTES)).unzip();
                (tail.unwrap_or_default(), written_at.map(Timestamp::from).unwrap_or_default(), files.position())
            })
        })
        .await;
        let mut searches = tails.each_ref().map(|(tail, written_at, _)| Search::new(tail, *written_at));
        if searches.iter().any(Search::is_possible) {
            match search(engine, container, &mut searches).await {
                Err(error @ Error::Unreachable(_)) => return Err(error),
                // The copier meets the same refusal, and reports it.
                Ok(()) | Err(Error::Refused { .. }) => {}
            }
        }
        Ok(Self([0, 1].map(|stream| {
            let search = &searches[stream];
            let (_, written_at, end) = tails[stream];
            match search.found() {
                Some(last) => Mark { last, end, ahead: search.unfinished },
                None if search.is_possible() => {
                    Mark { last: Place { at: written_at, ordinal: u64::MAX }, end, ahead: 0 }
                }
                None => Mark { end: from[stream], ..Mark::default() },
            }
        })))
    }
}

async fn search(engine: &Engine, container: &Container, searches: &mut [Search<Place>; 2]) -> Result<(), Error> {
    let mut answer = log_request(engine, &container.id).open().await?;
    let mut unread = BytesMut::new();
    let mut places = [Place::default(); 2];
    while let Some(chunk) = engine::chunk(&mut answer).await? {
        unread.extend_from_slice(&chunk);
        while let Some(Entry { stream, at, text }) = output::entry(&mut unread, container.tty, false) {
            let stream = usize::from(stream == Output::Stderr);
            let place = places[stream].next(at.unwrap_or(places[stream].at));
            searches[stream].read(place, place.at, &text);
            places[stream] = place;
        }
    }
    Ok(())
}

/// An entry of one stream: its time, and which of the entries with that time it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Place {
    at: Timestamp,
    ordinal: u64,
}

impl Place {
    fn next(self, at: Timestamp) -> Self {
        Self { at, ordinal: if at == self.at { self.ordinal + 1 } else { 1 } }
    }
}

/// Picks what is new from one reading of one stream.
#[derive(Default)]
struct Sieve {
    /// What was copied last before this reading, until the reading has got past it. From then on times do not count,
    /// since the clock may be set back.
    copied: Option<Place>,
    current: Place,
    /// Bytes past `copied` that are in the files already.
    surplus: u64,
    new: Vec<u8>,
}

impl Sieve {
    fn sift(&mut self, at: Timestamp, text: &[u8]) {
        self.current = self.current.next(at);
        self.copied.take_if(|copied| self.current > *copied);
        if self.copied.is_none() {
            let skipped = self.surplus.min(text.len() as u64);
            self.surplus -= skipped;
            self.new.extend(&text[skipped as usize..]);
        }
    }
}

/// Whether a reading that starts with this entry starts after everything that was copied, and so after a gap.
fn follows_gap(bookmark: &Bookmark, first: Timestamp) -> bool {
    let latest = bookmark.0.iter().map(|mark| mark.last).max().unwrap_or_default();
    latest != Place::default() && first > latest.at
}

pub(super) struct Copier<'a> {
    pub engine: &'a Engine,
    pub records: &'a Records,
    pub container: &'a str,
    pub tty: bool,
    pub logs: &'a Logs,
    pub bookmark: &'a mut Bookmark,
    /// Told why output is being dropped, or that it is not.
    pub report: &'a (dyn Fn(Option<String>) + Sync),
}

impl Copier<'_> {
    /// Copies what Docker has, and with `follow` what comes until that resolves.
    pub(super) async fn copy(mut self, follow: Option<impl Future>) -> Result<(), Error> {
        let (mut files, mut sieves) = self.open().await;
        let request = log_request(self.engine, self.container).with("follow", follow.is_some());
        let request = request.with("since", self.since());
        let mut until = std::pin::pin!(async {
            match follow {
                Some(until) => drop(until.await),
                None => std::future::pending().await,
            }
        });
        let mut answer = tokio::select! {
            answer = request.open() => answer?,
            () = &mut until => return Ok(()),
        };
        let (mut unread, mut due, mut is_first) = (BytesMut::new(), None::<Instant>, true);
        loop {
            let mut ended = None;
            tokio::select! {
                chunk = engine::chunk(&mut answer) => match chunk {
                    Ok(Some(chunk)) => unread.extend_from_slice(&chunk),
                    end => ended = Some(end.map(drop)),
                },
                () = sleep(due.map(|due| due - Instant::now())) => {}
                () = &mut until => return Ok(()),
            }
            while let Some(Entry { stream, at, text }) =
                output::entry(&mut unread, self.tty, matches!(ended, Some(Ok(()))))
            {
                let stream = usize::from(stream == Output::Stderr);
                let at = at.unwrap_or(sieves[stream].current.at);
                if std::mem::take(&mut is_first) && follows_gap(self.bookmark, at) {
                    sieves = Default::default();
                    sieves[stream].new.extend(GAP);
                }
                sieves[stream].sift(at, &text);
            }
            let gathered: usize = sieves.iter().map(|sieve| sieve.new.len()).sum();
            due = due.or((gathered > 0).then(|| Instant::now() + BATCH_TIME));
            if due.take_if(|due| ended.is_some() || gathered >= BATCH_BYTES || *due <= Instant::now()).is_some() {
                files = self.write(files, &mut sieves).await;
            }
            if let Some(outcome) = ended {
                return outcome;
            }
        }
    }

    /// In seconds since the epoch.
    fn since(&self) -> i64 {
        let times = self.bookmark.0.iter().map(|mark| mark.last.at.0 / 1_000_000_000).filter(|&seconds| seconds > 0);
        times.min().map_or(0, |seconds| seconds - DISORDER_MAX_SECONDS)
    }

    async fn open(&mut self) -> ([Rotator; 2], [Sieve; 2]) {
        let (logs, Bookmark(marks)) = (self.logs.clone(), *self.bookmark);
        let (files, sieves) = blocking(move || {
            let files = STREAMS.map(|stream| Rotator::new(&logs, stream));
            let sieves = [0, 1].map(|stream| Sieve {
                copied: Some(marks[stream].last),
                surplus: marks[stream].ahead + marks[stream].end.map_or(0, |end| files[stream].written_since(end)),
                ..Sieve::default()
            });
            (files, sieves)
        })
        .await;
        for (mark, file) in self.bookmark.0.iter_mut().zip(&files) {
            mark.end = mark.end.or(file.position());
        }
        self.records.note(self.container, *self.bookmark).await;
        (files, sieves)
    }

    async fn write(&mut self, mut files: [Rotator; 2], sieves: &mut [Sieve; 2]) -> [Rotator; 2] {
        let batch = sieves.each_mut().map(|sieve| std::mem::take(&mut sieve.new));
        let moved = batch.each_ref().map(|bytes| !bytes.is_empty());
        let files = blocking(move || {
            files.iter_mut().zip(batch).for_each(|(file, bytes)| file.write(&bytes));
            files
        })
        .await;
        for stream in (0..2).filter(|&stream| moved[stream]) {
            self.bookmark.0[stream] = Mark { last: sieves[stream].current, end: files[stream].position(), ahead: 0 };
        }
        self.records.note(self.container, *self.bookmark).await;
        (self.report)(files.iter().find_map(Rotator::dropping).map(Into::into));
        files
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sifted(copied: (i64, u64), surplus: u64, entries: &[(i64, &str)]) -> String {
        let copied = Some(Place { at: Timestamp(copied.0), ordinal: copied.1 });
        let mut sieve = Sieve { copied, surplus, ..Sieve::default() };
        entries.iter().for_each(|&(at, text)| sieve.sift(Timestamp(at), text.as_bytes()));
        String::from_utf8(sieve.new).unwrap()
    }

    #[test]
    fn a_reading_goes_on_between_entries_of_one_time() {
        assert_eq!(sifted((5, 2), 0, &[(4, "a"), (5, "b"), (5, "c"), (5, "d"), (6, "e")]), "de");
    }

    #[test]
    fn what_was_written_but_not_bookmarked_is_not_written_again() {
        assert_eq!(sifted((1, 1), 6, &[(1, "one\n"), (2, "two\n"), (3, "three\n")]), "ree\n");
    }

    #[test]
    fn a_clock_that_is_set_back_loses_nothing() {
        assert_eq!(sifted((5, 1), 0, &[(5, "a"), (6, "b"), (2, "c")]), "bc");
    }
}
