//! Paths to the fields of a job, and the source lines that the fields came from.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A path of this length stops growing. It is repeated for every value under it, so long keys would multiply.
pub(super) const LONG_BYTES: usize = 512;

/// A path into a job's JSON, such as `TaskGroups[0].Constraints[1]`. It is held as a JSON pointer.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct FieldPath(String);

impl FieldPath {
    /// The job itself.
    pub const fn root() -> Self {
        Self(String::new())
    }

    /// The group at this position.
    pub fn group(group: usize) -> Self {
        Self::root().item("TaskGroups", group)
    }

    /// The task at this position of that group.
    pub fn task(group: usize, task: usize) -> Self {
        Self::group(group).item("Tasks", task)
    }

    /// The field with this JSON name, or the entry of a map with this key.
    pub fn field(&self, name: &str) -> Self {
        if self.0.len() + name.len() > LONG_BYTES {
            return self.clone();
        }
        if name.bytes().any(|byte| matches!(byte, b'~' | b'/')) {
            self.step(&name.replace('~', "~0").replace('/', "~1"))
        } else {
            self.step(name)
        }
    }

    pub fn index(&self, index: usize) -> Self {
        self.step(&index.to_string())
    }

    /// Uses `concat` for a single heap allocation, since validating a job makes hundreds of paths.
    fn step(&self, step: &str) -> Self {
        Self([&self.0, "/", step].concat())
    }

    /// One element of the list with this JSON name.
    pub fn item(&self, list: &str, index: usize) -> Self {
        self.field(list).index(index)
    }

    /// Each element of `items`, which is the list with this JSON name, with its path.
    pub fn each<'a, T>(&self, list: &str, items: &'a [T]) -> impl Iterator<Item = (FieldPath, &'a T)> + use<'a, T> {
        let list = self.field(list);
        items.iter().enumerate().map(move |(index, item)| (list.index(index), item))
    }

    /// This path, then each enclosing one, up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = FieldPath> {
        let parent = |path: &Self| path.0.rsplit_once('/').map(|(parent, _)| Self(parent.to_owned()));
        std::iter::successors(Some(self.clone()), parent)
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("Job");
        }
        for (position, step) in self.0.split('/').skip(1).enumerate() {
            let dot = if position == 0 { "" } else { "." };
            match step.parse::<usize>() {
                Ok(index) => write!(f, "[{index}]")?,
                Err(_) => write!(f, "{dot}{}", step.replace("~1", "/").replace("~0", "~").escape_debug())?,
            }
        }
        Ok(())
    }
}

/// The line that each field of a job was written on. Empty for a job that was submitted without its file.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SourceMap {
    file: String,
    lines: BTreeMap<FieldPath, u32>,
}

/// A line of a file, shown as `api.nomad.hcl:7`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SourceLine {
    pub file: String,
    pub line: u32,
}

impl SourceMap {
    pub fn new(file: &str, lines: impl IntoIterator<Item = (FieldPath, u32)>) -> Self {
        Self { file: file.to_owned(), lines: lines.into_iter().collect() }
    }

    /// Whether the file itself sets `path`.
    pub fn has(&self, path: &FieldPath) -> bool {
        self.lines.contains_key(path)
    }

    /// The line of `path`, or of the nearest block around it.
    pub fn locate(&self, path: &FieldPath) -> Option<SourceLine> {
        let line = *path.ancestors().find_map(|path| self.lines.get(&path))?;
        Some(SourceLine { file: self.file.clone(), line })
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_without_a_line_falls_back_on_the_block_around_it() {
        let map = SourceMap::new("api.hcl", [(FieldPath::root(), 1), (FieldPath::group(1), 7)]);
        let path = FieldPath::task(1, 0).field("Env").field("a/b");
        assert_eq!(path.to_string(), "TaskGroups[1].Tasks[0].Env.a/b");
        assert_eq!(map.locate(&path).unwrap().to_string(), "api.hcl:7");
        assert_eq!(map.locate(&FieldPath::group(10)).unwrap().line, 1);
        assert_eq!(SourceMap::default().locate(&path), None);
    }
}
