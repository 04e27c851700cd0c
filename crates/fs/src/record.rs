//! Small JSON files, each of which starts with the number of its format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT: u32 = 1;

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    match serde_json::from_slice(&bytes)? {
        (FORMAT, content) => Ok(serde_json::from_value(content)?),
        (format, _) => Err(io::Error::other(format!("{} has format {format}: run a newer drover", path.display()))),
    }
}

/// Replaces the file atomically, and returns once that is durable.
pub fn write(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let temporary = path.with_extension("new");
    let mut file = File::create(&temporary)?;
    file.write_all(&serde_json::to_vec(&(FORMAT, content))?)?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    if let Some(dir) = path.parent() {
        File::open(dir)?.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_back_unless_its_format_is_newer() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("record.json");
        assert_eq!(read::<String>(&path).unwrap(), None);
        write(&path, &"kept").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), r#"[1,"kept"]"#);
        assert_eq!(read::<String>(&path).unwrap().unwrap(), "kept");
        fs::write(&path, r#"[2,{}]"#).unwrap();
        assert!(read::<String>(&path).unwrap_err().to_string().ends_with("has format 2: run a newer drover"));
    }
}
