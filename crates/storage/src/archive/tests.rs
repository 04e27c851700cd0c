use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use tar::{EntryType, Header};

use super::attributes::extended_attributes;
use super::*;
use crate::tree::{INCOMING_DIR, digest};

fn packed(dir: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    write(&mut archive, &[(PathBuf::new(), dir.to_owned())]).unwrap();
    archive
}

fn unpacked(archive: &[u8], origin: Origin) -> io::Result<tempfile::TempDir> {
    let top = tempfile::tempdir().unwrap();
    unpack(archive, top.path(), origin).map(|()| top)
}

#[test]
fn a_dir_arrives_as_it_was_and_no_link_is_followed() {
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
    assert!(refusal(&with_file(&format!("{INCOMING_DIR}/rows"), "comment")).contains("its own use"));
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
    for (name, kind) in [("out/file", EntryType::Regular), ("out", EntryType::Directory), ("out/", EntryType::Regular)]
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
