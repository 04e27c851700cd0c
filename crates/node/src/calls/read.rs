//! Streams a file, or a log across its rotations, and follows either by inotify.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_fs::blocking;
use drover_protocol::call::{CallError, Reply, Start};
use drover_storage::{SHARED_DIR, ServedPath, read_error};

use super::inotify::{FileChanges, FileWatcher};
use super::reply::{CallResult, Interrupted, Replies};

const CHUNK_BYTES: u64 = 64 << 10;

/// A position in an open file.
pub(super) struct Cursor {
    file: Arc<File>,
    path: String,
    offset: u64,
}

impl Cursor {
    fn open(root: &Path, path: String, start: Start) -> Result<Self, CallError> {
        let found = ServedPath::new(root, &path)?;
        let offset = locate(&[found.stat()?.size], start).1;
        Ok(Self { file: Arc::new(found.open()?), path, offset })
    }

    /// Sends up to `left` bytes, or to the end of the file.
    async fn send(&mut self, replies: &mut Replies, left: &mut u64) -> Result<(), Interrupted> {
        while *left > 0 {
            let file = self.file.clone();
            let offset = self.offset;
            let mut bytes = vec![0; CHUNK_BYTES.min(*left) as usize];
            let read = blocking(move || file.read_at(&mut bytes, offset).map(|length| (bytes, length))).await;
            let (mut bytes, length) = read.map_err(|error| read_error(&self.path, &error))?;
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

/// Finds the file that `start` falls in, among consecutive files with these sizes, and the offset in it.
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

/// With a watcher the file is followed. That ends when it is deleted, and starts over when it is truncated.
pub(super) async fn send_file(
    root: PathBuf,
    path: String,
    start: Start,
    limit: Option<u64>,
    watcher: Option<&FileWatcher>,
    replies: &mut Replies,
) -> CallResult {
    let mut cursor = blocking(move || Cursor::open(&root, path, start)).await?;
    let handle = format!("/proc/self/fd/{}", cursor.file.as_raw_fd());
    let mut changes = match watcher {
        Some(watcher) => Some(watcher.follow(Path::new(&handle)).await?),
        None => None,
    };
    let mut left = limit.unwrap_or(u64::MAX);
    replies.send(&Reply::Opened).await?;
    loop {
        let now = cursor.file.metadata().map_err(|error| read_error(&cursor.path, &error))?;
        if now.len() < cursor.offset {
            cursor.offset = 0;
        }
        cursor.send(replies, &mut left).await?;
        match &mut changes {
            Some(changes) if left > 0 && now.nlink() > 0 => changes.next().await,
            _ => return Ok(Reply::Done),
        }
    }
}

/// The numbered files of one stream of a task.
#[derive(Clone)]
pub(super) struct LogFiles {
    pub root: PathBuf,
    /// As in `web.stdout`.
    pub stem: String,
}

impl LogFiles {
    fn dir(&self) -> Result<ServedPath, CallError> {
        ServedPath::new(&self.root, &format!("{SHARED_DIR}/logs"))
    }

    fn path(&self, index: u64) -> String {
        format!("{SHARED_DIR}/logs/{}.{index}", self.stem)
    }

    fn indexes(&self) -> Result<Vec<u64>, CallError> {
        let listed =
            File::open(self.dir()?.handle().join(".")).and_then(|dir| drover_supervisor::log_indexes(dir, &self.stem));
        listed.map_err(|error| read_error(&self.stem, &error))
    }

    pub(super) async fn changes(&self, watcher: &FileWatcher) -> Result<FileChanges, CallError> {
        let log = self.clone();
        let dir = blocking(move || log.dir()).await?;
        watcher.follow(&dir.handle()).await
    }

    /// Opens the file that `start` falls in, among those numbered above `after`.
    pub(super) async fn open(&self, after: Option<u64>, start: Start) -> Result<Option<(u64, Cursor)>, CallError> {
        let log = self.clone();
        blocking(move || log.find(after, start)).await
    }

    fn find(&self, after: Option<u64>, start: Start) -> Result<Option<(u64, Cursor)>, CallError> {
        let size = |index| Some((index, ServedPath::new(&self.root, &self.path(index)).ok()?.stat().ok()?.size));
        let later = self.indexes()?.into_iter().filter(|&index| Some(index) > after);
        let (indexes, sizes): (Vec<_>, Vec<_>) = later.filter_map(size).unzip();
        let (first, mut offset) = locate(&sizes, start);
        for &index in indexes.iter().skip(first) {
            match Cursor::open(&self.root, self.path(index), Start::FromStart(std::mem::take(&mut offset))) {
                // The file was rotated away just now.
                Err(CallError::NotFound(_)) => {}
                opened => return Ok(Some((index, opened?))),
            }
        }
        Ok(None)
    }

    /// Sends the log from `current` on. When following, it goes on with what is added until the future resolves.
    pub(super) async fn send(
        self,
        mut current: Option<(u64, Cursor)>,
        following: Option<(FileChanges, impl Future<Output = ()>)>,
        replies: &mut Replies,
    ) -> CallResult {
        let mut following = following.map(|(changes, end)| (changes, Box::pin(end)));
        loop {
            // A file is whole once the next exists, so look for the next before reading this one to its end.
            let next = self.open(current.as_ref().map(|(index, _)| *index), Start::FromStart(0)).await?;
            if let Some((index, cursor)) = &mut current {
                cursor.send(replies, &mut { u64::MAX }).await?;
                if let Some(note) = next.as_ref().and_then(|(next, _)| gap_note(*index, *next)) {
                    replies
                        .send(&Reply::Data { file: cursor.path.clone(), offset: cursor.offset, bytes: note.into() })
                        .await?;
                }
            }
            if next.is_some() {
                current = next;
                continue;
            }

            let Some((changes, end)) = &mut following else { return Ok(Reply::Done) };
            tokio::select! {
                () = changes.next() => {}
                () = end => following = None,
            }
        }
    }
}

/// A reader who is slower than the task falls behind the files that are kept, and must not take the rest for the whole.
fn gap_note(read: u64, next: u64) -> Option<String> {
    let missed = next - read - 1;
    (missed > 0)
        .then(|| format!("\n[drover skipped {missed} of the log's files here: they were rotated away unread]\n"))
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
