//! A file of lines that is put aside, under the time of day, when it has grown too large or too old.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use drover_model::Timestamp;
use drover_settings::Rotation;

/// The audit trail is one, and so is an agent's `log_file`.
pub struct RotatingFile {
    path: PathBuf,
    mode: u32,
    rotation: Rotation,
    open: Option<Open>,
}

struct Open {
    file: File,
    inode: u64,
    size: u64,
    begun: Timestamp,
}

impl RotatingFile {
    pub fn new(path: PathBuf, mode: u32, rotation: Rotation) -> Self {
        Self { path, mode, rotation, open: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds all of `line`, or none of it.
    pub fn append(&mut self, line: &[u8], now: Timestamp) -> io::Result<()> {
        let (mut open, Rotation { bytes, after, files }) = (self.current(now)?, self.rotation);
        let is_full = bytes > 0 && open.size + line.len() as u64 > bytes as u64;
        // A link, such as /dev/stdout, is not ours to rename.
        if open.size > 0 && (is_full || now.since(open.begun) >= after) && !self.path.is_symlink() {
            self.put_aside(now, files)?;
            open = Open { begun: now, ..self.current(now)? };
        }
        open.file.write_all(line).inspect_err(|_| drop(open.file.set_len(open.size)))?;
        self.open = Some(open);
        Ok(())
    }

    /// Another program may have moved, emptied or removed the file since the last line.
    fn current(&mut self, now: Timestamp) -> io::Result<Open> {
        if let (Some(open), Ok(found)) = (self.open.take(), self.path.metadata())
            && open.inode == found.ino()
        {
            return Ok(Open { size: found.len(), ..open });
        }
        DirBuilder::new().recursive(true).mode(0o711).create(self.folder())?;
        let file = File::options().create(true).append(true).mode(self.mode).open(&self.path)?;
        let found = file.metadata()?;
        Ok(Open { file, inode: found.ino(), size: found.len(), begun: found.created().map_or(now, Timestamp::from) })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn put_aside(&self, now: Timestamp, kept_max: usize) -> io::Result<()> {
        let stem = format!("{}-", self.path.file_stem().unwrap_or_default().display());
        let ending = self.path.extension().map(|ending| format!(".{}", ending.display())).unwrap_or_default();
        let archive = |nanos: i64| self.folder().join(format!("{stem}{nanos}{ending}"));
        let time = |name: &str| name.strip_prefix(&stem)?.strip_suffix(&ending)?.parse::<i64>().ok();
        let names = fs::read_dir(self.folder())?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        // Only names that could be a time in nanoseconds: `audit-1.log` is somebody else's.
        let mut times: Vec<_> = names.filter_map(|name| time(&name)).filter(|&nanos| nanos >= 10_i64.pow(18)).collect();
        times.sort_unstable();
        times.push(times.last().map_or(now.0, |last| now.0.max(last.saturating_add(1))));
        fs::rename(&self.path, archive(times[times.len() - 1]))?;
        let surplus = if kept_max == 0 { 0 } else { times.len().saturating_sub(kept_max) };
        times[..surplus].iter().try_for_each(|&nanos| fs::remove_file(archive(nanos)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    fn hourly(folder: &Path, bytes: usize, files: usize) -> RotatingFile {
        RotatingFile::new(folder.join("audit.log"), 0o600, Rotation { bytes, after: Duration::from_hours(1), files })
    }

    /// In order of name, which puts the current file last.
    fn texts(folder: &Path) -> Vec<String> {
        let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn only_the_newest_files_are_kept_and_no_line_is_split() {
        let (folder, now) = (tempfile::tempdir().unwrap(), SystemTime::now().into());
        fs::write(folder.path().join("audit-1.log"), "not ours").unwrap();
        let mut file = hourly(folder.path(), 5, 2);
        (1..=7).for_each(|number| file.append(format!("{number}\n").as_bytes(), now).unwrap());
        assert_eq!(texts(folder.path()), ["not ours", "3\n4\n", "5\n6\n", "7\n"]);
    }

    #[test]
    fn a_link_is_written_through_and_never_moved() {
        let (folder, now) = (tempfile::tempdir().unwrap(), SystemTime::now().into());
        std::os::unix::fs::symlink("real", folder.path().join("audit.log")).unwrap();
        let mut file = hourly(folder.path(), 1, 1);
        [b"a\n", b"b\n"].into_iter().for_each(|line| file.append(line, now).unwrap());
        assert_eq!(texts(folder.path()), ["a\nb\n", "a\nb\n"]);
    }

    #[test]
    fn an_old_file_is_put_aside_and_a_removed_one_is_made_again() {
        let (folder, now) = (tempfile::tempdir().unwrap(), Timestamp::from(SystemTime::now()));
        let mut file = hourly(folder.path(), 0, 0);
        file.append(b"a\n", now).unwrap();
        file.append(b"b\n", now + Duration::from_hours(2)).unwrap();
        assert_eq!(texts(folder.path()), ["a\n", "b\n"]);
        fs::remove_file(folder.path().join("audit.log")).unwrap();
        file.append(b"c\n", now).unwrap();
        assert_eq!(texts(folder.path()), ["a\n", "c\n"]);
    }
}
