//! What is mounted where, as `/proc/self/mountinfo` lists it.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Debug, PartialEq)]
pub(super) struct MountEntry {
    pub point: PathBuf,
    pub file_system: String,
    /// The options of the file system, with commas between them.
    pub options: String,
}

/// Sorted by path, so a mount comes before those below it. Of several at one point, only the one on top is listed.
pub(super) fn read() -> io::Result<Vec<MountEntry>> {
    Ok(parse(&std::fs::read("/proc/self/mountinfo")?))
}

fn parse(table: &[u8]) -> Vec<MountEntry> {
    let mut mounts: Vec<_> = table.split(|&byte| byte == b'\n').rev().filter_map(parse_line).collect();
    mounts.sort_by(|one, other| one.point.cmp(&other.point));
    mounts.dedup_by(|lower, upper| lower.point == upper.point);
    mounts
}

fn parse_line(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|&byte| byte == b' ');
    let point = unescape(fields.nth(4)?);
    let mut described = fields.skip_while(|field| *field != b"-").map(String::from_utf8_lossy);
    let file_system = described.nth(1)?.into_owned();
    let options = described.nth(1)?.into_owned();
    Some(MountEntry { point, file_system, options })
}

/// The kernel writes white space and backslashes in a path as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_point_is_listed_once_with_its_top_mount_and_its_real_name() {
        let table = b"31 24 0:27 / /usr/my\\040files rw shared:5 - ext4 /dev/a rw\n\
                      32 24 0:28 / /usr rw - xfs /dev/b rw\n\
                      33 32 0:29 / /usr rw - tmpfs none rw,size=4k\n";
        let found: Vec<_> =
            parse(table).into_iter().map(|mount| (mount.point, mount.file_system, mount.options)).collect();
        let expected = [("/usr", "tmpfs", "rw,size=4k"), ("/usr/my files", "ext4", "rw")];
        assert_eq!(found, expected.map(|(point, kind, options)| (point.into(), kind.into(), options.into())));
    }
}
