//! The user's files, as a job file's functions see them. A relative path starts at the working directory, as in Nomad.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The most entries that one `fileset` looks at.
const ENTRIES_MAX: usize = 100_000;

pub(crate) struct LocalFiles;

impl drover_hcl::Files for LocalFiles {
    fn read(&self, path: &str, max_bytes: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(max_bytes as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn is_file(&self, path: &str) -> io::Result<bool> {
        match fs::metadata(path) {
            Ok(found) if found.is_file() => Ok(true),
            Ok(_) => Err(io::Error::other("it is not a regular file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn list(&self, dir: &str, depth: usize) -> io::Result<Vec<String>> {
        let mut files = Vec::new();
        let mut seen = 0;
        let mut waiting = vec![(PathBuf::new(), 1)];
        while let Some((within, level)) = waiting.pop() {
            for entry in fs::read_dir(Path::new(dir).join(&within))? {
                let entry = entry?;
                seen += 1;
                if seen > ENTRIES_MAX {
                    return Err(io::Error::other(format!("it holds more than the limit of {ENTRIES_MAX} entries")));
                }
                let path = within.join(entry.file_name());
                if entry.path().is_file() {
                    files.push(path.to_string_lossy().into_owned());
                } else if level < depth && entry.file_type()?.is_dir() {
                    waiting.push((path, level + 1));
                }
            }
        }
        Ok(files)
    }

    fn absolute(&self, path: &str) -> io::Result<String> {
        Ok(std::env::current_dir()?.join(path).to_string_lossy().into_owned())
    }

    fn home(&self) -> Option<String> {
        std::env::home_dir()?.into_os_string().into_string().ok()
    }
}
