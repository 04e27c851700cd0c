//! Functions on paths, and on the files that the caller lets a job file see.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use globset::GlobBuilder;

use super::{Body, Call, Function, builtin};
use crate::eval::budget::{Failure, Result};
use crate::{Diagnostic, FILE_BYTES_MAX, Node, Value};

const GLOB_BYTES_MAX: usize = 1024;

/// The file system, as a job file sees it. The implementor decides what a relative path is relative to.
pub trait Files {
    /// At most the first `max_bytes` of a file.
    fn read(&self, path: &str, max_bytes: usize) -> io::Result<Vec<u8>>;
    /// False if nothing is there, and an error if something other than a file is.
    fn is_file(&self, path: &str) -> io::Result<bool>;
    /// The files at most `depth` levels below a directory, relative to it.
    fn list(&self, dir: &str, depth: usize) -> io::Result<Vec<String>>;
    /// `path` made absolute.
    fn absolute(&self, path: &str) -> io::Result<String>;
    /// The user's home directory.
    fn home(&self) -> Option<String>;
}

pub(super) const ALL: &[Function] = &[
    builtin("abspath", 1..=1, |call| with_path(call, |files, path| files.absolute(path)).map(|path| clean(&path))),
    builtin("basename", 1..=1, |call| call.map_text(basename)),
    builtin("dirname", 1..=1, |call| call.text(0).map(|path| clean(&path[..path.rfind('/').map_or(0, |at| at + 1)]))),
    builtin("file", 1..=1, |call| call.utf8(read(call)?)),
    builtin("filebase64", 1..=1, |call| Ok(Value::string(BASE64_STANDARD.encode(read(call)?)))),
    builtin("fileexists", 1..=1, |call| with_path(call, |files, path| files.is_file(path)).map(Value::Bool)),
    builtin("pathexpand", 1..=1, |call| expanded_path(call).map(Value::string)),
    Function { name: "fileset", arity: 2..=2, body: Body::Set(fileset) },
];

/// The caller's files. Having none is fatal: if `try` could hide that, a job would quietly mean one thing on a
/// server and another on its author's machine.
fn files<'a>(call: &Call<'a>) -> Result<&'a dyn Files> {
    call.files.ok_or_else(|| {
        let diagnostic = Diagnostic::error(
            call.span,
            format!("`{}` cannot be used here, where no file may be read", call.name.text),
        );
        Failure::Fatal(diagnostic.help("it works in a job file that is given to the command line"))
    })
}

fn expanded_path(call: &Call<'_>) -> Result<String> {
    let path = call.text(0)?;
    match path.strip_prefix('~') {
        None => Ok(path),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            Ok(files(call)?.home().ok_or_else(|| call.fail("knows of no home folder"))? + rest)
        }
        Some(_) => Err(call.fail("cannot expand another user's home folder")),
    }
}

fn with_path<T>(call: &Call<'_>, action: impl FnOnce(&dyn Files, &str) -> io::Result<T>) -> Result<T> {
    let path = expanded_path(call)?;
    action(files(call)?, &path).map_err(|error| call.fail(format_args!("cannot read {path}: {error}")))
}

fn read(call: &Call<'_>) -> Result<Vec<u8>> {
    let bytes = with_path(call, |files, path| files.read(path, FILE_BYTES_MAX + 1))?;
    call.spend(bytes.len(), 1)?;
    if bytes.len() > FILE_BYTES_MAX {
        return Err(call.fail(format_args!("reads files of at most {} MiB", FILE_BYTES_MAX >> 20)));
    }
    Ok(bytes)
}

fn fileset(call: &Call<'_>) -> Result<Vec<Node>> {
    let pattern = call.text(1)?;
    let pattern = pattern.trim_start_matches("./");
    let depth = if pattern.contains("**") { usize::MAX } else { pattern.matches('/').count() + 1 };
    let paths = with_path(call, |files, dir| files.list(dir, depth))?;
    if pattern.len() > GLOB_BYTES_MAX {
        return Err(call.fail(format_args!("takes a pattern of at most {GLOB_BYTES_MAX} bytes")));
    }
    let glob = GlobBuilder::new(pattern).literal_separator(true).build().and_then(|glob| globset::GlobSet::new([glob]));
    let glob = glob.map_err(|error| call.fail(format_args!("has a bad pattern: {}", error.kind())))?;
    Ok(paths.into_iter().filter(|path| glob.is_match(path)).map(|path| Value::string(path).at(call.span)).collect())
}

fn basename(path: &str) -> String {
    let nameless = if path.is_empty() { "." } else { "/" };
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(nameless).to_owned()
}

/// The shortest spelling of a path, found without looking at the disk.
fn clean(path: &str) -> Value {
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|&last| last != "..") || !root.is_empty() => {
                parts.pop();
            }
            _ => parts.push(part),
        }
    }
    Value::string(if parts.is_empty() && root.is_empty() {
        ".".to_owned()
    } else {
        format!("{root}{}", parts.join("/"))
    })
}
