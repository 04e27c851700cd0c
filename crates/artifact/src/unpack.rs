//! Turns a download into a tree.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use drover_model::artifact::{Archive, Compression};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use tar::EntryType;

use crate::tree::{Budget, Dir, Refusal};

/// A lone file is often the task's program, and nothing says whether it is.
const LONE_FILE_MODE: u32 = 0o755;
/// Several times what `xz -9` needs.
const XZ_MEMORY_KIB_MAX: u32 = 512 << 10;
const LINK_BYTES_MAX: u64 = 4096;
/// The reader of tar keeps an entry's long name and extended header in memory.
const HEADER_BYTES_MAX: u64 = 1 << 20;

/// `name` is for a download that is one file.
pub(crate) fn unpack(
    download: &Path,
    archive: Option<Archive>,
    name: &str,
    into: &Dir,
    budget: &mut Budget,
) -> io::Result<()> {
    let file = BufReader::new(File::open(download)?);
    let unpacked = match archive {
        None | Some(Archive::Compressed(_)) if name.is_empty() => {
            return Err(Refusal::Unnamed.into());
        }
        None => {
            fs::set_permissions(download, Permissions::from_mode(LONE_FILE_MODE))?;
            return into.add(name.as_ref(), budget, |path, _| fs::rename(download, path));
        }
        Some(Archive::Compressed(kind)) => {
            into.add_file(name.as_ref(), LONE_FILE_MODE, decompress(file, Some(kind)), budget)
        }
        Some(Archive::Tar(kind)) => untar(decompress(file, kind), into, budget),
        Some(Archive::Zip) => unzip(file, into, budget),
    };
    unpacked.map_err(|error| io::Error::other(format!("cannot unpack it: {error}")))
}

fn decompress(file: BufReader<File>, kind: Option<Compression>) -> Box<dyn Read> {
    match kind {
        None => Box::new(file),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        Some(Compression::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        Some(Compression::Xz) => Box::new(lzma_rust2::XzReader::new_mem_limit(file, true, XZ_MEMORY_KIB_MAX)),
        Some(Compression::Zstd) => Box::new(Zstd { file, frame: FrameDecoder::new() }),
    }
}

/// Reads every frame of a zstd file. The library's own reader silently stops after the first.
struct Zstd {
    file: BufReader<File>,
    frame: FrameDecoder,
}

impl Read for Zstd {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { file, frame } = self;
        while frame.can_collect() == 0 {
            if !frame.is_finished() {
                frame.decode_blocks(&mut *file, BlockDecodingStrategy::UptoBlocks(1)).map_err(io::Error::other)?;
            } else if frame.get_checksum_from_data().is_some_and(|sum| Some(sum) != frame.get_calculated_checksum()) {
                return Err(Refusal::Damaged.into());
            } else if file.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                match frame.reset(&mut *file) {
                    Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                        length, ..
                    })) => {
                        file.seek_relative(length.into())?;
                    }
                    begun => begun.map_err(io::Error::other)?,
                }
            }
        }
        frame.read(buffer)
    }
}

/// Marks an error of the stream under a tar, to tell it from the tar reader's own.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct SourceError(io::Error);

/// The tar reader's own errors quote the file, which may be a secret.
fn without_content(error: io::Error) -> io::Error {
    error.downcast().map_or_else(|_| Refusal::NotTar.into(), |SourceError(cause)| cause)
}

/// Fails once it has read more than its allowance, which its user resets from outside the tar reader.
struct LimitedReader<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mark = |error| io::Error::other(SourceError(error));
        let count = self.source.read(buffer).map_err(mark)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| mark(Refusal::HeaderTooLarge.into()))?);
        Ok(count)
    }
}

fn untar(content: impl Read, into: &Dir, budget: &mut Budget) -> io::Result<()> {
    let allowance = Cell::new(HEADER_BYTES_MAX);
    let mut archive = tar::Archive::new(LimitedReader { source: content, allowance: &allowance });
    for entry in archive.entries()? {
        let mut entry = entry.map_err(without_content)?;
        let path = entry.path()?.into_owned();
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => drop(into.create_dirs(&path, budget)?),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                allowance.set(u64::MAX);
                into.add_file(&path, entry.header().mode()?, &mut entry, budget)?;
            }
            EntryType::Symlink => into.add(&path, budget, |path, _| symlink(target, path))?,
            EntryType::Link => {
                into.add(&path, budget, |path, budget| {
                    into.with_path(&target, budget, |target, _| fs::hard_link(target, path))
                })?;
            }
            EntryType::XGlobalHeader => budget.spend(1, 0)?,
            _ => return Err(Refusal::SpecialFile(path).into()),
        }
        allowance.set(HEADER_BYTES_MAX);
    }
    // Read on to the end, where the compression has its own checksum.
    io::copy(&mut archive.into_inner().source.take(HEADER_BYTES_MAX), &mut io::sink()).map(drop)
}

fn unzip(file: BufReader<File>, into: &Dir, budget: &mut Budget) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(file)?;
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let path = PathBuf::from(entry.name()?.replace('\\', "/"));
        if entry.is_dir() {
            into.create_dirs(&path, budget)?;
        } else if entry.is_symlink() {
            let target = io::read_to_string(entry.take(LINK_BYTES_MAX))?;
            into.add(&path, budget, |path, _| symlink(target, path))?;
        } else {
            into.add_file(&path, entry.unix_mode().filter(|mode| mode & 0o777 != 0).unwrap_or(0o644), entry, budget)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use drover_model::artifact::Limits;

    use super::*;
    use crate::tree::validate;

    /// Unpacks a tar whose entries are each a kind, a path and a link's target, beside a file that must stay as it is.
    fn outcome(entries: &[(EntryType, &str, &str)], limits: Limits) -> Result<(), String> {
        let dir = tempfile::tempdir().unwrap();
        let mut builder = tar::Builder::new(Vec::new());
        for &(kind, path, target) in entries {
            let mut header = tar::Header::new_old();
            let content = if kind.is_file() { "new" } else { "" };
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o644);
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content.as_bytes()).unwrap();
        }
        let tree = dir.path().join("tree");
        let budget = || Budget::new(&limits, Default::default());
        fs::create_dir(&tree).unwrap();
        fs::write(dir.path().join("outside"), "kept").unwrap();
        let unpacked = untar(&builder.into_inner().unwrap()[..], &Dir::open(&tree).unwrap(), &mut budget());
        assert_eq!(fs::read_to_string(dir.path().join("outside")).unwrap(), "kept");
        unpacked.and_then(|()| validate(&tree, 0, &mut budget())).map_err(|error| error.to_string())
    }

    #[test]
    fn nothing_is_written_or_linked_outside() {
        use EntryType::{Fifo, Link, Regular, Symlink};
        let bad: [&[_]; 6] = [
            &[(Regular, "../outside", "")],
            &[(Symlink, "up", ".."), (Regular, "up/outside", "")],
            &[(Symlink, "a/up", "../../outside")],
            &[(Symlink, "here", "."), (Symlink, "up", "here/../outside")],
            &[(Link, "twin", "../outside")],
            &[(Fifo, "pipe", "")],
        ];
        for entries in bad {
            assert!(outcome(entries, Limits::default()).is_err(), "{entries:?}");
        }
        let sound = [(Symlink, "a", "../outside"), (Regular, "a", ""), (Symlink, "b/c", "../a"), (Link, "d", "a")];
        assert_eq!(outcome(&sound, Limits::default()), Ok(()));
    }

    #[test]
    fn past_a_limit_the_setting_is_named() {
        let two = [(EntryType::Regular, "a", ""), (EntryType::Regular, "b", "")];
        assert_eq!(outcome(&two, Limits { files: 2, unpacked_bytes: 6, ..Limits::default() }), Ok(()));
        assert!(outcome(&two, Limits { files: 1, ..Limits::default() }).unwrap_err().contains("file_count_limit"));
        assert!(outcome(&two, Limits { unpacked_bytes: 5, ..Limits::default() }).unwrap_err().contains("size_limit"));
    }
}
