//! Removes trees that tasks have written to.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Removes a file or a tree, if it is there. A link is removed, and not followed.
pub fn remove(path: &Path) -> io::Result<()> {
    let remove = || if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match remove() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !path.is_symlink() && path.is_dir() => {
            make_dirs_writable(path);
            remove()
        }
        outcome => outcome,
    }
}

/// Without root, a directory that a task made read-only cannot be emptied, and build tools make many.
fn make_dirs_writable(root: &Path) {
    let mut pending = vec![root.to_owned()];
    while let Some(dir) = pending.pop() {
        fs::set_permissions(&dir, Permissions::from_mode(0o700)).ok();
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        let subdirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(subdirs.map(|entry| entry.path()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_only_tree_goes_and_what_its_links_point_to_stays() {
        let dir = tempfile::tempdir().unwrap();
        let [tree, outside] = ["tree", "outside"].map(|name| dir.path().join(name));
        fs::create_dir_all(outside.join("kept")).unwrap();
        fs::create_dir_all(tree.join("locked")).unwrap();
        std::os::unix::fs::symlink(&outside, tree.join("locked/link")).unwrap();
        fs::set_permissions(tree.join("locked"), Permissions::from_mode(0o500)).unwrap();
        remove(&tree).unwrap();
        remove(&tree).unwrap();
        assert!(!tree.exists() && outside.join("kept").exists());
    }
}
