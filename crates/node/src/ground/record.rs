//! Small JSON files that say in which format they are.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT: u32 = 1;

pub(super) fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    match serde_json::from_slice(&bytes)? {
        (FORMAT, content) => Ok(serde_json::from_value(content)?),
        (format, _) => Err(io::Error::other(format!("{} has format {format}: run a newer drover", path.display()))),
    }
}

/// It is durable, and never half there.
pub(super) fn write(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = std::fs::File::create(&draft)?;
    file.write_all(&serde_json::to_vec(&(FORMAT, content))?)?;
    file.sync_all()?;
    std::fs::rename(draft, path)?;
    path.parent().into_iter().try_for_each(|folder| std::fs::File::open(folder)?.sync_all())
}
