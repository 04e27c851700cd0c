//! Writes directories as an archive.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use super::BUFFER_BYTES;
use super::attributes::{XATTR_BYTES_MAX, extended_attributes, xattr_record};
use crate::tree::{Entry, walk};

/// The size of the field for a link's target in a header.
const LINK_BYTES_MAX: usize = 100;

/// Writes each directory under its name in the archive. An empty name is the archive's top.
pub(crate) fn write(stream: impl Write, dirs: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(BUFFER_BYTES, stream));
    let mut first_names = HashMap::new();
    let mut buffer = vec![0; XATTR_BYTES_MAX];
    let written = dirs.iter().try_for_each(|(prefix, dir)| {
        walk(dir, |entry| append(&mut archive, &prefix.join(&entry.name), entry, &mut first_names, &mut buffer))
    });
    // The library writes the end marker even after a failure, so only this error shows that the archive is partial.
    written.and_then(|()| archive.into_inner()?.flush())
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &Path,
    Entry { path, metadata, .. }: &Entry,
    first_names: &mut HashMap<(u64, u64), PathBuf>,
    buffer: &mut [u8],
) -> io::Result<()> {
    let name = if name.as_os_str().is_empty() { Path::new("./") } else { name };
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_size(0);
    header.set_mtime(metadata.mtime().max(0).unsigned_abs());
    if !metadata.is_dir() && metadata.nlink() > 1 {
        let first = first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| name.to_owned());
        if first != name {
            header.set_entry_type(EntryType::Link);
            return archive.append_link(&mut header, name, first);
        }
    }
    let mut extensions: Vec<_> = extended_attributes(path, buffer)?.into_iter().map(xattr_record).collect();
    if metadata.mtime() >= 0 {
        extensions.push(("mtime".into(), format!("{}.{:09}", metadata.mtime(), metadata.mtime_nsec()).into()));
    }
    archive.append_pax_extensions(extensions.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;
    if metadata.is_symlink() {
        append_link_target(archive, &mut header, fs::read_link(path)?.as_os_str().as_bytes())?;
    }
    if metadata.is_file() {
        return archive.append_file(name, &mut File::open(path)?);
    }
    header.set_device_major(rustix::fs::major(metadata.rdev()))?;
    header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
    archive.append_data(&mut header, name, io::empty())
}

/// The library would tidy the target's text, and a link must point exactly where it did.
fn append_link_target(archive: &mut tar::Builder<impl Write>, header: &mut Header, target: &[u8]) -> io::Result<()> {
    if target.len() > LINK_BYTES_MAX {
        let mut long = Header::new_gnu();
        long.set_entry_type(EntryType::GNULongLink);
        long.set_size(target.len() as u64 + 1);
        archive.append_data(&mut long, "@LongLink", target.chain(&[0][..]))?;
    }
    header.set_link_name_literal(&target[..target.len().min(LINK_BYTES_MAX)])
}
