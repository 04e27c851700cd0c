//! The Raft log. All of it is in memory, where snapshots keep it short; the disk holds the records that built it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use drover_model::ServerId;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, Membership, RaftLogReader};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};

use super::writer::{self, FILE, Write, Writer};
use super::{Disk, FormatError, envelope, frames};
use crate::StartError;
use crate::raft::{Entry, LogId, Member, Types, Vote};

/// About how much of the log goes to a follower in one message.
const SEND_BYTES: usize = 2 << 20;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// One change to the log. Reading them in order gives its [`Contents`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Record {
    Vote(Vote),
    Entry(Entry),
    Committed(Option<LogId>),
    TruncatedAfter(Option<LogId>),
    PurgedUpTo(LogId),
}

#[derive(Default, Clone)]
pub(super) struct Contents {
    vote: Option<Vote>,
    committed: Option<LogId>,
    purged: Option<LogId>,
    entries: BTreeMap<u64, Entry>,
}

impl Contents {
    fn apply(&mut self, record: Record) {
        match record {
            Record::Vote(vote) => self.vote = Some(vote),
            Record::Entry(entry) => drop(self.entries.insert(entry.log_id.index, entry)),
            Record::Committed(committed) => self.committed = committed,
            Record::TruncatedAfter(last) => drop(self.entries.split_off(&last.map_or(0, |last| last.index + 1))),
            Record::PurgedUpTo(last) => {
                self.entries = self.entries.split_off(&(last.index + 1));
                self.purged = Some(last);
            }
        }
    }

    /// The fewest records that give these contents.
    fn records(&self) -> Vec<Record> {
        let marks = [self.vote.map(Record::Vote), self.purged.map(Record::PurgedUpTo)];
        let entries = self.entries.values().cloned().map(Record::Entry);
        marks.into_iter().flatten().chain(entries).chain([Record::Committed(self.committed)]).collect()
    }

    fn last(&self) -> Option<LogId> {
        self.entries.last_key_value().map(|(_, entry)| entry.log_id).or(self.purged)
    }
}

#[derive(Clone)]
pub(crate) struct Log {
    contents: Arc<Mutex<Contents>>,
    writes: mpsc::Sender<Write>,
    status: watch::Receiver<writer::Status>,
    is_saving_vote: watch::Sender<bool>,
}

impl Log {
    /// Opens the log, dropping a torn tail. The future writes the file until every clone of the log is dropped.
    ///
    /// `expected` is whether this server has been in a cluster, and so must have a log.
    pub(crate) async fn open(
        disk: Arc<dyn Disk>,
        expected: bool,
    ) -> Result<(Self, impl Future<Output = io::Result<()>> + Send), StartError> {
        let unreadable = |cause| StartError::Format { file: FILE, cause };
        let file = match disk.read(FILE).await? {
            Some(file) => file,
            None if expected => return Err(StartError::Incomplete { missing: FILE, present: super::identity::FILE }),
            None => {
                disk.replace(FILE, frames::empty().into()).await?;
                frames::empty().into()
            }
        };
        let (payloads, end) = frames::read(&file).map_err(unreadable)?;
        if (end as u64) < writer::read_mark(&*disk).await? {
            return Err(unreadable(FormatError::Damaged(end)));
        }
        if !expected && !payloads.is_empty() {
            return Err(StartError::Incomplete { missing: super::identity::FILE, present: FILE });
        }
        let mut contents = Contents::default();
        for payload in payloads {
            for r in envelope::decode::<Vec<Record>>(payload).map_err(unreadable)? {
                contents.apply(r);
            }
        }
        if end < file.len() {
            tracing::warn!(
                "dropping {} bytes at the end of the log, from a write that never finished",
                file.len() - end
            );
        }
        // Sync the file: a crashed process may have left its last frame only in the page cache, and Raft will rely on
        // it.
        disk.cut(FILE, end as u64).await?;
        let (writer, writes, status) = Writer::new(disk, end as u64);
        Ok((
            Self {
                contents: Arc::new(Mutex::new(contents)),
                writes,
                status,
                is_saving_vote: watch::Sender::new(false),
            },
            writer.run(),
        ))
    }

    pub(crate) fn is_purged(&self) -> bool {
        self.contents.lock().purged.is_some()
    }

    pub(crate) fn disk_is_full(&self) -> bool {
        self.status.borrow().full
    }

    pub(crate) fn is_saving_vote(&self) -> watch::Receiver<bool> {
        self.is_saving_vote.subscribe()
    }

    /// Resolves once the file is at least this long.
    pub(crate) async fn grown_to(&self, bytes: u64) {
        self.until(|status| status.bytes >= bytes).await;
    }

    /// Resolves once the disk is full.
    pub(crate) async fn filled(&self) {
        self.until(|status| status.full).await;
    }

    async fn until(&self, holds: impl FnMut(&writer::Status) -> bool) {
        if self.status.clone().wait_for(holds).await.is_err() {
            std::future::pending().await
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.status.borrow().bytes
    }

    pub(crate) fn last_membership(&self) -> Option<Membership<ServerId, Member>> {
        self.contents.lock().entries.values().rev().find_map(|entry| match &entry.payload {
            EntryPayload::Membership(membership) => Some(membership.clone()),
            EntryPayload::Blank | EntryPayload::Normal(_) => None,
        })
    }

    /// Marks the whole log as complete, so that later damage to it cannot be mistaken for a torn write.
    pub(crate) async fn close(&self) -> io::Result<()> {
        let (done, marked) = oneshot::channel();
        self.send(Write::Mark(done)).await?;
        tokio::time::timeout(CLOSE_TIMEOUT, marked).await?.map_err(|_| writer::stopped())
    }

    /// Appends the entry that `make` builds from the next term and index, and votes in that term. Only recovery uses
    /// this.
    pub(crate) async fn force(&mut self, make: impl FnOnce(u64, u64) -> (Vote, Entry)) -> io::Result<()> {
        let (vote, entry) = {
            let contents = self.contents.lock();
            let term = contents.vote.map_or(0, |vote| vote.leader_id.term);
            make(term + 1, contents.last().map_or(0, |last| last.index + 1))
        };
        self.record_durably(vec![Record::Vote(vote), Record::Entry(entry)]).await
    }

    fn remember(&self, records: &[Record]) {
        let mut contents = self.contents.lock();
        for record in records {
            contents.apply(record.clone());
        }
    }

    async fn send(&self, write: Write) -> io::Result<()> {
        self.writes.send(write).await.map_err(|_| writer::stopped())
    }

    async fn record_durably(&self, records: Vec<Record>) -> io::Result<()> {
        let (done, written) = oneshot::channel();
        self.remember(&records);
        self.send(Write::Records(records, Box::new(move || done.send(()).unwrap_or(())))).await?;
        written.await.map_err(|_| writer::stopped())
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let contents = self.contents.lock();
        // `BTreeMap::range` panics if the start is past the end, so only the start is passed to it.
        let from_start = contents.entries.range((range.start_bound().cloned(), std::ops::Bound::Unbounded));
        Ok(from_start.take_while(|(index, _)| range.contains(index)).map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut bytes = 0;
        entries.retain(|entry| {
            let fits = bytes < SEND_BYTES;
            bytes += if let EntryPayload::Normal(proposal) = &entry.payload { proposal.bytes.len() } else { 0 };
            fits
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.contents.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let contents = self.contents.lock();
        Ok(LogState { last_purged_log_id: contents.purged, last_log_id: contents.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.is_saving_vote.send_replace(true);
        let saved = self.record_durably(vec![Record::Vote(*vote)]).await;
        self.is_saving_vote.send_replace(false);
        saved
    }

    /// The commit index is stored so that a server which restarts without a quorum can serve stale reads and a backup.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.remember(&[Record::Committed(committed)]);
        self.send(Write::Lazily(Record::Committed(committed))).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.contents.lock().committed)
    }

    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        done: IOFlushed<Types>,
    ) -> io::Result<()> {
        let records: Vec<_> = entries.into_iter().map(Record::Entry).collect();
        self.remember(&records);
        self.send(Write::Records(records, Box::new(move || done.io_completed(Ok(()))))).await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.record_durably(vec![Record::TruncatedAfter(last)]).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let record = Record::PurgedUpTo(last);
        self.remember(std::slice::from_ref(&record));
        let all = self.contents.lock().records();
        self.send(Write::Compact { all, or_else: record }).await
    }
}
