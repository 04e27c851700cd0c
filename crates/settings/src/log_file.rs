//! `log_file`, and the rotation that it shares with the audit log.

use std::path::PathBuf;
use std::time::Duration;

use crate::section::Section;
use crate::value::FromNode;

/// Nomad's default rotation.
pub(crate) const DAILY: Rotation = Rotation { bytes: 0, after: Duration::from_hours(24), files: 0 };
/// The file's name when `log_file` is a directory. It is Nomad's, which log collectors already look for.
const LOG_NAME: &str = "nomad.log";

/// When a file is rotated, and how many rotated files are kept. For `bytes` and `files`, 0 is no limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rotation {
    pub bytes: usize,
    pub after: Duration,
    pub files: usize,
}

#[derive(Default)]
pub(crate) struct RotationBuilder {
    bytes: Option<usize>,
    after: Option<Duration>,
    files: Option<usize>,
}

impl RotationBuilder {
    pub(crate) fn read(&mut self, section: &mut Section<'_>, [bytes, after, files]: [&'static str; 3]) {
        section.set(bytes, &mut self.bytes);
        section.set_nonzero::<Duration, _>(after, &mut self.after);
        section.set(files, &mut self.files);
    }

    pub(crate) fn or(self, default: Rotation) -> Rotation {
        Rotation {
            bytes: self.bytes.unwrap_or(default.bytes),
            after: self.after.unwrap_or(default.after),
            files: self.files.unwrap_or(default.files),
        }
    }
}

/// Where the log goes, as well as to standard error.
#[derive(Debug, Clone, PartialEq)]
pub struct LogFile {
    pub path: PathBuf,
    pub rotation: Rotation,
}

#[derive(Default)]
pub(crate) struct LogFileBuilder {
    path: Option<PathBuf>,
    rotation: RotationBuilder,
}

impl LogFileBuilder {
    pub(crate) fn read(&mut self, file: &mut Section<'_>) {
        file.set_with("log_file", &mut self.path, |node| match String::from_node(node)?.as_str() {
            "" => Ok(None),
            dir if dir.ends_with('/') => Ok(Some(PathBuf::from_node(node)?.join(LOG_NAME))),
            _ => FromNode::from_node(node),
        });
        self.rotation.read(file, ["log_rotate_bytes", "log_rotate_duration", "log_rotate_max_files"]);
    }

    pub(crate) fn finish(self) -> Option<LogFile> {
        Some(LogFile { path: self.path?, rotation: self.rotation.or(DAILY) })
    }
}
