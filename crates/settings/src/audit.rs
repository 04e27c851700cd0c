//! The `audit` block.

use std::path::PathBuf;
use std::time::Duration;

use drover_model::job::Glob;

use crate::log_file::{DAILY, Rotation, RotationBuilder};
use crate::section::Section;
use crate::value::{FromNode, error_at, one_of};

const BOUNDED: Rotation = Rotation { bytes: 16 << 20, after: Duration::MAX, files: 10 };

/// The audit log.
#[derive(Debug, Clone, PartialEq)]
pub struct Audit {
    /// `None` for the default place in the data directory.
    pub path: Option<PathBuf>,
    /// The file's permissions.
    pub mode: u32,
    /// Whether a change is refused when it cannot be recorded first.
    pub enforced: bool,
    pub rotation: Rotation,
    pub filters: Vec<AuditFilter>,
}

/// Leaves an entry out of the audit log if all three lists match it.
#[derive(Debug, Clone, PartialEq)]
pub struct AuditFilter {
    pub endpoints: Vec<Glob>,
    pub stages: Vec<Glob>,
    pub operations: Vec<Glob>,
}

#[derive(Default)]
pub(crate) struct AuditBuilder {
    enabled: Option<bool>,
    sink: Option<String>,
    path: Option<PathBuf>,
    mode: Option<u32>,
    enforced: Option<bool>,
    rotation: RotationBuilder,
    filters: Vec<AuditFilter>,
}

impl AuditBuilder {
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
            let name = block.labels[0].text.clone();
            let mut empty_list = None;
            audit.enter(block, |filter| {
                filter.get("type", |node| one_of(node, &[("HTTPEvent", ())]));
                let [endpoints, stages, operations] = ["endpoints", "stages", "operations"].map(|key| {
                    let patterns = filter.get(key, Vec::<String>::from_node).unwrap_or_default();
                    empty_list = empty_list.or(patterns.is_empty().then_some(key));
                    patterns.iter().map(|pattern| Glob::new(pattern)).collect()
                });
                self.filters.push(AuditFilter { endpoints, stages, operations });
            });
            if let Some(key) = empty_list {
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
            _ => Err(error_at(node, "expected permissions in octal, such as \"0600\"")),
        });
        sink.set("path", &mut self.path);
        self.rotation.read(sink, ["rotate_bytes", "rotate_duration", "rotate_max_files"]);
    }

    /// An audit log that was enabled explicitly has Nomad's defaults. One that is only on by default must neither fill
    /// a disk nor block a change.
    pub(crate) fn finish(self) -> Option<Audit> {
        let is_explicit = self.enabled == Some(true);
        (self.enabled != Some(false)).then(|| Audit {
            path: self.path,
            mode: self.mode.unwrap_or(0o600),
            enforced: self.enforced.unwrap_or(is_explicit),
            rotation: self.rotation.or(if is_explicit { DAILY } else { BOUNDED }),
            filters: self.filters,
        })
    }
}
