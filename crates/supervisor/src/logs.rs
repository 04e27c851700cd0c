//! Writes one stream of output to numbered files of bounded size and count.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags};
use serde::{Deserialize, Serialize};

use crate::run::Logs;

/// The numbers of the files called `STEM.N` in an open directory, lowest first.
pub fn log_indexes(dir: impl AsFd, stem: &str) -> io::Result<Vec<u64>> {
    let index = |name: &str| name.strip_prefix(stem)?.strip_prefix('.')?.parse::<u64>().ok();
    let mut indexes = Vec::new();
    for entry in Dir::read_from(dir)? {
        indexes.extend(entry?.file_name().to_str().ok().and_then(index));
    }
    indexes.sort_unstable();
    Ok(indexes)
}

/// A place in a stream's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    index: u64,
    bytes: u64,
}

/// Writes one of a task's streams to its files.
pub struct LogRotator {
    logs: Logs,
    stem: String,
    current: Option<CurrentFile>,
    dropped: Option<DroppedOutput>,
}

struct CurrentFile {
    file: File,
    index: u64,
    bytes: u64,
    /// Whether the last write ended inside a line.
    mid_line: bool,
}

struct DroppedOutput {
    bytes: usize,
    cause: String,
}

impl LogRotator {
    /// Continues in the highest file of `stream`, which is made if there is none.
    pub fn new(logs: &Logs, stream: &str) -> Self {
        let mut rotator =
            Self { logs: logs.clone(), stem: format!("{}.{stream}", logs.name), current: None, dropped: None };
        rotator.current = rotator.open(None).ok();
        rotator
    }

    /// Where the next output goes, unless no file can be opened.
    pub fn position(&self) -> Option<LogPosition> {
        self.current.as_ref().map(|current| LogPosition { index: current.index, bytes: current.bytes })
    }

    /// How much the files have gained since `earlier`, as far as they are still kept.
    pub fn written_since(&self, earlier: LogPosition) -> u64 {
        let Some(now) = self.position() else { return 0 };
        let oldest_kept = now.index.saturating_sub(self.logs.max_files);
        let size = |index| self.logs.dir.join(format!("{}.{index}", self.stem)).symlink_metadata();
        let full: u64 = (earlier.index.max(oldest_kept)..now.index).flat_map(size).map(|file| file.len()).sum();
        (full + now.bytes).saturating_sub(earlier.bytes)
    }

    /// The last bytes that the files have gained since `earlier`, and when they were written.
    pub fn tail(&self, earlier: LogPosition, bytes_max: u64) -> Option<(Vec<u8>, SystemTime)> {
        let current = self.current.as_ref()?;
        let mut missing = self.written_since(earlier).min(bytes_max);
        let mut tail = Vec::new();
        for index in (earlier.index..=current.index).rev() {
            let Some(part) = self.read_end(index, missing).ok().filter(|_| missing > 0) else { break };
            missing -= part.len() as u64;
            tail.splice(..0, part);
        }
        Some((tail, current.file.metadata().and_then(|file| file.modified()).ok()?))
    }

    fn read_end(&self, index: u64, bytes_max: u64) -> io::Result<Vec<u8>> {
        let path = self.logs.dir.join(format!("{}.{index}", self.stem));
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes_max)))?;
        let mut end = Vec::new();
        file.take(bytes_max).read_to_end(&mut end)?;
        Ok(end)
    }

    /// Why output is being dropped, while it is.
    pub fn error(&self) -> Option<&str> {
        self.dropped.as_ref().map(|dropped| &*dropped.cause)
    }

    /// Never fails: what cannot be written is dropped, and the log says how much once it takes writes again.
    pub fn write(&mut self, output: &[u8]) {
        self.write_by(output, |mut file, bytes| file.write(bytes));
    }

    /// Like [`Self::write`], with `put` in place of `write(2)`. Returns how many bytes were dropped.
    pub(crate) fn write_by(&mut self, mut output: &[u8], put: impl Fn(&File, &[u8]) -> io::Result<usize>) -> usize {
        if let Err(error) = self.write_drop_notice().and_then(|()| self.append(&mut output, put)) {
            let earlier = self.dropped.take().map_or(0, |dropped| dropped.bytes);
            self.dropped = Some(DroppedOutput { bytes: earlier + output.len(), cause: error.to_string() });
        }
        output.len()
    }

    fn write_drop_notice(&mut self) -> io::Result<()> {
        if let Some(DroppedOutput { bytes, cause }) = &self.dropped {
            let note = format!("\n[drover dropped {bytes} bytes of output here: {cause}]\n");
            self.append(&mut note.as_bytes(), |mut file, bytes| file.write(bytes))?;
            self.dropped = None;
        }
        Ok(())
    }

    /// Leaves in `output` what was not written.
    fn append(&mut self, output: &mut &[u8], put: impl Fn(&File, &[u8]) -> io::Result<usize>) -> io::Result<()> {
        while !output.is_empty() {
            let mut current = match self.current.take() {
                Some(current) => current,
                None => self.open(None)?,
            };
            let free_bytes = self.logs.max_file_bytes.max(1).saturating_sub(current.bytes);
            let fits = fitting_bytes(output, free_bytes, current.bytes == 0 || current.mid_line);
            if fits == 0 {
                self.current = Some(self.open(Some(current.index.saturating_add(1)))?);
                continue;
            }
            // Somebody may have truncated or added to the file, and `splice` refuses one that is open for appending.
            current.file.seek(SeekFrom::End(0))?;
            let written = put(&current.file, &output[..fits])?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            current.mid_line = !output[..written].ends_with(b"\n");
            current.bytes += written as u64;
            *output = &output[written..];
            self.current = Some(current);
        }
        Ok(())
    }

    /// Opens the file with this number, or the highest, and removes those that are one too many.
    fn open(&self, index: Option<u64>) -> io::Result<CurrentFile> {
        // The task may own these directories. It must not be able to point the supervisor's writes at any other file.
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir: OwnedFd = rustix::fs::openat2(CWD, &self.logs.dir, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let indexes = log_indexes(&dir, &self.stem)?;
        let index = index.or(indexes.last().copied()).unwrap_or(0);
        let name = |index: u64| format!("{}.{index}", self.stem);
        for &old in indexes.iter().filter(|&&old| old.saturating_add(self.logs.max_files.max(1)) <= index) {
            rustix::fs::unlinkat(&dir, name(old), AtFlags::empty()).ok();
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::openat(&dir, name(index), flags | OFlags::CLOEXEC, Mode::from(0o644))?);
        let found = file.metadata()?;
        // A task may plant a full file with the highest number, after which there would be no next one.
        let is_last_possible = index == u64::MAX && found.len() > 0;
        if !found.is_file() || is_last_possible {
            return Err(io::Error::other(format!("{} is not a log file", name(index))));
        }
        Ok(CurrentFile { file, index, bytes: found.len(), mid_line: false })
    }
}

/// How much of `output` goes into a file with `free_bytes` left. Files end with a line, unless `must_fill`.
fn fitting_bytes(output: &[u8], free_bytes: u64, must_fill: bool) -> usize {
    let Some(head) = usize::try_from(free_bytes)
        .ok()
        .filter(|&free_bytes| free_bytes < output.len())
        .map(|free_bytes| &output[..free_bytes])
    else {
        return output.len();
    };
    match head.iter().rposition(|&byte| byte == b'\n') {
        Some(newline) => newline + 1,
        None if must_fill => head.len(),
        None => 0,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn logs(dir: &tempfile::TempDir, max_file_bytes: u64) -> Logs {
        Logs { dir: dir.path().canonicalize().unwrap(), name: "t".into(), max_files: 3, max_file_bytes }
    }

    fn files(logs: &Logs) -> Vec<(u64, String)> {
        let indexes = log_indexes(File::open(&logs.dir).unwrap(), "t.stdout").unwrap();
        indexes.into_iter().map(|n| (n, fs::read_to_string(logs.dir.join(format!("t.stdout.{n}"))).unwrap())).collect()
    }

    #[test]
    fn files_break_between_lines_and_the_oldest_go() {
        let dir = tempfile::tempdir().unwrap();
        let logs = logs(&dir, 10);
        LogRotator::new(&logs, "stdout").write(b"one\ntwo\nthree\n");
        assert_eq!(files(&logs), [(0, "one\ntwo\n".into()), (1, "three\n".into())]);
        LogRotator::new(&logs, "stdout").write(b"4\na line too long\n");
        assert_eq!(files(&logs), [(1, "three\n4\n".into()), (2, "a line too".into()), (3, " long\n".into())]);
    }

    #[test]
    fn a_tail_spans_files_and_leaves_out_what_came_earlier() {
        let dir = tempfile::tempdir().unwrap();
        let mut rotator = LogRotator::new(&logs(&dir, 10), "stdout");
        rotator.write(b"old\n");
        let earlier = rotator.position().unwrap();
        rotator.write(b"one\ntwo\n");
        assert_eq!([99, 6].map(|bytes| rotator.tail(earlier, bytes).unwrap().0), [&b"one\ntwo\n"[..], b"e\ntwo\n"]);
    }

    #[test]
    fn the_log_says_how_much_output_was_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let mut logs = logs(&dir, 1000);
        logs.dir.push("late");
        let mut rotator = LogRotator::new(&logs, "stdout");
        rotator.write(b"lost\n");
        rotator.write(b"lost\n");
        let cause = rotator.error().unwrap().to_owned();
        fs::create_dir(&logs.dir).unwrap();
        rotator.write(b"kept\n");
        assert_eq!(rotator.error(), None);
        assert_eq!(files(&logs), [(0, format!("\n[drover dropped 10 bytes of output here: {cause}]\nkept\n"))]);
    }

    #[test]
    fn a_planted_link_is_not_written_through() {
        let dir = tempfile::tempdir().unwrap();
        let logs = logs(&dir, 1000);
        let other = logs.dir.join("other");
        fs::write(&other, "").unwrap();
        std::os::unix::fs::symlink(&other, logs.dir.join("t.stdout.0")).unwrap();
        let mut rotator = LogRotator::new(&logs, "stdout");
        rotator.write(b"stray\n");
        assert!(rotator.error().is_some());
        assert_eq!(fs::read(other).unwrap(), b"");
    }
}
