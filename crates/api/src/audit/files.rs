//! Which file a line goes to, so that no caller can push the records of the others out of a trail of limited size.
//!
//! Each source of lines has a daily share of the main file. The rest goes to files of that source's own.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use drover_logfile::RotatingFile;
use drover_model::{AccessorId, Timestamp};
use drover_settings::Audit;

const SHARE_PERIOD: Duration = Duration::from_hours(24);
/// A source may fill one of so many parts of a file in each period.
const SHARES_PER_FILE: usize = 4;

/// Whose share a line counts against.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// A management token, or a change with tokens off. It has no limit.
    Operator,
    Token(AccessorId),
    /// The tasks of this namespace.
    Tasks(std::sync::Arc<str>),
    /// A request that had no valid token, and succeeded.
    Anonymous,
    /// Any other that had no valid token.
    Refused,
}

impl Source {
    fn name(&self) -> Option<String> {
        Some(match self {
            Self::Operator => return None,
            Self::Token(accessor) => format!("token-{accessor}"),
            Self::Tasks(namespace) => format!("tasks-{namespace}"),
            Self::Anonymous => "anonymous".into(),
            Self::Refused => "refused".into(),
        })
    }
}

pub(super) struct Files {
    settings: Audit,
    main: RotatingFile,
    period_began: Timestamp,
    /// Of this period. It is bounded by the tokens and namespaces that were in use during it.
    usage: HashMap<Source, Usage>,
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    overflow: Option<RotatingFile>,
}

impl Files {
    pub(super) fn new(path: PathBuf, settings: &Audit) -> Self {
        let main = RotatingFile::new(path, settings.mode, settings.rotation);
        Self { settings: settings.clone(), main, period_began: Timestamp(0), usage: HashMap::new() }
    }

    pub(super) fn append(&mut self, source: &Source, line: &[u8], now: Timestamp) -> io::Result<()> {
        let Audit { mode, rotation, .. } = self.settings;
        let drops_old_lines = rotation.bytes > 0 && rotation.files > 0;
        let Some(name) = source.name().filter(|_| drops_old_lines) else { return self.main.append(line, now) };
        if now.since(self.period_began) >= SHARE_PERIOD {
            self.period_began = now;
            self.usage.clear();
        }
        let usage = self.usage.entry(source.clone()).or_default();
        // A link, such as /dev/stdout, is never rotated.
        if usage.bytes < rotation.bytes / SHARES_PER_FILE || self.main.path().is_symlink() {
            usage.bytes += line.len();
            return self.main.append(line, now);
        }
        let overflow = usage.overflow.get_or_insert_with(|| {
            let path = self.main.path().with_extension(format!("{name}.log"));
            tracing::warn!("a caller has used its daily share of the audit trail: the rest goes to {}", path.display());
            RotatingFile::new(path, mode, rotation)
        });
        overflow.append(line, now)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::SystemTime;

    use drover_settings::Rotation;

    use super::*;

    #[test]
    fn a_flood_rotates_only_its_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let rotation = Rotation { bytes: 40, after: Duration::MAX, files: 1 };
        let settings = Audit { path: None, mode: 0o600, enforced: false, rotation, filters: Vec::new() };
        let mut files = Files::new(folder.path().join("audit.log"), &settings);
        let now = Timestamp::from(SystemTime::now());
        files.append(&Source::Operator, b"kept\n", now).unwrap();
        for _ in 0..100 {
            files.append(&Source::Refused, b"none\n", now).unwrap();
            files.append(&Source::Tasks("shop".into()), b"task\n", now).unwrap();
        }
        files.append(&Source::Refused, b"next\n", now + SHARE_PERIOD).unwrap();
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(read("audit.log"), "kept\nnone\ntask\nnone\ntask\nnext\n");
        assert_eq!([read("audit.refused.log"), read("audit.tasks-shop.log")], ["none\nnone\n", "task\ntask\n"]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
    }
}
