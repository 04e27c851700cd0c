//! The files that commands are given.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context as _, Result};
use drover_hcl::{Body, Diagnostic, Sources};

use crate::{Context, Reported};

/// The text of a file, or of standard input for `-`.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        if path == "-" { drover_hcl::read_text(io::stdin()) } else { File::open(path).and_then(drover_hcl::read_text) };
    text.with_context(|| format!("cannot read {}", path.display()))
}

/// What `read` makes of a file in HCL or JSON. Errors and warnings are shown on the way.
pub fn read_spec<T>(cx: &Context, path: &Path, read: impl FnOnce(&Body) -> Result<T, Diagnostic>) -> Result<T> {
    let mut sources = Sources::default();
    let file = sources.add(path.display().to_string(), read_text(path)?);
    let mut parsed = drover_hcl::read(&sources, file);
    let spec = if parsed.diagnostics.iter().any(Diagnostic::is_error) { None } else { Some(read(&parsed.body)) };
    let spec = spec.transpose().unwrap_or_else(|error| {
        parsed.diagnostics.push(error);
        None
    });
    cx.err.diagnostics(|colour| sources.render(&parsed.diagnostics, colour))?;
    Ok(spec.ok_or(Reported)?)
}
