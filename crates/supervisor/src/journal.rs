//! A small map on disk, kept as an append-only file. The supervisor and the node each have one.
//!
//! After a header come entries: length, CRC-32, key length, key, value. An empty value removes its key. The file is
//! padded with zeros ahead of the entries, so a sync seldom has to touch file-system metadata, and an exit can still
//! be recorded once the disk has filled up.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &[u8; 8] = b"drover-j";
const HEADER_BYTES: usize = MAGIC.len() + 4;
/// The padding is topped up to this when half of it is used.
const PADDING_BYTES: usize = 128 << 10;
/// A smaller file is not worth rewriting.
const COMPACT_BYTES_MIN: usize = 1 << 20;

/// Why a journal cannot be opened, read or written.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0} was not written by drover")]
    Foreign(PathBuf),
    #[error("{path} has format {found}, and this release reads format {known}: run the release that wrote it")]
    Format { path: PathBuf, found: u32, known: u32 },
}

/// A map from keys to values. Writes survive the death of the process at once, and that of the machine after [`Journal::sync`].
pub struct Journal {
    path: PathBuf,
    format: u32,
    file: File,
    /// Where the latest entry of each key lies.
    index: BTreeMap<String, Range<usize>>,
    live_bytes: usize,
    end: usize,
    padded_to: usize,
    unsynced: bool,
}

impl Journal {
    /// Opens or creates the file. A torn tail is cut off. `format` is the version of the caller's values.
    pub fn open(path: &Path, format: u32) -> Result<Self, JournalError> {
        let failed = |cause| JournalError::Io { path: path.into(), cause };
        if !path.try_exists().map_err(failed)? {
            replace(path, format, &[]).map_err(failed)?;
        }
        let mut file = File::options().read(true).write(true).open(path).map_err(failed)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(failed)?;
        let found = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).map(|version| u32::from_le_bytes(*version));
        match found {
            None => return Err(JournalError::Foreign(path.into())),
            Some(found) if found != format => {
                return Err(JournalError::Format { path: path.into(), found, known: format });
            }
            Some(_) => {}
        }
        let mut journal = Self {
            path: path.into(),
            format,
            file,
            index: BTreeMap::new(),
            live_bytes: 0,
            end: HEADER_BYTES,
            padded_to: bytes.len(),
            unsynced: false,
        };
        while let Some((key, value, length)) = parse(&bytes[journal.end..]) {
            journal.index_entry(key, length, !value.is_empty());
        }
        // Whole entries may lie beyond a torn one, and must not come back to life behind a later write.
        if bytes[journal.end..].iter().any(|&byte| byte != 0) {
            journal.file.write_all_at(&vec![0; bytes.len() - journal.end], journal.end as u64).map_err(failed)?;
        }
        Ok(journal)
    }

    /// Every entry whose key starts with `prefix`, by the rest of its key.
    pub fn read<T: DeserializeOwned>(&self, prefix: &str) -> Result<BTreeMap<String, T>, JournalError> {
        self.read_with(prefix, |value| rmp_serde::from_slice(value).map_err(io::Error::other))
    }

    /// Like [`Self::read`], for a caller that decodes the values itself.
    pub fn read_bytes(&self, prefix: &str) -> Result<BTreeMap<String, Vec<u8>>, JournalError> {
        self.read_with(prefix, |value| Ok(value.to_vec()))
    }

    fn read_with<T>(
        &self,
        prefix: &str,
        decode: impl Fn(&[u8]) -> io::Result<T>,
    ) -> Result<BTreeMap<String, T>, JournalError> {
        let value = |range: &Range<usize>| {
            let entry = self.entry(range)?;
            let (_, value, _) = parse(&entry).ok_or_else(|| io::Error::other("an entry is damaged"))?;
            decode(value)
        };
        let entries = self.index.iter().filter_map(|(key, range)| Some((key.strip_prefix(prefix)?, range)));
        let values = entries.map(|(key, range)| Ok((key.to_owned(), value(range)?)));
        values.collect::<io::Result<_>>().map_err(|cause| self.failed(cause))
    }

    /// Stores a value as MessagePack, with its fields by name.
    pub fn put(&mut self, key: &str, value: &impl Serialize) -> Result<(), JournalError> {
        let value = rmp_serde::to_vec_named(value).map_err(|cause| self.failed(io::Error::other(cause)))?;
        self.put_bytes(key, &value)
    }

    /// Stores a value that the caller has encoded.
    pub fn put_bytes(&mut self, key: &str, value: &[u8]) -> Result<(), JournalError> {
        assert!(!value.is_empty(), "an empty value would read as the removal of its key");
        self.append(key, value).map_err(|cause| self.failed(cause))
    }

    pub fn remove(&mut self, key: &str) -> Result<(), JournalError> {
        if !self.index.contains_key(key) {
            return Ok(());
        }
        self.append(key, &[]).map_err(|cause| self.failed(cause))
    }

    /// Makes every write so far durable, and rewrites the file if it is mostly out of date.
    pub fn sync(&mut self) -> Result<(), JournalError> {
        if self.unsynced {
            self.file.sync_data().map_err(|cause| self.failed(cause))?;
            self.unsynced = false;
        }
        if self.end > COMPACT_BYTES_MIN.max(4 * self.live_bytes) {
            // Nothing is lost if the disk has no space for the copy, and the next sync tries again.
            self.compact().ok();
        }
        Ok(())
    }

    fn append(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let length = |bytes: usize| u32::try_from(bytes).map(u32::to_le_bytes).map_err(io::Error::other);
        let body = [&length(key.len())?, key.as_bytes(), value].concat();
        let entry = [&length(body.len())?[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat();
        self.file.write_all_at(&entry, self.end as u64)?;
        self.unsynced = true;
        self.index_entry(key, entry.len(), !value.is_empty());
        if self.end + PADDING_BYTES / 2 > self.padded_to
            && self.file.write_all_at(&vec![0; PADDING_BYTES], self.end as u64).is_ok()
        {
            self.padded_to = self.end + PADDING_BYTES;
        }
        Ok(())
    }

    /// Accounts for an entry at the end of the file.
    fn index_entry(&mut self, key: &str, length: usize, present: bool) {
        self.live_bytes -= self.index.remove(key).map_or(0, |old| old.len());
        if present {
            self.index.insert(key.to_owned(), self.end..self.end + length);
            self.live_bytes += length;
        }
        self.end += length;
    }

    fn entry(&self, range: &Range<usize>) -> io::Result<Vec<u8>> {
        let mut entry = vec![0; range.len()];
        self.file.read_exact_at(&mut entry, range.start as u64).map(|()| entry)
    }

    fn compact(&mut self) -> io::Result<()> {
        let entries = self.index.values().map(|range| self.entry(range)).collect::<io::Result<Vec<_>>>()?;
        self.file = replace(&self.path, self.format, &entries.concat())?;
        self.end = HEADER_BYTES;
        for range in self.index.values_mut() {
            *range = self.end..self.end + range.len();
            self.end = range.end;
        }
        self.padded_to = self.end + PADDING_BYTES;
        Ok(())
    }

    fn failed(&self, cause: io::Error) -> JournalError {
        JournalError::Io { path: self.path.clone(), cause }
    }
}

/// The key, value and size of the entry at the start of `bytes`, if it is whole.
fn parse(bytes: &[u8]) -> Option<(&str, &[u8], usize)> {
    fn number(bytes: &[u8]) -> Option<(u32, &[u8])> {
        bytes.split_first_chunk().map(|(number, rest)| (u32::from_le_bytes(*number), rest))
    }
    let (length, rest) = number(bytes)?;
    let (checksum, rest) = number(rest)?;
    let body = rest.get(..length as usize).filter(|body| crc32fast::hash(body) == checksum)?;
    let (key_length, rest) = number(body)?;
    let (key, value) = rest.split_at_checked(key_length as usize)?;
    Some((str::from_utf8(key).ok()?, value, 8 + body.len()))
}

/// Atomically puts a file of these entries at `path`. On an error the old file is still in place.
fn replace(path: &Path, format: u32, entries: &[u8]) -> io::Result<File> {
    let dir = File::open(path.parent().unwrap_or(Path::new(".")))?;
    let temp = path.with_extension("new");
    let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(&temp)?;
    file.write_all_at(&[MAGIC, &format.to_le_bytes()[..], entries, &vec![0; PADDING_BYTES]].concat(), 0)
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&temp, path))
        .inspect_err(|_| drop(fs::remove_file(&temp)))?;
    // The caller must switch to the new file whatever happens now.
    dir.sync_all().ok();
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(path: &Path) -> Vec<(String, String)> {
        Journal::open(path, 1).unwrap().read("").unwrap().into_iter().collect()
    }

    #[test]
    fn the_file_stays_small_and_keeps_the_latest_values() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let mut journal = Journal::open(&path, 1).unwrap();
        journal.put("kept", &"early").unwrap();
        journal.put("gone", &"soon").unwrap();
        journal.remove("gone").unwrap();
        for _ in 0..40 {
            journal.put("busy", &"x".repeat(100_000)).unwrap();
            journal.sync().unwrap();
        }
        journal.put("busy", &"last").unwrap();
        assert!(fs::metadata(&path).unwrap().len() < 2 << 20);
        assert_eq!(contents(&path), [("busy".into(), "last".into()), ("kept".into(), "early".into())]);
    }

    #[test]
    fn what_follows_a_torn_entry_never_comes_back() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let mut journal = Journal::open(&path, 1).unwrap();
        journal.put("a", &"1").unwrap();
        let torn = journal.end as u64;
        journal.put("a", &"2").unwrap();
        journal.put("a", &"3").unwrap();
        journal.file.write_all_at(b"?", torn + 9).unwrap();
        assert_eq!(contents(&path), [("a".into(), "1".into())]);
        Journal::open(&path, 1).unwrap().put("a", &"4").unwrap();
        assert_eq!(contents(&path), [("a".into(), "4".into())]);
    }

    #[test]
    fn another_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        Journal::open(&path, 2).unwrap();
        assert!(matches!(Journal::open(&path, 1), Err(JournalError::Format { found: 2, known: 1, .. })));
    }
}
