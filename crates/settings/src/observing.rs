//! What an agent tells of itself: `telemetry`, `log_file` and `audit`.

use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::Node;
use drover_model::job::Glob;

use crate::section::Section;
use crate::value::{FromNode, fault, one_of};

const DAILY: Rotation = Rotation { bytes: 0, after: Duration::from_hours(24), files: 0 };
const BOUNDED: Rotation = Rotation { bytes: 16 << 20, after: Duration::MAX, files: 10 };
/// Nomad's name, which whatever collects the file already looks for.
const LOG_NAME: &str = "nomad.log";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Telemetry {
    /// Whether a client's metrics have a series for each task.
    pub tasks: bool,
}

impl Telemetry {
    pub(crate) fn read(&mut self, telemetry: &mut Section<'_>) {
        telemetry.set("publish_allocation_metrics", &mut self.tasks);
        for key in ["prometheus_metrics", "publish_node_metrics"] {
            if telemetry.get(key, Node::boolean) == Some(false) {
                telemetry.note_ignored(key);
            }
        }
        telemetry.ignore(
            "allowed_metadata_keys_in_metrics circonus_api_app circonus_api_token circonus_api_url circonus_broker_id
             circonus_broker_select_tag circonus_check_display_name circonus_check_force_metric_activation
             circonus_check_id circonus_check_instance_id circonus_check_search_tag circonus_check_tags
             circonus_submission_interval circonus_submission_url collection_interval datadog_address datadog_tags
             disable_allocation_hook_metrics disable_dispatched_job_summary_metrics disable_hostname
             disable_quota_utilization_metrics disable_rpc_rate_metrics_labels filter_default
             in_memory_collection_interval in_memory_retention_period include_alloc_metadata_in_metrics prefix_filter
             statsd_address statsite_address use_node_name",
        );
    }
}

/// When a file is put aside, and how many such files are kept. For `bytes` and `files`, 0 is no limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rotation {
    pub bytes: usize,
    pub after: Duration,
    pub files: usize,
}

#[derive(Default)]
struct RotationDraft {
    bytes: Option<usize>,
    after: Option<Duration>,
    files: Option<usize>,
}

impl RotationDraft {
    fn read(&mut self, section: &mut Section<'_>, [bytes, after, files]: [&'static str; 3]) {
        section.set(bytes, &mut self.bytes);
        section.set_nonzero::<Duration, _>(after, &mut self.after);
        section.set(files, &mut self.files);
    }

    fn or(self, usual: Rotation) -> Rotation {
        Rotation {
            bytes: self.bytes.unwrap_or(usual.bytes),
            after: self.after.unwrap_or(usual.after),
            files: self.files.unwrap_or(usual.files),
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
pub(crate) struct LogFileDraft {
    path: Option<PathBuf>,
    rotation: RotationDraft,
}

impl LogFileDraft {
    pub(crate) fn read(&mut self, file: &mut Section<'_>) {
        file.set_with("log_file", &mut self.path, |node| match String::from_node(node)?.as_str() {
            "" => Ok(None),
            folder if folder.ends_with('/') => Ok(Some(PathBuf::from_node(node)?.join(LOG_NAME))),
            _ => FromNode::from_node(node),
        });
        self.rotation.read(file, ["log_rotate_bytes", "log_rotate_duration", "log_rotate_max_files"]);
    }

    pub(crate) fn finish(self) -> Option<LogFile> {
        Some(LogFile { path: self.path?, rotation: self.rotation.or(DAILY) })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Audit {
    /// `None` for the usual place in the data folder.
    pub path: Option<PathBuf>,
    pub mode: u32,
    /// Whether a change is refused when it cannot be recorded first.
    pub enforced: bool,
    pub rotation: Rotation,
    pub filters: Vec<AuditFilter>,
}

/// Leaves out each entry that all three of its lists match.
#[derive(Debug, Clone, PartialEq)]
pub struct AuditFilter {
    pub endpoints: Vec<Glob>,
    pub stages: Vec<Glob>,
    pub operations: Vec<Glob>,
}

#[derive(Default)]
pub(crate) struct AuditDraft {
    enabled: Option<bool>,
    sink: Option<String>,
    path: Option<PathBuf>,
    mode: Option<u32>,
    enforced: Option<bool>,
    rotation: RotationDraft,
    filters: Vec<AuditFilter>,
}

impl AuditDraft {
    pub(crate) fn read(&mut self, audit: &mut Section<'_>) {
        audit.set_safeguard("enabled", &mut self.enabled);
        for block in audit.blocks("sink", 1) {
            let name = &block.labels[0];
            if *self.sink.get_or_insert_with(|| name.text.clone()) != name.text {
                audit.fail(drover_hcl::Diagnostic::error(name.span, "the audit trail can have only one sink"));
            }
            audit.enter(block, |sink| self.read_sink(sink));
        }
        for block in audit.blocks("filter", 1) {
            let (name, mut lacking) = (block.labels[0].text.clone(), None);
            audit.enter(block, |filter| {
                filter.get("type", |node| one_of(node, &[("HTTPEvent", ())]));
                let [endpoints, stages, operations] = ["endpoints", "stages", "operations"].map(|key| {
                    let patterns = filter.get(key, Vec::<String>::from_node).unwrap_or_default();
                    lacking = lacking.or(patterns.is_empty().then_some(key));
                    patterns.iter().map(|pattern| Glob::new(pattern)).collect()
                });
                self.filters.push(AuditFilter { endpoints, stages, operations });
            });
            if let Some(key) = lacking {
                audit.note_ignored(&format!("filter.{name} (without `{key}` it matches nothing)"));
            }
        }
    }

    fn read_sink(&mut self, sink: &mut Section<'_>) {
        sink.get("type", |node| one_of(node, &[("file", ())]));
        sink.get("format", |node| one_of(node, &[("json", ())]));
        let guarantees = [("enforced", Some(true)), ("best-effort", Some(false))];
        sink.set_with("delivery_guarantee", &mut self.enforced, |node| one_of(node, &guarantees));
        sink.set_with("mode", &mut self.mode, |node| match u32::from_str_radix(&String::from_node(node)?, 8) {
            Ok(mode @ ..=0o777) => Ok(Some(mode)),
            _ => Err(fault(node, "expected permissions in octal, such as \"0600\"")),
        });
        sink.set("path", &mut self.path);
        self.rotation.read(sink, ["rotate_bytes", "rotate_duration", "rotate_max_files"]);
    }

    /// A trail that was asked for has Nomad's defaults. One that was not must neither fill a disk nor stop a change.
    pub(crate) fn finish(self) -> Option<Audit> {
        let asked = self.enabled == Some(true);
        (self.enabled != Some(false)).then(|| Audit {
            path: self.path,
            mode: self.mode.unwrap_or(0o600),
            enforced: self.enforced.unwrap_or(asked),
            rotation: self.rotation.or(if asked { DAILY } else { BOUNDED }),
            filters: self.filters,
        })
    }
}
