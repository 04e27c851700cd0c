//! Which file a line goes to, so that no caller can push the records of the others out of a trail of limited size.
//!
//! Each source of lines has a daily share of the main file. The rest goes to overflow files of that source's own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use drover_logfile::RotatingFile;
use drover_model::{AccessorId, Timestamp};
use drover_settings::Audit;

const SHARE_PERIOD: Duration = Duration::from_hours(24);
/// A source may fill one of so many parts of a file in each period.
const SHARES_PER_FILE: usize = 4;

/// Whose share a line counts against.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Source {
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
    /// What stands for the source in the names of its overflow files.
    fn name(&self) -> Option<String> {
        Some(match self {
            Self::Operator => return None,
            Self::Token(accessor) => format!("token-{accessor}"),
            Self::Tasks(namespace) => format!("tasks-{namespace}"),
            Self::Anonymous => "anonymous".into(),
            Self::Refused => "refused".into(),
        })
    }

    /// The inverse of [`Self::name`], for the sources that can be deleted.
    fn from_name(name: &str) -> Option<Self> {
        match name.split_once('-')? {
            ("token", accessor) => accessor.parse().ok().map(Self::Token),
            ("tasks", namespace) => Some(Self::Tasks(namespace.into())),
            _ => None,
        }
    }
}

pub(crate) struct Files {
    settings: Audit,
    main: RotatingFile,
    period_began: Timestamp,
    /// The usage in this period. Its size is bounded by the tokens and namespaces that were in use during the period.
    usage: HashMap<Source, Usage>,
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    overflow: Option<RotatingFile>,
}

impl Files {
    pub(crate) fn new(path: PathBuf, settings: &Audit) -> Self {
        let main = RotatingFile::new(path, settings.mode, settings.rotation);
        Self { settings: settings.clone(), main, period_began: Timestamp(0), usage: HashMap::new() }
    }

    pub(crate) fn append(
        &mut self,
        source: &Source,
        line: &[u8],
        now: Timestamp,
        is_deleted: &dyn Fn(&Source) -> bool,
    ) -> io::Result<()> {
        let dropped_before = self.main.dropped_until();
        self.write(source, line, now)?;
        if let Some(dropped_until) = self.main.dropped_until().filter(|&until| Some(until) != dropped_before)
            && let Err(error) = self.remove_expired_overflow(dropped_until, is_deleted)
        {
            tracing::warn!("cannot remove old overflow files of the audit trail: {error}");
        }
        Ok(())
    }

    /// Removes the overflow files of deleted tokens and namespaces, which nothing would ever rotate again.
    ///
    /// A file stays for as long as the main trail reaches back to its last line, so that deleting a token does not
    /// erase what the token did.
    fn remove_expired_overflow(
        &self,
        dropped_until: Timestamp,
        is_deleted: &dyn Fn(&Source) -> bool,
    ) -> io::Result<()> {
        let prefix = format!("{}.", self.main.path().file_stem().unwrap_or_default().display());
        let source_of = |file_name: &str| {
            let stem = file_name.strip_prefix(&prefix)?.strip_suffix(".log")?;
            Source::from_name(drover_logfile::without_rotation_time(stem))
        };
        for entry in fs::read_dir(self.main.dir())? {
            let entry = entry?;
            let Some(source) = entry.file_name().to_str().and_then(source_of) else { continue };
            if Timestamp::from(entry.metadata()?.modified()?) <= dropped_until && is_deleted(&source) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    fn write(&mut self, source: &Source, line: &[u8], now: Timestamp) -> io::Result<()> {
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
    use std::time::SystemTime;

    use drover_settings::Rotation;

    use super::*;

    fn small_files(dir: &std::path::Path) -> Files {
        let rotation = Rotation { bytes: 40, after: Duration::MAX, files: 1 };
        let settings = Audit { path: None, mode: 0o600, enforced: false, rotation, filters: Vec::new() };
        Files::new(dir.join("audit.log"), &settings)
    }

    #[test]
    fn a_deleted_sources_files_go_once_the_main_trail_has_dropped_their_time() {
        let dir = tempfile::tempdir().unwrap();
        let mut files = small_files(dir.path());
        let deleted = [Source::Token(AccessorId::from_bits(1)), Source::Tasks("old-shop".into())];
        let existing = Source::Token(AccessorId::from_bits(2));
        let mut append = |source: &Source, lines, now| {
            for _ in 0..lines {
                files.append(source, b"line\n", now, &|source| deleted.contains(source)).unwrap();
            }
        };
        let count = |source: &Source| {
            let names = fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().file_name());
            names.filter(|name| name.to_str().unwrap().contains(&source.name().unwrap())).count()
        };
        let now = Timestamp::from(SystemTime::now());
        for source in deleted.iter().chain([&existing]) {
            append(source, 20, now);
        }
        let later = now + Duration::from_hours(1);
        append(&Source::Operator, 8, later);
        assert_eq!(deleted.each_ref().map(count), [2, 2], "the main trail still reaches back to them");
        append(&Source::Operator, 8, later);
        assert_eq!(deleted.each_ref().map(count), [0, 0]);
        assert_eq!(count(&existing), 2);
    }

    #[test]
    fn a_flood_rotates_only_its_own_files() {
        let dir = tempfile::tempdir().unwrap();
        let mut files = small_files(dir.path());
        let now = Timestamp::from(SystemTime::now());
        files.write(&Source::Operator, b"kept\n", now).unwrap();
        for _ in 0..100 {
            files.write(&Source::Refused, b"none\n", now).unwrap();
            files.write(&Source::Tasks("shop".into()), b"task\n", now).unwrap();
        }
        files.write(&Source::Refused, b"next\n", now + SHARE_PERIOD).unwrap();
        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        assert_eq!(read("audit.log"), "kept\nnone\ntask\nnone\ntask\nnext\n");
        assert_eq!([read("audit.refused.log"), read("audit.tasks-shop.log")], ["none\nnone\n", "task\ntask\n"]);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 5);
    }
}
