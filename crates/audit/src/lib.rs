//! The audit trail: who changed what and when, each refusal, and each command run in a task.
//!
//! `entry` has the shape of a line, which is Nomad's. `files` chooses the file that a line goes to. What to record is
//! the API's decision.

mod entry;
mod files;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use drover_model::job::Glob;
use drover_settings::{Audit, AuditFilter};
pub use entry::{Auth, Entry, Namespace, NodeMeta, RequestMeta, RequestRecord, ResponseRecord, Stage};
use files::Files;
pub use files::Source;
use parking_lot::Mutex;

pub struct AuditTrail {
    settings: Audit,
    path: PathBuf,
    files: Mutex<Files>,
    /// Lets the log say once that lines are being lost, and not for each line.
    is_failing: AtomicBool,
}

impl AuditTrail {
    /// `None` if the settings name no file. Nothing is opened until there is something to record.
    pub fn new(settings: &Audit) -> Option<Self> {
        let path = settings.path.clone()?;
        let files = Mutex::new(Files::new(path.clone(), settings));
        Some(Self { settings: settings.clone(), path, files, is_failing: AtomicBool::new(false) })
    }

    /// Whether a write must be recorded before it is made.
    pub fn is_enforced(&self) -> bool {
        self.settings.enforced
    }

    /// Whether the last line was lost.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }

    /// Appends `entry` unless a filter leaves it out. `is_deleted` says which sources' old files may be removed.
    pub fn write(&self, source: &Source, entry: &Entry, is_deleted: &dyn Fn(&Source) -> bool) -> io::Result<()> {
        if self.settings.filters.iter().any(|filter| leaves_out(filter, entry)) {
            return Ok(());
        }
        let now = SystemTime::now().into();
        let line = entry.to_line(now)?;
        let written = self.files.lock().append(source, &line, now, is_deleted);
        let was_failing = self.is_failing.swap(written.is_err(), Ordering::Relaxed);
        match &written {
            Err(error) if !was_failing => {
                tracing::error!("cannot write the audit trail {}: {error}", self.path.display())
            }
            Ok(()) if was_failing => tracing::info!("the audit trail is being written again"),
            _ => {}
        }
        written
    }
}

fn leaves_out(filter: &AuditFilter, entry: &Entry) -> bool {
    let any_matches = |patterns: &[Glob], text: &str| patterns.iter().any(|pattern| pattern.matches(text));
    any_matches(&filter.endpoints, &entry.request.endpoint)
        && any_matches(&filter.stages, entry.stage.as_str())
        && any_matches(&filter.operations, &entry.request.operation)
}
