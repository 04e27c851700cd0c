//! Finds the machine's Java, without the cost of starting it.

use std::fs;
use std::path::PathBuf;

#[derive(Debug, Clone)]
pub(super) struct Java {
    pub program: PathBuf,
    pub home: PathBuf,
    /// The text of the file in which it describes itself.
    release: String,
}

impl Java {
    pub(super) fn find() -> Option<Self> {
        let found =
            std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join("java")).find(|path| path.is_file());
        let program = found?.canonicalize().ok()?;
        let home = program.parent()?.parent()?.to_owned();
        // Up to Java 8 the program is one folder deeper.
        let release = home.ancestors().take(2).find_map(|dir| fs::read_to_string(dir.join("release")).ok());
        Some(Self { program, home, release: release.unwrap_or_default() })
    }

    pub(super) fn attributes(&self) -> impl Iterator<Item = (&'static str, String)> {
        let field = |key| {
            self.release.lines().find_map(|line| line.strip_prefix(key)).map(|text| text.trim_matches('"').to_owned())
        };
        [("version", "JAVA_VERSION="), ("runtime", "JAVA_RUNTIME_VERSION=")]
            .into_iter()
            .filter_map(move |(name, key)| Some((name, field(key)?)))
    }
}
