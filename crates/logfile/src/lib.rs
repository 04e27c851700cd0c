//! A log file that is rotated when it has grown too large or too old: the audit trail, and an agent's `log_file`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use drover_model::Timestamp;
use drover_settings::Rotation;

/// A file of lines. Rotation renames `NAME.log` to `NAME-NANOSECONDS.log`.
pub struct RotatingFile {
    path: PathBuf,
    mode: u32,
    rotation: Rotation,
    open: Option<OpenFile>,
    dropped_until: Option<Timestamp>,
}

struct OpenFile {
    file: File,
    inode: u64,
    size: u64,
    created: Timestamp,
}

impl RotatingFile {
    pub fn new(path: PathBuf, mode: u32, rotation: Rotation) -> Self {
        Self { path, mode, rotation, open: None, dropped_until: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// When the newest file that this value has deleted was rotated. No line from before then is left.
    pub fn dropped_until(&self) -> Option<Timestamp> {
        self.dropped_until
    }

    /// Adds all of `line`, or none of it.
    pub fn append(&mut self, line: &[u8], now: Timestamp) -> io::Result<()> {
        let mut open = self.current(now)?;
        let Rotation { bytes, after, files } = self.rotation;
        let is_full = bytes > 0 && open.size + line.len() as u64 > bytes as u64;
        let is_due = is_full || now.since(open.created) >= after;
        // A link, such as /dev/stdout, is not ours to rename.
        if open.size > 0 && is_due && !self.path.is_symlink() {
            self.rotate(now, files)?;
            open = OpenFile { created: now, ..self.current(now)? };
        }
        open.file.write_all(line).inspect_err(|_| drop(open.file.set_len(open.size)))?;
        self.open = Some(open);
        Ok(())
    }

    /// The file to write to. Check the path each time: another program may have moved, emptied or removed it.
    fn current(&mut self, now: Timestamp) -> io::Result<OpenFile> {
        if let (Some(open), Ok(found)) = (self.open.take(), self.path.metadata())
            && open.inode == found.ino()
        {
            return Ok(OpenFile { size: found.len(), ..open });
        }
        DirBuilder::new().recursive(true).mode(0o711).create(self.dir())?;
        let file = File::options().create(true).append(true).mode(self.mode).open(&self.path)?;
        let found = file.metadata()?;
        Ok(OpenFile {
            file,
            inode: found.ino(),
            size: found.len(),
            created: found.created().map_or(now, Timestamp::from),
        })
    }

    /// The directory that holds the file and its rotated predecessors.
    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn rotate(&mut self, now: Timestamp, kept_max: usize) -> io::Result<()> {
        let stem = format!("{}-", self.path.file_stem().unwrap_or_default().display());
        let extension = self.path.extension().map(|extension| format!(".{}", extension.display())).unwrap_or_default();
        let archive = |nanos: i64| self.dir().join(format!("{stem}{nanos}{extension}"));
        let time = |name: &str| name.strip_prefix(&stem)?.strip_suffix(&extension).and_then(rotation_time);
        let names = fs::read_dir(self.dir())?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut times: Vec<_> = names.filter_map(|name| time(&name)).collect();
        times.sort_unstable();
        times.push(times.last().map_or(now.0, |last| now.0.max(last.saturating_add(1))));
        fs::rename(&self.path, archive(times[times.len() - 1]))?;
        let surplus = if kept_max == 0 { 0 } else { times.len().saturating_sub(kept_max) };
        times[..surplus].iter().try_for_each(|&nanos| fs::remove_file(archive(nanos)))?;
        if let Some(&newest) = times[..surplus].last() {
            self.dropped_until = Some(Timestamp(newest));
        }
        Ok(())
    }
}

/// A file's stem without the `-NANOSECONDS` that rotation has added, if it has.
pub fn without_rotation_time(stem: &str) -> &str {
    match stem.rsplit_once('-') {
        Some((name, suffix)) if rotation_time(suffix).is_some() => name,
        _ => stem,
    }
}

/// Only a number that could be a time in nanoseconds counts: `audit-1.log` is somebody else's file.
fn rotation_time(text: &str) -> Option<i64> {
    text.parse().ok().filter(|&nanos| nanos >= 10_i64.pow(18))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    fn hourly(dir: &Path, bytes: usize, files: usize) -> RotatingFile {
        RotatingFile::new(dir.join("audit.log"), 0o600, Rotation { bytes, after: Duration::from_hours(1), files })
    }

    /// In order of name, which puts the current file last.
    fn texts(dir: &Path) -> Vec<String> {
        let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn only_the_newest_files_are_kept_and_no_line_is_split() {
        let dir = tempfile::tempdir().unwrap();
        let now = SystemTime::now().into();
        fs::write(dir.path().join("audit-1.log"), "not ours").unwrap();
        let mut file = hourly(dir.path(), 5, 2);
        for number in 1..=7 {
            file.append(format!("{number}\n").as_bytes(), now).unwrap();
        }
        assert_eq!(texts(dir.path()), ["not ours", "3\n4\n", "5\n6\n", "7\n"]);
    }

    #[test]
    fn a_link_is_written_through_and_never_moved() {
        let dir = tempfile::tempdir().unwrap();
        let now = SystemTime::now().into();
        std::os::unix::fs::symlink("real", dir.path().join("audit.log")).unwrap();
        let mut file = hourly(dir.path(), 1, 1);
        file.append(b"a\n", now).unwrap();
        file.append(b"b\n", now).unwrap();
        assert_eq!(texts(dir.path()), ["a\nb\n", "a\nb\n"]);
    }

    #[test]
    fn an_old_file_is_rotated_and_a_removed_one_is_made_again() {
        let dir = tempfile::tempdir().unwrap();
        let now = Timestamp::from(SystemTime::now());
        let mut file = hourly(dir.path(), 0, 0);
        file.append(b"a\n", now).unwrap();
        file.append(b"b\n", now + Duration::from_hours(2)).unwrap();
        assert_eq!(texts(dir.path()), ["a\n", "b\n"]);
        fs::remove_file(dir.path().join("audit.log")).unwrap();
        file.append(b"c\n", now).unwrap();
        assert_eq!(texts(dir.path()), ["a\n", "c\n"]);
    }
}
