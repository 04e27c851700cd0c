//! Finds out from the mount table whether a directory is on a network file system, and where on it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use drover_model::node::NodeInfo;
use drover_model::volume::{HostVolume, Sharing};

/// The file systems whose source names the same files on every machine that mounts it.
const NETWORK_TYPES: [&str; 12] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "ceph",
    "lustre",
    "glusterfs",
    "fuse.glusterfs",
    "fuse.sshfs",
    "fuse.juicefs",
    "fuse.seaweedfs",
    "fuse.mfs",
];
/// Sources on the machine itself. A local proxy, as for TLS, hides which server is behind it.
const LOOPBACK: [&str; 3] = ["127.", "localhost:", "[::1]"];

struct Mount<'a> {
    /// The directory of the file system that is mounted.
    root: PathBuf,
    point: PathBuf,
    kind: &'a str,
    source: String,
}

/// A volume on a network file system has lost its mount.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its volume {name:?} is {location}, and the node no longer has that mounted there")]
pub struct NotMounted {
    name: String,
    location: String,
}

/// Where on a network file system `dir` is, if on one. It may block, and `dir` must pass through no link.
pub(super) fn detect(dir: &Path) -> Option<Sharing> {
    // An automounter mounts a directory only once it is opened.
    fs::read_dir(dir).ok();
    detect_in(dir, &fs::read_to_string("/proc/self/mountinfo").ok()?)
}

/// Checks that each named volume is still mounted from its `expected` location. Without its mount, a task would start
/// on the empty directory beneath. It may block.
pub fn check_mounted(node: &NodeInfo, expected: &BTreeMap<String, String>) -> Result<(), NotMounted> {
    let is_there = |name: &str, location: &str| {
        let is_at_location = |volume: &HostVolume| detect(&volume.path) == Some(Sharing::Network(location.to_owned()));
        node.volumes.get(name).is_some_and(|volume| volume.sharing == Some(Sharing::Declared) || is_at_location(volume))
    };
    let missing = expected.iter().find(|(name, location)| !is_there(name, location));
    missing.map_or(Ok(()), |(name, location)| Err(NotMounted { name: name.clone(), location: location.clone() }))
}

/// `mountinfo` is the text of `/proc/self/mountinfo`.
fn detect_in(dir: &Path, mountinfo: &str) -> Option<Sharing> {
    let mounts = mountinfo.lines().filter_map(parse_line).filter(|mount| dir.starts_with(&mount.point));
    // Of two mounts at one point the later hides the earlier, and `max_by_key` takes the last.
    let mount = mounts.max_by_key(|mount| mount.point.as_os_str().len())?;
    let server = mount.source.trim_start_matches('/');
    if !NETWORK_TYPES.contains(&mount.kind) || LOOPBACK.iter().any(|start| server.starts_with(start)) {
        return None;
    }
    let below = mount.root.join(dir.strip_prefix(&mount.point).ok()?);
    let location = format!("{}{}", mount.source.trim_end_matches('/'), below.display());
    Some(Sharing::Network(location.trim_end_matches('/').to_owned()))
}

fn parse_line(line: &str) -> Option<Mount<'_>> {
    let (mount_fields, file_system_fields) = line.split_once(" - ")?;
    let mut mount_fields = mount_fields.split(' ').skip(3).map(unescape);
    let mut file_system_fields = file_system_fields.split(' ');
    Some(Mount {
        root: mount_fields.next()?.into(),
        point: mount_fields.next()?.into(),
        kind: file_system_fields.next()?,
        source: unescape(file_system_fields.next()?),
    })
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dir_whose_network_mount_is_gone_fails_the_check() {
        let volume = HostVolume { path: std::env::temp_dir(), ..HostVolume::default() };
        let node = NodeInfo { volumes: [("db".into(), volume)].into(), ..NodeInfo::default() };
        let missing = NotMounted { name: "db".into(), location: "filer:/db".into() };
        assert_eq!(check_mounted(&node, &[("db".into(), "filer:/db".into())].into()), Err(missing));
        assert_eq!(check_mounted(&node, &BTreeMap::new()), Ok(()));
    }

    #[test]
    fn one_location_on_a_network_file_system_is_known_however_it_is_mounted() {
        let table = "\
            22 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
            30 22 0:40 / /mnt/all rw shared:9 - nfs4 filer:/export rw\n\
            31 22 0:41 / /mnt/my\\040db rw - nfs filer:/export/db/ rw\n\
            32 22 0:40 /db /srv/bound rw - nfs4 filer:/export rw\n\
            33 30 8:2 / /mnt/all/scratch rw - xfs /dev/sdb rw\n\
            34 22 0:42 / /mnt/tls rw - nfs4 127.0.0.1:/ rw\n";
        let location = |dir: &str| detect_in(Path::new(dir), table);
        for dir in ["/mnt/all/db", "/mnt/my db", "/srv/bound"] {
            assert_eq!(location(dir), Some(Sharing::Network("filer:/export/db".into())), "{dir}");
        }
        for dir in ["/srv/db", "/mnt/all/scratch/db", "/mnt/allotment", "/mnt/tls/db"] {
            assert_eq!(location(dir), None, "{dir}");
        }
    }
}
