//! Walks a folder that nothing is writing to, following no link, and sums up what is in it.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

/// The folder, inside a volume, in which an import is unpacked.
pub(super) const INCOMING: &str = ".drover-incoming";
/// A file system's own, at its top.
const LOST_AND_FOUND: &str = "lost+found";

pub(super) struct Found {
    /// From the top, which itself has an empty one.
    pub name: PathBuf,
    pub path: PathBuf,
    pub metadata: Metadata,
}

pub(super) fn failed_at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// The names in `top` that are data, in order.
pub(super) fn contents(top: &Path) -> io::Result<Vec<OsString>> {
    let is_unused = |name: &OsString| fs::read_dir(top.join(name)).is_ok_and(|mut found| found.next().is_none());
    let mut names = sorted_names(top)?;
    names.retain(|name| name != INCOMING && !(name == LOST_AND_FOUND && is_unused(name)));
    Ok(names)
}

fn sorted_names(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Visits `top` and all below it, each folder before what is in it, always in the same order. Sockets are left out,
/// since only the program that listens at one can make it.
pub(super) fn walk(top: &Path, mut visit: impl FnMut(&Found) -> io::Result<()>) -> io::Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        let is_top = name.as_os_str().is_empty();
        let path = if is_top { top.to_owned() } else { top.join(&name) };
        let metadata = path.symlink_metadata().map_err(failed_at(&name))?;
        if metadata.is_dir() {
            let inside = if is_top { contents(&path) } else { sorted_names(&path) };
            pending.extend(inside.map_err(failed_at(&name))?.iter().rev().map(|entry| name.join(entry)));
        }
        if !metadata.file_type().is_socket() {
            let found = Found { name, path, metadata };
            visit(&found).map_err(failed_at(&found.name))?;
        }
    }
    Ok(())
}

/// What the files below `top` take on disk. Tasks may be changing them, so whatever cannot be looked at counts as nothing.
pub(super) fn disk_use(top: &Path) -> u64 {
    let mut bytes = 0;
    let mut pending = vec![top.to_owned()];
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            bytes += metadata.blocks() * 512 / if metadata.is_file() { metadata.nlink().max(1) } else { 1 };
            pending.extend(metadata.is_dir().then(|| entry.path()));
        }
    }
    bytes
}

/// Covers every name, type, mode, owner, link target and byte. Times are left out: file systems round them differently.
pub(super) fn digest(top: &Path) -> io::Result<[u8; 32]> {
    let mut hash = Context::new(&SHA256);
    let mut chunk = vec![0; 1 << 20];
    walk(top, |Found { name, path, metadata }| {
        let length = if metadata.is_file() { metadata.len() } else { metadata.rdev() };
        let target = if metadata.is_symlink() { fs::read_link(path)? } else { PathBuf::new() };
        for number in [metadata.mode().into(), metadata.uid().into(), metadata.gid().into(), length] {
            hash.update(&u64::to_be_bytes(number));
        }
        for text in [name, &target] {
            hash.update(text.as_os_str().as_bytes());
            hash.update(&[0]);
        }
        if metadata.is_file() {
            let mut file = File::open(path)?;
            while let length @ 1.. = file.read(&mut chunk)? {
                hash.update(&chunk[..length]);
            }
        }
        Ok(())
    })?;
    hash.finish().as_ref().try_into().map_err(io::Error::other)
}
