//! Walks a directory that nothing is writing to, following no link, and gives its digest.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

/// The directory, inside a volume, in which an import is unpacked.
pub(crate) const INCOMING_DIR: &str = ".drover-incoming";
/// At the top of many file systems, and no data while it is empty.
const LOST_AND_FOUND: &str = "lost+found";

pub(crate) struct Entry {
    /// Its path from the top. That of the top itself is empty.
    pub name: PathBuf,
    pub path: PathBuf,
    pub metadata: Metadata,
}

/// For `map_err`: puts the path before the error.
pub(crate) fn failed_at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// The names in `top` that are data, in order.
pub(crate) fn contents(top: &Path) -> io::Result<Vec<OsString>> {
    let is_unused = |name: &OsString| fs::read_dir(top.join(name)).is_ok_and(|mut entries| entries.next().is_none());
    let mut names = sorted_names(top)?;
    names.retain(|name| name != INCOMING_DIR && !(name == LOST_AND_FOUND && is_unused(name)));
    Ok(names)
}

fn sorted_names(dir: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Visits `top` and all below it, each directory before what is in it, always in the same order. Sockets are left out,
/// since only the program that listens at one can make it.
pub(crate) fn walk(top: &Path, mut visit: impl FnMut(&Entry) -> io::Result<()>) -> io::Result<()> {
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
            let entry = Entry { name, path, metadata };
            visit(&entry).map_err(failed_at(&entry.name))?;
        }
    }
    Ok(())
}

/// A SHA-256 that covers every name, type, mode, owner, link target and byte.
///
/// Times are left out: file systems round them differently.
pub(crate) fn digest(top: &Path) -> io::Result<[u8; 32]> {
    let mut hash = Context::new(&SHA256);
    let mut chunk = vec![0; 1 << 20];
    walk(top, |Entry { name, path, metadata }| {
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

/// Makes all that is on the file system of `dir` durable. A call for each file would wait for the disk each time.
pub fn sync_file_system(dir: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}
