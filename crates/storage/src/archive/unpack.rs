//! Unpacks an archive, and refuses one that would arrive changed or incomplete.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};
use tar::EntryType;

use super::attributes::Attributes;
use super::{BUFFER_BYTES, Origin};
use crate::tree::{INCOMING_DIR, failed_at};

const BLOCK_BYTES: u64 = 512;

/// Unpacks into `top`, which nobody else can reach. The library keeps every entry inside, whatever links came before.
pub fn unpack(stream: impl Read, top: &Path, origin: Origin) -> io::Result<()> {
    let mut stream = io::BufReader::with_capacity(BUFFER_BYTES, stream);
    let mut archive = tar::Archive::new(&mut stream);
    archive.set_preserve_mtime(false);
    let mut dirs = Vec::new();
    for (position, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.map_err(|error| if position == 0 { not_an_archive() } else { error })?;
        let name = entry.path()?.into_owned();
        dirs.extend(unpack_entry(&mut entry, &name, top, origin).map_err(failed_at(&name))?);
    }
    // The library has read the first of the two empty blocks that end an archive, or has met the end of the stream.
    if io::copy(&mut stream, &mut Padding)? < BLOCK_BYTES {
        return Err(io::Error::other("the archive is cut short"));
    }
    // A directory's mode may forbid adding to it, and adding to it changes its time.
    dirs.sort_by(|(one, _), (other, _)| other.cmp(one));
    dirs.iter().try_for_each(|(path, attributes)| attributes.apply(path).map_err(failed_at(path)))
}

/// Accepts the zeros that follow an archive's last entry, and nothing else.
struct Padding;

impl Write for Padding {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.iter().any(|&byte| byte != 0) {
            return Err(io::Error::other("more data follows the end of the archive, as when two are joined"));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn not_an_archive() -> io::Error {
    io::Error::other("this is not a tar archive. If it is compressed, pipe it through `zcat` or the like")
}

/// Returns a directory's attributes, which are left for later.
fn unpack_entry(
    entry: &mut tar::Entry<impl Read>,
    name: &Path,
    top: &Path,
    origin: Origin,
) -> io::Result<Option<(PathBuf, Attributes)>> {
    let kind = entry.header().entry_type();
    if kind.is_pax_global_extensions() {
        return Ok(None);
    } else if name.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other("the name leads out of the archive"));
    }
    let below: PathBuf = name.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    if origin != Origin::Task && below.starts_with(INCOMING_DIR) {
        return Err(io::Error::other("drover keeps that name for its own use"));
    }
    let path = if below.as_os_str().is_empty() { top.to_owned() } else { top.join(below) };
    let special = match kind {
        EntryType::Fifo => Some(FileType::Fifo),
        EntryType::Char | EntryType::Block if origin == Origin::User => return Err(io::Error::other("it is a device")),
        EntryType::Char | EntryType::Block if origin == Origin::Task => return Ok(None),
        EntryType::Char => Some(FileType::CharacterDevice),
        EntryType::Block => Some(FileType::BlockDevice),
        _ => None,
    };
    let attributes = Attributes::of_entry(entry, origin)?;
    entry.unpack_in(top).map_err(with_cause)?;
    if kind.is_hard_link() {
        return Ok(None);
    }
    let metadata = path.symlink_metadata()?;
    if metadata.is_symlink() != kind.is_symlink() {
        return Err(io::Error::other("the archive has it both as a link and as something else"));
    } else if metadata.is_dir() {
        fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        return Ok(Some((path, attributes)));
    }
    if let Some(special) = special {
        // The library has made an empty file of it, at a path that it has checked.
        let number = |part: io::Result<Option<u32>>| part.ok().flatten().unwrap_or(0);
        let device = rustix::fs::makedev(number(entry.header().device_major()), number(entry.header().device_minor()));
        fs::remove_file(&path)?;
        rustix::fs::mknodat(CWD, &path, special, Mode::RUSR | Mode::WUSR, device)?;
    }
    attributes.apply(&path).map(|()| None)
}

/// The library's own text says only which file failed.
fn with_cause(error: io::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    io::Error::new(error.kind(), causes.last().map(ToString::to_string).unwrap_or_default())
}
