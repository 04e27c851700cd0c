//! Tells from the mount table whether a folder is on a network file system, and where on it.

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
/// A proxy on the machine itself, as for TLS, hides which server is behind it.
const LOOPBACK: [&str; 3] = ["127.", "localhost:", "[::1]"];

struct Mount<'a> {
    /// The folder of the file system that is mounted.
    root: PathBuf,
    point: PathBuf,
    kind: &'a str,
    source: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its volume {name:?} is {place}, and the node no longer has that mounted there")]
pub(super) struct NotMounted {
    name: String,
    place: String,
}

/// It may block, and `folder` passes through no link.
pub(super) fn find(folder: &Path) -> Option<Sharing> {
    // An automounter mounts a folder only once it is opened.
    fs::read_dir(folder).ok();
    of(folder, &fs::read_to_string("/proc/self/mountinfo").ok()?)
}

/// Whether each volume is still at its expected place. Without its mount, a task would start on the empty folder beneath.
pub(super) fn check(node: &NodeInfo, expected: &BTreeMap<String, String>) -> Result<(), NotMounted> {
    let is_there = |name: &str, place: &str| {
        let is_at_place = |folder: &HostVolume| find(&folder.path) == Some(Sharing::Network(place.to_owned()));
        node.volumes.get(name).is_some_and(|it| it.sharing == Some(Sharing::Declared) || is_at_place(it))
    };
    let missing = expected.iter().find(|(name, place)| !is_there(name, place));
    missing.map_or(Ok(()), |(name, place)| Err(NotMounted { name: name.clone(), place: place.clone() }))
}

/// `mountinfo` is the text of `/proc/self/mountinfo`.
fn of(folder: &Path, mountinfo: &str) -> Option<Sharing> {
    let mounts = mountinfo.lines().filter_map(read_line).filter(|mount| folder.starts_with(&mount.point));
    // Of two mounts at one point the later hides the earlier, and `max_by_key` takes the last.
    let mount = mounts.max_by_key(|mount| mount.point.as_os_str().len())?;
    let server = mount.source.trim_start_matches('/');
    if !NETWORK_TYPES.contains(&mount.kind) || LOOPBACK.iter().any(|start| server.starts_with(start)) {
        return None;
    }
    let below = mount.root.join(folder.strip_prefix(&mount.point).ok()?);
    let place = format!("{}{}", mount.source.trim_end_matches('/'), below.display());
    Some(Sharing::Network(place.trim_end_matches('/').to_owned()))
}

fn read_line(line: &str) -> Option<Mount<'_>> {
    let (own, of_file_system) = line.split_once(" - ")?;
    let mut own = own.split(' ').skip(3).map(unescape);
    let mut of_file_system = of_file_system.split(' ');
    Some(Mount {
        root: own.next()?.into(),
        point: own.next()?.into(),
        kind: of_file_system.next()?,
        source: unescape(of_file_system.next()?),
    })
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_whose_network_mount_is_gone_fails_the_check() {
        let folder = HostVolume { path: std::env::temp_dir(), ..HostVolume::default() };
        let node = NodeInfo { volumes: [("db".into(), folder)].into(), ..NodeInfo::default() };
        let missing = NotMounted { name: "db".into(), place: "filer:/db".into() };
        assert_eq!(check(&node, &[("db".into(), "filer:/db".into())].into()), Err(missing));
        assert_eq!(check(&node, &BTreeMap::new()), Ok(()));
    }

    #[test]
    fn one_place_of_a_network_file_system_is_known_however_it_is_mounted() {
        let table = "\
            22 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
            30 22 0:40 / /mnt/all rw shared:9 - nfs4 filer:/export rw\n\
            31 22 0:41 / /mnt/my\\040db rw - nfs filer:/export/db/ rw\n\
            32 22 0:40 /db /srv/bound rw - nfs4 filer:/export rw\n\
            33 30 8:2 / /mnt/all/scratch rw - xfs /dev/sdb rw\n\
            34 22 0:42 / /mnt/tls rw - nfs4 127.0.0.1:/ rw\n";
        let place = |folder: &str| of(Path::new(folder), table);
        for folder in ["/mnt/all/db", "/mnt/my db", "/srv/bound"] {
            assert_eq!(place(folder), Some(Sharing::Network("filer:/export/db".into())), "{folder}");
        }
        for folder in ["/srv/db", "/mnt/all/scratch/db", "/mnt/allotment", "/mnt/tls/db"] {
            assert_eq!(place(folder), None, "{folder}");
        }
    }
}
