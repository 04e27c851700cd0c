//! Names: that each can be typed, shown and used as a directory, and that no two collide.

use std::collections::HashMap;
use std::hash::Hash;

use crate::job::problem::Problems;
use crate::job::{FieldPath, Job};

/// A task's name is part of file names such as `NAME.stdout.12`, which may have 255 bytes.
const MAX_NAME_BYTES: usize = 200;
pub(super) const MAX_PLAIN_NAME_BYTES: usize = 128;
/// The directory that a group's tasks share. A task of this name would collide with it.
const SHARED_DIR: &str = "alloc";

pub(super) fn check(job: &Job, problems: &mut Problems) {
    let root = FieldPath::root();
    check_name("the job", &job.id, root.field("ID"), problems);
    if job.name != job.id {
        check_name("the job", &job.name, root.field("Name"), problems);
    }
    problems.require(!job.id.contains(char::is_whitespace), root.field("ID"), "a job's id cannot contain a space");
    for (field, what, name) in [("Namespace", "namespace", &job.namespace), ("NodePool", "node pool", &job.node_pool)] {
        let message =
            format_args!("the name of a {what} has up to {MAX_PLAIN_NAME_BYTES} letters, digits, `-` and `_`");
        problems.require(name.is_empty() || is_plain_name(name), root.field(field), message);
    }

    check_siblings("group", root.each("TaskGroups", &job.groups).map(|(path, group)| (path, &*group.name)), problems);
    for (path, group) in root.each("TaskGroups", &job.groups) {
        check_siblings("task", path.each("Tasks", &group.tasks).map(|(path, task)| (path, &*task.name)), problems);
        for (path, task) in path.each("Tasks", &group.tasks) {
            if [SHARED_DIR, ".", ".."].contains(&&*task.name) || task.name.contains(['/', '\\']) {
                problems
                    .error(path.field("Name"), format_args!("{:?} cannot be the name of a task's folder", task.name))
                    .help(format_args!("choose a name without slashes, other than `{SHARED_DIR}`, `.` and `..`"));
            }
        }
    }
}

/// Whether `name` is 1 to [`MAX_PLAIN_NAME_BYTES`] ASCII letters, digits, `-` and `_`.
pub(super) fn is_plain_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    (1..=MAX_PLAIN_NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed)
}

fn check_siblings<'a>(kind: &str, named: impl Iterator<Item = (FieldPath, &'a str)>, problems: &mut Problems) {
    let named: Vec<_> = named.map(|(path, name)| (path.field("Name"), name)).collect();
    for (path, name) in &named {
        check_name(&format!("a {kind}"), name, path.clone(), problems);
    }
    for (_, (path, name)) in clashes(&named, |(_, name)| *name) {
        problems.error(path.clone(), format_args!("there is already a {kind} named {name:?}"));
    }
}

fn check_name(owner: &str, name: &str, path: FieldPath, problems: &mut Problems) {
    if name.trim().is_empty() {
        problems.error(path, format_args!("{owner} needs a name"));
    } else if name.len() > MAX_NAME_BYTES {
        problems.error(path, format_args!("the name of {owner} is over the limit of {MAX_NAME_BYTES} bytes"));
    } else if name.contains(char::is_control) {
        problems.error(path, format_args!("the name {name:?} contains a control character"));
    } else if name.contains("${") {
        problems
            .error(path, format_args!("the name {name:?} holds a reference, and names are not filled in at run time"))
            .help("a variable is written `${var.name}`");
    }
}

/// Finds duplicates. Yields the first item with a key, paired with each later item that has the same key.
pub(super) fn clashes<T: Copy, K: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(T) -> K,
) -> impl Iterator<Item = (T, T)> {
    let mut firsts = HashMap::new();
    items.into_iter().enumerate().filter_map(move |(position, item)| {
        let (first_position, first) = *firsts.entry(key(item)).or_insert((position, item));
        (first_position != position).then_some((first, item))
    })
}
