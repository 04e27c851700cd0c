//! What a path in a job file means: the same in every block that has one.

use std::borrow::Cow;

use super::FsIsolation;

/// The variables that name a task's directories, and those directories as seen from the task's own.
const DIR_VARIABLES: [(&str, &str); 3] =
    [("${NOMAD_TASK_DIR}", "./local"), ("${NOMAD_SECRETS_DIR}", "./secrets"), ("${NOMAD_ALLOC_DIR}", "../alloc")];
const SHARED_DIR: &str = "alloc";

/// A place in a task's directory, or in the one that its group shares. Two spellings of one place are equal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskPath {
    pub is_shared: bool,
    /// The names on the way down from that directory. Any `${...}` in them is as it is written.
    pub steps: Vec<String>,
}

impl TaskPath {
    /// `None` if the path leads anywhere else. An absolute path starts at the task's directory, as a chroot does.
    pub fn parse(written: &str, isolation: FsIsolation) -> Option<Self> {
        let path = from_task_dir(written.trim());
        // The steps from the allocation's directory, where "" stands for the task's own.
        let mut steps = vec![""];
        for step in path.split('/').filter(|step| !matches!(*step, "" | ".")) {
            if step == ".." {
                steps.pop()?;
            } else {
                steps.push(step);
            }
        }
        let has_shared_dir_inside = path.starts_with('/') || isolation == FsIsolation::Chroot;
        let (is_shared, below) = match steps[..] {
            ["", SHARED_DIR, ref below @ ..] if has_shared_dir_inside => (true, below),
            ["", ref below @ ..] => (false, below),
            [SHARED_DIR, ref below @ ..] => (true, below),
            _ => return None,
        };
        Some(Self { is_shared, steps: below.iter().map(|&step| step.to_owned()).collect() })
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.is_shared == other.is_shared && other.steps.starts_with(&self.steps)
    }

    /// Whether it is in one of the three directories that every task is given.
    pub fn is_in_given_dir(&self) -> bool {
        self.is_shared || self.steps.first().is_some_and(|top| top == "local" || top == "secrets")
    }
}

/// A path that starts with the variable of one of a task's directories, made relative to the task's own.
pub(super) fn from_task_dir(written: &str) -> Cow<'_, str> {
    let relative = |(variable, dir): (&str, &str)| Some(format!("{dir}{}", written.strip_prefix(variable)?));
    DIR_VARIABLES.into_iter().find_map(relative).map_or(Cow::Borrowed(written), Cow::Owned)
}

/// In a container, those variables are filled in with paths that mean something else on the node. This makes such a
/// `filled` path relative to the task's directory.
pub(super) fn relocate(filled: &mut String, written: &str) {
    let written = written.trim_start();
    if let Some((_, dir)) = DIR_VARIABLES.into_iter().find(|(variable, _)| written.starts_with(variable)) {
        *filled = format!("{}{}", dir.split('/').next().unwrap_or_default(), filled.trim_start());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(written: &str, isolation: FsIsolation) -> Option<(bool, String)> {
        TaskPath::parse(written, isolation).map(|path| (path.is_shared, path.steps.join("/")))
    }

    #[test]
    fn every_spelling_of_a_place_is_that_place() {
        for written in ["local/x", "./local//y/../x", "/local/x", "${NOMAD_TASK_DIR}/x"] {
            assert_eq!(place(written, FsIsolation::Image), Some((false, "local/x".into())), "{written}");
        }
        for written in ["../alloc/x", "/alloc/x", "${NOMAD_ALLOC_DIR}/x"] {
            assert_eq!(place(written, FsIsolation::None), Some((true, "x".into())), "{written}");
        }
        assert_eq!(place("alloc/x", FsIsolation::Chroot), Some((true, "x".into())));
        assert_eq!(place("alloc/x", FsIsolation::Image), Some((false, "alloc/x".into())));
        for written in ["..", "../other/x", "${NOMAD_TASK_DIR}/../../..", "/../x"] {
            assert_eq!(place(written, FsIsolation::None), None, "{written}");
        }
    }

    #[test]
    fn only_a_path_that_is_written_with_a_tasks_directory_is_relocated() {
        for (filled, written, expected) in [
            ("/local/a:/b", "${NOMAD_TASK_DIR}/a:/b", "./local/a:/b"),
            ("/alloc/data", "${NOMAD_ALLOC_DIR}/data", "../alloc/data"),
            ("/local/scratch", "${meta.scratch}", "/local/scratch"),
        ] {
            let mut path = filled.to_owned();
            relocate(&mut path, written);
            assert_eq!(path, expected);
        }
    }
}
