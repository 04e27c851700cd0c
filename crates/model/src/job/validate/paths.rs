//! The files that a task is given: each must be in its directories, and where the task will look for it.

use std::collections::BTreeSet;

use crate::isolation::DEFAULT_CHROOT_DIRS;
use crate::job::problem::Problems;
use crate::job::{FieldPath, FsIsolation, Task, TaskPath};

/// What a sandbox mounts over, besides the node's system directories.
const KERNEL_DIRS: [&str; 3] = ["/dev", "/proc", "/sys"];

struct Checker<'a> {
    task: &'a Task,
    isolation: FsIsolation,
    /// What the task's `config` mounts of its own directories.
    mounted: Vec<TaskPath>,
}

pub(super) fn check(task: &Task, path: &FieldPath, problems: &mut Problems) {
    if task.templates.is_empty() && task.artifacts.is_empty() && task.all_identities().next().is_none() {
        return;
    }
    let isolation = task.capabilities().fs_isolation;
    let sources = task.mount_sources().into_iter().filter(|source| !source.starts_with('/'));
    let mounted = sources.filter_map(|source| TaskPath::parse(&source, isolation)).collect();
    let checker = Checker { task, isolation, mounted };

    let mut destinations = BTreeSet::new();
    for (path, template) in path.each("Templates", &task.templates) {
        let path = path.field("DestPath");
        match TaskPath::parse(&template.destination, isolation).filter(|place| !place.steps.is_empty()) {
            None => drop(problems.error(path, "`destination` must name a file in the task's folder or `../alloc`")),
            Some(place) if !destinations.insert(place.clone()) => {
                problems.error(path, "another template has this `destination`");
            }
            // The node reads such a file for the task.
            Some(_) if template.env => {}
            Some(place) => checker.check_visible("destination", &template.destination, &place, path, problems),
        }
    }
    let of_artifacts = path.each("Artifacts", &task.artifacts);
    let of_artifacts =
        of_artifacts.map(|(path, artifact)| (path.field("RelativeDest"), "destination", &artifact.destination));
    let identities = task.identity.iter().map(|identity| (path.field("Identity"), identity));
    let identities = identities.chain(path.each("Identities", &task.identities));
    let of_identities = identities.map(|(path, identity)| (path.field("Filepath"), "filepath", &identity.filepath));
    let has_template_source = task.templates.iter().any(|template| template.source.is_some());
    for (path, key, written) in of_artifacts.chain(of_identities) {
        let Some(written) = written else { continue };
        match TaskPath::parse(written, isolation) {
            None => {
                problems.error(
                    path,
                    format_args!("`{key}` must be inside the task's folder, or the `alloc` folder beside it"),
                );
            }
            // It may be meant for a template, and not for the task.
            Some(_) if has_template_source && !written.starts_with('/') => {}
            Some(place) => checker.check_visible(key, written, &place, path, problems),
        }
    }
}

impl Checker<'_> {
    fn check_visible(&self, key: &str, written: &str, place: &TaskPath, path: FieldPath, problems: &mut Problems) {
        // Only the node knows where such a path starts.
        let Some(top) = place.steps.first().filter(|top| !top.contains("${")) else { return };
        let relative = format!("{}{}", if place.is_shared { "../alloc/" } else { "" }, place.steps.join("/"));
        let is_mounted = || self.mounted.iter().any(|source| source.contains(place) || place.contains(source));
        let is_covered = || DEFAULT_CHROOT_DIRS.iter().chain(&KERNEL_DIRS).any(|dir| dir[1..] == **top);
        let driver = &self.task.driver;
        let (message, help) = match self.isolation {
            FsIsolation::None if written.starts_with('/') && self.task.is_known_to_be_unisolated() => (
                format!(
                    "this `{key}` is {relative:?} in the task's folder, so a {driver} task finds nothing at {written:?}"
                ),
                format!("write {relative:?}"),
            ),
            FsIsolation::Chroot if !place.is_shared && is_covered() => (
                format!("the task finds nothing at this `{key}`, because the node's own /{top} is mounted over it"),
                "put it under `local/`".to_owned(),
            ),
            FsIsolation::Image if !place.is_in_given_dir() && !is_mounted() => (
                format!("this `{key}` is {relative:?} in the task's folder, which the container does not see"),
                "put it under `local/`, and mount it with `volumes` where the container needs it".to_owned(),
            ),
            _ => return,
        };
        problems.warning(path, message).help(help);
    }
}
