//! Finds the node's Java, without the cost of starting it.

use std::fs;
use std::path::PathBuf;

use drover_model::job::Texts;

/// Each attribute of the driver, and the key in Java's `release` file that gives it.
const ATTRIBUTES: [(&str, &str); 2] = [("version", "JAVA_VERSION="), ("runtime", "JAVA_RUNTIME_VERSION=")];

/// An installation of Java.
#[derive(Debug, Clone)]
pub(crate) struct Java {
    pub program: PathBuf,
    pub home: PathBuf,
    pub attributes: Texts,
}

impl Java {
    /// The first `java` on the agent's `PATH`.
    pub(crate) fn find() -> Option<Self> {
        let search_path = std::env::var_os("PATH")?;
        let found = std::env::split_paths(&search_path).map(|dir| dir.join("java")).find(|path| path.is_file())?;
        let program = found.canonicalize().ok()?;
        let home = program.parent()?.parent()?.to_owned();
        // Up to Java 8 the program is in `jre/bin`, so the file is one directory further up.
        let release = home.ancestors().take(2).find_map(|dir| fs::read_to_string(dir.join("release")).ok());
        Some(Self { program, home, attributes: attributes(&release.unwrap_or_default()) })
    }
}

fn attributes(release: &str) -> Texts {
    let value = |key| Some(release.lines().find_map(|line| line.strip_prefix(key))?.trim_matches('"').to_owned());
    ATTRIBUTES.into_iter().filter_map(|(name, key)| Some((name.to_owned(), value(key)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_from_the_release_file() {
        let release = "JAVA_VERSION_DATE=\"2024-01-16\"\nJAVA_VERSION=\"17.0.10\"\n";
        assert_eq!(attributes(release), Texts::from([("version".into(), "17.0.10".into())]));
    }
}
