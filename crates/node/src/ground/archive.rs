//! Folders as tar archives, with all that a program could tell them by: owners, modes, times, links, holes and
//! extended attributes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{EntryType, Header};

use super::tree::{Found, INCOMING, failed_at, walk};

const BLOCK_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 256 << 10;
/// Linux's limit on one extended attribute, and on the list of a file's.
const XATTR_BYTES_MAX: usize = 64 << 10;
const XATTR_KEY: &str = "SCHILY.xattr.";
/// libarchive's form, with the name percent-encoded and the value in base64. The library cannot read back a record that
/// has a line break in it.
const ENCODED_XATTR_KEY: &str = "LIBARCHIVE.xattr.";
/// The room for a link's target in a header.
const LINK_BYTES_MAX: usize = 100;
/// It is the machine's to give.
const SELINUX_LABEL: &[u8] = b"security.selinux";

/// Who made an archive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// A node, from a volume. All of it is kept.
    Volume,
    /// A user. It may bring nothing that would grant privileges on this node.
    User,
    /// A node, from a task's own folders. It is held to the same, but a device is left out and is no error.
    Task,
}

/// Writes each folder under its name in the archive. An empty name is the archive's top.
pub(super) fn write(stream: impl Write, folders: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(BUFFER_BYTES, stream));
    let mut first_names = HashMap::new();
    let mut buffer = vec![0; XATTR_BYTES_MAX];
    let written = folders.iter().try_for_each(|(prefix, folder)| {
        walk(folder, |found| append(&mut archive, &prefix.join(&found.name), found, &mut first_names, &mut buffer))
    });
    // The library ends every archive, so it is the error that must keep a part from passing for the whole.
    written.and_then(|()| archive.into_inner()?.flush())
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &Path,
    Found { path, metadata, .. }: &Found,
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

fn xattr_record((name, value): (String, Vec<u8>)) -> (String, Vec<u8>) {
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

fn extended_attributes(path: &Path, buffer: &mut [u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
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
struct Attributes {
    uid: u32,
    gid: u32,
    /// `None` for a symbolic link.
    mode: Option<u32>,
    modified: Timespec,
    extended: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    fn of_entry(entry: &mut tar::Entry<impl Read>, origin: Origin) -> io::Result<Self> {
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
            } else if let Some(found) = read_xattr_record(key, extension.value_bytes())?.filter(is_allowed) {
                attributes.extended.push(found);
            } else if let Some(time) = extension.value().ok().filter(|_| key == "mtime").and_then(read_time) {
                attributes.modified = time;
            }
        }
        Ok(attributes)
    }

    fn of_folder(path: &Path) -> io::Result<Self> {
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
    fn apply(&self, path: &Path) -> io::Result<()> {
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

fn read_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let nanos: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.into() })
}

/// Gives the folder `to` the owner, mode, time and extended attributes of `from`.
pub(super) fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    Attributes::of_folder(from)?.apply(to)
}

/// Unpacks into `top`, which nobody else can reach. The library keeps every entry inside, whatever links came before.
pub(super) fn unpack(stream: impl Read, top: &Path, origin: Origin) -> io::Result<()> {
    let mut stream = io::BufReader::with_capacity(BUFFER_BYTES, stream);
    let mut archive = tar::Archive::new(&mut stream);
    archive.set_preserve_mtime(false);
    let mut folders = Vec::new();
    for (position, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.map_err(|error| if position == 0 { not_an_archive() } else { error })?;
        let name = entry.path()?.into_owned();
        folders.extend(unpack_entry(&mut entry, &name, top, origin).map_err(failed_at(&name))?);
    }
    // The library has read the first of the two empty blocks that end an archive, or else has met the end of the stream.
    if io::copy(&mut stream, &mut Padding)? < BLOCK_BYTES {
        return Err(io::Error::other("the archive is cut short"));
    }
    // A folder's mode may forbid adding to it, and adding to it changes its time.
    folders.sort_by(|(one, _), (other, _)| other.cmp(one));
    folders.iter().try_for_each(|(path, attributes)| attributes.apply(path).map_err(failed_at(path)))
}

/// Takes the zeros that follow an archive's last entry, and nothing else.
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

fn needs_gnu_format(what: &str) -> io::Error {
    io::Error::other(format!("drover cannot read {what}. Make the archive with `tar --format=gnu`"))
}

fn not_an_archive() -> io::Error {
    io::Error::other("this is not a tar archive. If it is compressed, pipe it through `zcat` or the like")
}

/// Returns a folder's attributes, which are left for later.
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
    if origin != Origin::Task && below.starts_with(INCOMING) {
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
    let found = path.symlink_metadata()?;
    if found.is_symlink() != kind.is_symlink() {
        return Err(io::Error::other("the archive has it both as a link and as something else"));
    } else if found.is_dir() {
        fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        return Ok(Some((path, attributes)));
    }
    if let Some(special) = special {
        // The library has made an empty file of it, in a place that it has checked.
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

#[cfg(test)]
mod tests {
    use std::io::{Seek, SeekFrom};
    use std::os::unix::fs::{FileTypeExt, symlink};

    use super::super::tree::digest;
    use super::*;

    fn packed(folder: &Path) -> Vec<u8> {
        let mut archive = Vec::new();
        write(&mut archive, &[(PathBuf::new(), folder.to_owned())]).unwrap();
        archive
    }

    fn unpacked(archive: &[u8], origin: Origin) -> io::Result<tempfile::TempDir> {
        let top = tempfile::tempdir().unwrap();
        unpack(archive, top.path(), origin).map(|()| top)
    }

    #[test]
    fn a_folder_arrives_as_it_was_and_no_link_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [data, outside] = ["data", "outside"].map(|name| dir.path().join(name));
        let deep = data.join("long ".repeat(40)).join(OsStr::from_bytes(b"\xff\n"));
        fs::create_dir_all(&deep).unwrap();
        fs::write(&outside, "private").unwrap();
        fs::write(deep.join("run"), "x").unwrap();
        fs::set_permissions(deep.join("run"), Permissions::from_mode(0o4750)).unwrap();
        fs::hard_link(deep.join("run"), data.join("twin")).unwrap();
        symlink(&outside, data.join("link")).unwrap();
        let odd_target = format!(".//{}/./", "far\n/".repeat(40));
        symlink(&odd_target, data.join("odd")).unwrap();
        rustix::fs::mknodat(CWD, data.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        let mut sparse = File::create(data.join("sparse")).unwrap();
        sparse.seek(SeekFrom::Start(16 << 20)).unwrap();
        sparse.write_all(b"end").unwrap();
        let _socket = std::os::unix::net::UnixListener::bind(data.join("socket")).unwrap();
        fs::set_permissions(&data, Permissions::from_mode(0o2750)).unwrap();

        let archive = packed(&data);
        assert!(!archive.windows(7).any(|bytes| bytes == b"private"));
        let copy = unpacked(&archive, Origin::Volume).unwrap();
        let found = |name: &str| copy.path().join(name).symlink_metadata().unwrap();
        assert_eq!(digest(copy.path()).unwrap(), digest(&data).unwrap());
        assert_eq!((found("twin").mode() & 0o7777, found("twin").nlink()), (0o4750, 2));
        assert_eq!(found("twin").modified().unwrap(), data.join("twin").metadata().unwrap().modified().unwrap());
        assert_eq!(found("").mode() & 0o7777, 0o2750);
        assert_eq!(fs::read_link(copy.path().join("odd")).unwrap().as_os_str(), OsStr::new(&odd_target));
        assert!(found("pipe").file_type().is_fifo());
        assert!(found("sparse").blocks() <= data.join("sparse").metadata().unwrap().blocks());

        let of_user = unpacked(&archive, Origin::User).unwrap();
        assert_eq!(of_user.path().join("twin").metadata().unwrap().mode() & 0o7777, 0o750);
        fs::write(copy.path().join("twin"), "y").unwrap();
        assert_ne!(digest(copy.path()).unwrap(), digest(&data).unwrap());
    }

    #[test]
    fn an_extended_attribute_arrives_whatever_bytes_it_has() {
        let data = tempfile::tempdir().unwrap();
        let file = data.path().join("rows");
        fs::write(&file, "x").unwrap();
        let mut attributes = [("user.a=b", &b"plain"[..]), ("user.sum", b"\0\n\xff\n")];
        for (name, value) in attributes {
            rustix::fs::setxattr(&file, name, value, XattrFlags::empty()).unwrap();
        }
        let copy = unpacked(&packed(data.path()), Origin::User).unwrap();
        let mut found = extended_attributes(&copy.path().join("rows"), &mut [0; 256]).unwrap();
        found.sort();
        attributes.sort();
        assert_eq!(found, attributes.map(|(name, value)| (name.to_owned(), value.to_vec())));
    }

    #[test]
    fn what_would_be_unpacked_wrongly_is_refused() {
        let with_file = |name: &str, record: &str| {
            let mut archive = tar::Builder::new(Vec::new());
            archive.append_pax_extensions([(record, &b"1"[..])]).unwrap();
            archive.append_file(name, &mut tempfile::tempfile().unwrap()).unwrap();
            archive.into_inner().unwrap()
        };
        let refusal = |archive: &[u8]| unpacked(archive, Origin::User).unwrap_err().to_string();
        assert!(unpacked(&with_file("rows", "comment"), Origin::User).is_ok());
        assert!(refusal(&with_file("rows", "GNU.sparse.major")).contains("--format=gnu"));
        assert!(refusal(&with_file("rows", "comment").repeat(2)).contains("more data follows"));
        assert!(refusal(&with_file(&format!("{INCOMING}/rows"), "comment")).contains("its own use"));
    }

    #[test]
    fn an_archive_that_is_cut_short_anywhere_is_refused() {
        let data = tempfile::tempdir().unwrap();
        fs::write(data.path().join("rows"), [7; 1000]).unwrap();
        let archive = packed(data.path());
        for length in (0..archive.len()).step_by(128) {
            assert!(unpacked(&archive[..length], Origin::User).is_err(), "{length} of {} bytes", archive.len());
        }
        assert!(unpacked(&[0x1f; 2048], Origin::User).unwrap_err().to_string().contains("not a tar archive"));
    }

    #[test]
    fn nothing_is_written_or_changed_outside_through_a_link() {
        let outside = tempfile::tempdir().unwrap();
        let mode = outside.path().metadata().unwrap().mode();
        for (name, kind) in
            [("out/file", EntryType::Regular), ("out", EntryType::Directory), ("out/", EntryType::Regular)]
        {
            let header = |kind| {
                let mut header = Header::new_gnu();
                header.set_metadata(&outside.path().metadata().unwrap());
                header.set_entry_type(kind);
                header.set_mode(0o711);
                header.set_size(0);
                header
            };
            let mut archive = tar::Builder::new(Vec::new());
            archive.append_link(&mut header(EntryType::Symlink), "out", outside.path()).unwrap();
            archive.append_data(&mut header(kind), name, io::empty()).unwrap();
            unpacked(&archive.into_inner().unwrap(), Origin::User).ok();
            assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
            assert_eq!(outside.path().metadata().unwrap().mode(), mode);
        }
    }
}
