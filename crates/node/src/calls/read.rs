//! Streams a file, or a log across its rotations, and follows either by inotify.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_protocol::call::{CallError, Reply, Start};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;

use super::beneath::{Found, failed};
use super::{Ended, Replies};
use crate::blocking::blocking;
use crate::folders::SHARED;

const CHUNK_BYTES: u64 = 64 << 10;

/// A place in an open file.
struct Cursor {
    file: Arc<File>,
    path: String,
    offset: u64,
}

impl Cursor {
    fn open(root: &Path, path: String, start: Start) -> Result<Self, CallError> {
        let found = Found::new(root, &path)?;
        let offset = locate(&[found.stat()?.size], start).1;
        Ok(Self { file: Arc::new(found.open()?), path, offset })
    }

    /// Sends up to `left` bytes, or to the end of the file.
    async fn send(&mut self, replies: &mut Replies, left: &mut u64) -> Result<(), Ended> {
        while *left > 0 {
            let (file, offset, mut bytes) = (self.file.clone(), self.offset, vec![0; CHUNK_BYTES.min(*left) as usize]);
            let read = blocking(move || file.read_at(&mut bytes, offset).map(|length| (bytes, length))).await;
            let (mut bytes, length) = read.map_err(|error| failed(&self.path, &error))?;
            if length == 0 {
                break;
            }
            bytes.truncate(length);
            self.offset += length as u64;
            *left -= length as u64;
            replies.send(&Reply::Data { file: self.path.clone(), offset: self.offset, bytes: bytes.into() }).await?;
        }
        Ok(())
    }
}

/// Which of a row of files with these sizes `start` falls in, and where.
fn locate(sizes: &[u64], start: Start) -> (usize, u64) {
    let total = sizes.iter().fold(0u64, |total, &size| total.saturating_add(size));
    let mut offset = match start {
        Start::FromStart(offset) => offset.min(total),
        Start::FromEnd(offset) => total.saturating_sub(offset),
    };
    let mut index = 0;
    while index + 1 < sizes.len() && offset >= sizes[index] {
        offset -= sizes[index];
        index += 1;
    }
    (index, offset)
}

/// Wakes when a file, or anything in a folder, changes.
struct Changes(AsyncFd<OwnedFd>);

impl Changes {
    fn of(handle: &Path) -> Result<Self, CallError> {
        let watch = || {
            let changes = inotify::init(CreateFlags::CLOEXEC)?;
            inotify::add_watch(&changes, handle, WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::ATTRIB)?;
            super::pollable(changes)
        };
        watch()
            .map(Self)
            .map_err(|error| CallError::Failed(format!("cannot follow it (see fs.inotify limits): {error}")))
    }

    async fn next(&self) {
        let read = |changes: &OwnedFd| io::Result::Ok(rustix::io::read(changes, &mut [0; 4096])?);
        self.0.async_io(tokio::io::Interest::READABLE, read).await.ok();
    }
}

/// Following ends when the file is deleted, and starts over when it is cut short.
pub(super) async fn file(
    root: PathBuf,
    path: String,
    start: Start,
    limit: Option<u64>,
    follow: bool,
    replies: &mut Replies,
) -> Result<Reply, Ended> {
    let mut cursor = blocking(move || Cursor::open(&root, path, start)).await?;
    let handle = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&cursor.file));
    let changes = follow.then(|| Changes::of(Path::new(&handle))).transpose()?;
    let mut left = limit.unwrap_or(u64::MAX);
    replies.send(&Reply::Opened).await?;
    loop {
        let now = cursor.file.metadata().map_err(|error| failed(&cursor.path, &error))?;
        if now.len() < cursor.offset {
            cursor.offset = 0;
        }
        cursor.send(replies, &mut left).await?;
        match &changes {
            Some(changes) if left > 0 && now.nlink() > 0 => changes.next().await,
            _ => return Ok(Reply::Done),
        }
    }
}

/// The numbered files of one stream of a task.
#[derive(Clone)]
pub(super) struct Log {
    pub root: PathBuf,
    /// As in `web.stdout`.
    pub stem: String,
}

impl Log {
    fn folder(&self) -> Result<Found, CallError> {
        Found::new(&self.root, &format!("{SHARED}/logs"))
    }

    fn path(&self, index: u64) -> String {
        format!("{SHARED}/logs/{}.{index}", self.stem)
    }

    fn indexes(&self) -> Result<Vec<u64>, CallError> {
        let listed =
            File::open(self.folder()?.handle().join(".")).and_then(|dir| drover_keeper::log_indexes(dir, &self.stem));
        listed.map_err(|error| failed(&self.stem, &error))
    }

    /// Opens the file that `start` falls in, among those numbered above `after`.
    fn open(&self, after: Option<u64>, start: Start) -> Result<Option<(u64, Cursor)>, CallError> {
        let size = |index| Some((index, Found::new(&self.root, &self.path(index)).ok()?.stat().ok()?.size));
        let later = self.indexes()?.into_iter().filter(|&index| Some(index) > after);
        let (indexes, sizes): (Vec<_>, Vec<_>) = later.filter_map(size).unzip();
        let (first, mut offset) = locate(&sizes, start);
        for &index in indexes.iter().skip(first) {
            match Cursor::open(&self.root, self.path(index), Start::FromStart(std::mem::take(&mut offset))) {
                // It was rotated away just now.
                Err(CallError::NotFound(_)) => {}
                opened => return Ok(Some((index, opened?))),
            }
        }
        Ok(None)
    }

    /// Sends the log, and goes on sending what is added until `over` resolves.
    pub(super) async fn send(
        self,
        mut start: Start,
        over: Option<impl Future<Output = ()>>,
        replies: &mut Replies,
    ) -> Result<Reply, Ended> {
        let log = self.clone();
        let folder = blocking(move || log.folder()).await?;
        let mut following =
            over.map(|over| Changes::of(&folder.handle()).map(|changes| (changes, Box::pin(over)))).transpose()?;
        let mut current: Option<(u64, Cursor)> = None;
        let mut opened = false;
        loop {
            // A file is whole once the next exists, so look for the next before reading this one to its end.
            let (log, after) = (self.clone(), current.as_ref().map(|(index, _)| *index));
            let from = std::mem::replace(&mut start, Start::FromStart(0));
            let next = blocking(move || log.open(after, from)).await?;
            if !std::mem::replace(&mut opened, true) {
                replies.send(&Reply::Opened).await?;
            }
            if let Some((_, cursor)) = &mut current {
                cursor.send(replies, &mut { u64::MAX }).await?;
            }
            if next.is_some() {
                current = next;
                continue;
            }
            let Some((changes, over)) = &mut following else { return Ok(Reply::Done) };
            tokio::select! {
                () = changes.next() => {}
                () = over => following = None,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_count_across_files_and_stop_at_the_ends() {
        let at = |start| locate(&[10, 0, 5], start);
        assert_eq!([9, 10, 12, 99].map(|offset| at(Start::FromStart(offset))), [(0, 9), (2, 0), (2, 2), (2, 5)]);
        assert_eq!([0, 6, 99].map(|offset| at(Start::FromEnd(offset))), [(2, 5), (0, 9), (0, 0)]);
    }
}
