//! Owners, modes, times and extended attributes: on disk, and as an archive's headers and pax records.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};

use super::Origin;

/// Linux's limit on one extended attribute, and on the list of a file's.
pub(super) const XATTR_BYTES_MAX: usize = 64 << 10;
const XATTR_KEY: &str = "SCHILY.xattr.";
/// libarchive's form, with the name percent-encoded and the value in base64. The library cannot read back a record that
/// has a line break in it.
const ENCODED_XATTR_KEY: &str = "LIBARCHIVE.xattr.";
/// Never archived, since each machine's own policy assigns it.
const SELINUX_LABEL: &[u8] = b"security.selinux";

pub(super) fn xattr_record((name, value): (String, Vec<u8>)) -> (String, Vec<u8>) {
    if value.contains(&b'\n') || name.contains(['\n', '=']) {
        let name = utf8_percent_encode(&name, NON_ALPHANUMERIC);
        (format!("{ENCODED_XATTR_KEY}{name}"), STANDARD_NO_PAD.encode(value).into())
    } else {
        (format!("{XATTR_KEY}{name}"), value)
    }
}

fn read_xattr_record(key: &str, value: &[u8]) -> io::Result<Option<(String, Vec<u8>)>> {
    let Some(name) = key.strip_prefix(ENCODED_XATTR_KEY) else {
        return Ok(key.strip_prefix(XATTR_KEY).map(|name| (name.to_owned(), value.to_vec())));
    };
    let unpadded = value.split(|&byte| byte == b'=').next().unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8().map_err(io::Error::other)?;
    Ok(Some((name.into_owned(), STANDARD_NO_PAD.decode(unpadded).map_err(io::Error::other)?)))
}

pub(super) fn extended_attributes(path: &Path, buffer: &mut [u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    let names = match rustix::fs::llistxattr(path, &mut *buffer) {
        Ok(length) => buffer[..length].to_vec(),
        Err(rustix::io::Errno::NOTSUP) => Vec::new(),
        Err(error) => return Err(error.into()),
    };
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty() && *name != SELINUX_LABEL);
    let read = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, OsStr::from_bytes(name), &mut *buffer)?;
        let name = str::from_utf8(name).map_err(|_| io::Error::other("an extended attribute's name is not text"))?;
        Ok((name.to_owned(), buffer[..length].to_vec()))
    };
    names.map(read).collect()
}

/// What is set on an entry once it is there.
pub(super) struct Attributes {
    uid: u32,
    gid: u32,
    /// `None` for a symbolic link.
    mode: Option<u32>,
    modified: Timespec,
    extended: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    pub(super) fn of_entry(entry: &mut tar::Entry<impl Read>, origin: Origin) -> io::Result<Self> {
        let header = entry.header();
        let kind = header.entry_type();
        let privileges = if origin != Origin::Volume && !kind.is_dir() { libc::S_ISUID | libc::S_ISGID } else { 0 };
        let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
        let mut attributes = Self {
            uid: id(header.uid()?)?,
            gid: id(header.gid()?)?,
            mode: Some(header.mode()? & 0o7777 & !privileges).filter(|_| !kind.is_symlink()),
            modified: Timespec { tv_sec: header.mtime()? as i64, tv_nsec: 0 },
            extended: Vec::new(),
        };
        for extension in entry.pax_extensions()?.into_iter().flatten() {
            let extension = extension.map_err(|_| needs_gnu_format("a pax record with a line break"))?;
            let key = extension.key().unwrap_or_default();
            let is_allowed = |(name, _): &(String, Vec<u8>)| {
                origin == Origin::Volume || name.starts_with("user.") || name.starts_with("system.posix_acl_")
            };
            if key.starts_with("GNU.sparse.") {
                // The library would unpack the map of its holes as its contents.
                return Err(needs_gnu_format("a sparse file in the pax format"));
            } else if let Some(xattr) = read_xattr_record(key, extension.value_bytes())?.filter(is_allowed) {
                attributes.extended.push(xattr);
            } else if let Some(time) = extension.value().ok().filter(|_| key == "mtime").and_then(parse_pax_time) {
                attributes.modified = time;
            }
        }
        Ok(attributes)
    }

    fn of_dir(path: &Path) -> io::Result<Self> {
        let metadata = path.symlink_metadata()?;
        let extended = extended_attributes(path, &mut vec![0; XATTR_BYTES_MAX])?;
        Ok(Self {
            uid: metadata.uid(),
            gid: metadata.gid(),
            mode: Some(metadata.mode() & 0o7777),
            modified: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
            extended,
        })
    }

    /// The owner comes first, since changing it clears set-user-id bits and capabilities.
    pub(super) fn apply(&self, path: &Path) -> io::Result<()> {
        if rustix::process::geteuid().is_root() {
            lchown(path, Some(self.uid), Some(self.gid))?;
        }
        for (name, value) in &self.extended {
            rustix::fs::lsetxattr(path, name, value, XattrFlags::empty())
                .map_err(|error| io::Error::other(format!("cannot set the extended attribute {name:?}: {error}")))?;
        }
        if let Some(mode) = self.mode {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        let times = Timestamps { last_access: self.modified, last_modification: self.modified };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn parse_pax_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let nanos: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.into() })
}

/// Gives the directory `to` the owner, mode, time and extended attributes of `from`.
pub(crate) fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    Attributes::of_dir(from)?.apply(to)
}

fn needs_gnu_format(what: &str) -> io::Error {
    io::Error::other(format!("drover cannot read {what}. Make the archive with `tar --format=gnu`"))
}
