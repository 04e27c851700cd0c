//! The one task that writes the log file. All queued records share a frame and an fsync.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_protocol::encode;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::disk::is_full;
use super::envelope::{self, Magic};
use super::log::Record;
use super::{Disk, frames};
use crate::StartError;

pub(super) const FILE: &str = "log";
const QUEUE_MAX: usize = 256;
/// Holds a length up to which the log is known to have been complete. This distinguishes damage at the end of the log
/// from a torn write.
const MARK_FILE: &str = "log-mark";
const MARK_MAGIC: Magic = b"drvrmark";
/// Under steady writes the mark is moved this often, and otherwise when they pause.
const MARK_EVERY: Duration = Duration::from_secs(2);
/// How long a lazy record waits for another write to share an fsync with.
const LAZY_DELAY: Duration = Duration::from_millis(500);
pub(super) const FULL_DISK_RETRY: Duration = Duration::from_millis(500);

pub(super) enum Write {
    /// Records, and a callback to run once they are durable.
    Records(Vec<Record>, Box<dyn FnOnce() + Send>),
    /// A record that may be lost, and that the next of its kind supersedes.
    Lazily(Record),
    Mark(oneshot::Sender<()>),
    /// Rewrites the file with `all` or, if the disk has no space for that, appends `or_else`.
    Compact {
        all: Vec<Record>,
        or_else: Record,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Status {
    pub(super) bytes: u64,
    /// Whether the reserve is in use, so that new writes should be refused.
    pub(super) full: bool,
}

pub(super) fn stopped() -> io::Error {
    io::Error::other("the log can no longer be written")
}

pub(super) async fn read_mark(disk: &dyn Disk) -> Result<u64, StartError> {
    let mark = disk.read(MARK_FILE).await?.map_or(Ok(0), |bytes| envelope::unwrap(MARK_MAGIC, &bytes));
    mark.map_err(|cause| StartError::Format { file: MARK_FILE, cause })
}

pub(super) struct Writer {
    disk: Arc<dyn Disk>,
    queue: mpsc::Receiver<Write>,
    status: watch::Sender<Status>,
    records: Vec<Record>,
    callbacks: Vec<Box<dyn FnOnce() + Send>>,
    lazy: Option<Record>,
    reserve_tried: Instant,
    /// Since when the log has been longer than its mark.
    unmarked: Option<Instant>,
}

impl Writer {
    pub(super) fn new(disk: Arc<dyn Disk>, bytes: u64) -> (Self, mpsc::Sender<Write>, watch::Receiver<Status>) {
        let (writes, queue) = mpsc::channel(QUEUE_MAX);
        let (status, watcher) = watch::channel(Status { bytes, full: false });
        let records = Vec::new();
        let callbacks = Vec::new();
        (
            Self { disk, queue, status, records, callbacks, lazy: None, reserve_tried: Instant::now(), unmarked: None },
            writes,
            watcher,
        )
    }

    /// Any error but a full disk is fatal: after a failed fsync the file's contents are unknown.
    pub(super) async fn run(mut self) -> io::Result<()> {
        self.take_reserve().await?;
        let mut writes = Vec::new();
        loop {
            let full = self.status.borrow().full;
            let timeout_after =
                if full || self.lazy.is_some() || self.unmarked.is_some() { LAZY_DELAY } else { Duration::MAX };
            let received = timeout(timeout_after, self.queue.recv_many(&mut writes, QUEUE_MAX)).await;
            for write in writes.drain(..) {
                self.take(write).await?;
            }
            if !self.callbacks.is_empty() || !matches!(received, Ok(1..)) {
                self.flush().await?;
            }
            if self.unmarked.is_some_and(|since| received.is_err() || since.elapsed() >= MARK_EVERY) {
                self.mark().await?;
            }
            if received == Ok(0) {
                return Ok(());
            }
            if full && self.reserve_tried.elapsed() >= FULL_DISK_RETRY {
                self.take_reserve().await?;
            }
        }
    }

    async fn take(&mut self, write: Write) -> io::Result<()> {
        match write {
            Write::Records(records, done) => {
                self.records.extend(records);
                self.callbacks.push(done);
            }
            Write::Lazily(record) => self.lazy = Some(record),
            Write::Mark(done) => {
                self.flush().await?;
                self.mark().await?;
                let _ = done.send(());
            }
            Write::Compact { all, or_else } => {
                self.flush().await?;
                if !self.compact(&all).await? {
                    self.records.push(or_else);
                    self.flush().await?;
                }
            }
        }
        Ok(())
    }

    async fn mark(&mut self) -> io::Result<()> {
        self.unmarked = None;
        let mark = envelope::wrap(MARK_MAGIC, drover_model::Format::One, &self.status.borrow().bytes)?;
        self.disk.replace(MARK_FILE, mark).await.or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })
    }

    /// Rewrites the file, and returns whether there was space for it.
    async fn compact(&mut self, all: &[Record]) -> io::Result<bool> {
        let mut file = frames::empty();
        // An empty last frame keeps damage to the frame before it from looking like a torn write.
        for records in [all, &[]] {
            file.extend(frames::frame(file.len() as u64, &encode(&records)?)?);
        }
        let bytes = file.len() as u64;
        self.disk.remove(MARK_FILE).await?;
        self.unmarked = Some(Instant::now());
        match self.disk.replace(FILE, file.into()).await {
            Err(error) if is_full(&error) => return Ok(false),
            replaced => replaced?,
        }
        self.status.send_modify(|status| status.bytes = bytes);
        Ok(true)
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.records.extend(self.lazy.take());
        if !self.records.is_empty() {
            let offset = self.status.borrow().bytes;
            let frame = Bytes::from(frames::frame(offset, &encode(&std::mem::take(&mut self.records))?)?);
            while let Err(error) = self.disk.append(FILE, offset, frame.clone()).await {
                self.free_space(error).await?;
            }
            self.status.send_modify(|status| status.bytes += frame.len() as u64);
            self.unmarked.get_or_insert_with(Instant::now);
        }
        for done in self.callbacks.drain(..) {
            done();
        }
        Ok(())
    }

    async fn free_space(&mut self, error: io::Error) -> io::Result<()> {
        if !is_full(&error) {
            return Err(error);
        }
        if self.set_full(true) {
            return self.disk.reserve(false).await;
        }
        sleep(FULL_DISK_RETRY).await;
        Ok(())
    }

    async fn take_reserve(&mut self) -> io::Result<()> {
        self.reserve_tried = Instant::now();
        match self.disk.reserve(true).await {
            Err(error) if !is_full(&error) => return Err(error),
            reserved => self.set_full(reserved.is_err()),
        };
        Ok(())
    }

    /// Records whether the disk is full, and returns whether that has changed.
    fn set_full(&self, full: bool) -> bool {
        let changed = self.status.send_if_modified(|status| std::mem::replace(&mut status.full, full) != full);
        match (changed, full) {
            (true, true) => {
                tracing::error!("the disk is full: changes are refused until there is room in the data folder")
            }
            (true, false) => tracing::warn!("the disk has room again"),
            (false, _) => {}
        }
        changed
    }
}
