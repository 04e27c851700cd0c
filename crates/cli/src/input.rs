//! The files that commands are given.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result};
use drover_hcl::{Body, Diagnostic, Sources};

use super::{Context, Reported};

/// The text of a file, or of standard input for `-`.
pub fn read_text(path: &Path) -> Result<String> {
    let text = match path == "-" {
        true => drover_hcl::read_text(std::io::stdin()),
        false => File::open(path).and_then(drover_hcl::read_text),
    };
    text.with_context(|| format!("cannot read {}", path.display()))
}

/// What `read` makes of a file in HCL or JSON. Mistakes and warnings are shown on the way.
pub fn read_spec<T>(cx: &Context, path: &Path, read: impl FnOnce(&Body) -> Result<T, Diagnostic>) -> Result<T> {
    let mut sources = Sources::default();
    let file = sources.add(path.display().to_string(), read_text(path)?);
    let mut parsed = drover_hcl::read(&sources, file);
    let spec = match parsed.diagnostics.iter().any(Diagnostic::is_error) {
        true => None,
        false => read(&parsed.body).map_err(|mistake| parsed.diagnostics.push(mistake)).ok(),
    };
    cx.err.diagnostics(|colour| sources.render(&parsed.diagnostics, colour))?;
    Ok(spec.ok_or(Reported)?)
}
