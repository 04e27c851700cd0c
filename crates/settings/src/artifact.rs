//! A client's `artifact` block.

use std::time::Duration;

use drover_hcl::{Diagnostic, Node};
use drover_model::artifact::Limits;

use crate::section::Section;
use crate::value::{FromNode, Result};

/// Reads the block into `limits`. As in Nomad, zero means no limit.
pub(crate) fn read_limits(limits: &mut Limits, artifact: &mut Section<'_>) {
    let time = |node: &Node| {
        let timeout = Duration::from_node(node)?;
        Ok(if timeout.is_zero() { Duration::MAX } else { timeout })
    };
    let unless_zero = |count| if count == 0 { u64::MAX } else { count };
    artifact.set_with("http_read_timeout", &mut limits.http_time, time);
    artifact.set_with("s3_timeout", &mut limits.s3_time, time);
    artifact.set_with("git_timeout", &mut limits.git_time, time);
    artifact.set_with("http_max_size", &mut limits.download_bytes, |node| size(node).map(unless_zero));
    artifact.set_with("decompression_size_limit", &mut limits.unpacked_bytes, |node| size(node).map(unless_zero));
    artifact.set_with("decompression_file_count_limit", &mut limits.files, |node| node.integer().map(unless_zero));
    artifact.ignore(
        "disable_artifact_inspection disable_filesystem_isolation filesystem_isolation_extra_paths gcs_timeout
         hg_timeout set_environment_variables",
    );
}

/// Reads a size such as `10GB` or `2GiB` as bytes.
fn size(node: &Node) -> Result<u64> {
    let text = String::from_node(node)?.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim_end_matches('b');
    let (base, prefix) = unit.strip_suffix('i').map_or((1000f64, unit), |prefix| (1024.0, prefix));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let bytes = number.zip(power).map(|(number, power)| (number * base.powi(power as i32)) as u64);
    bytes.ok_or_else(|| Diagnostic::error(node.span, "expected a size such as \"10GB\""))
}
