//! `drover fmt`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Args;
use drover_hcl::Sources;
use tempfile::NamedTempFile;

use super::flags::Switch;
use super::output::WriteError;
use super::{Context, Outcome, Reported, read_text};

#[derive(Args)]
pub struct Fmt {
    /// Files, folders of .hcl and .nomad files, or - for standard input
    #[arg(default_value = ".")]
    paths: Vec<PathBuf>,
    /// Change nothing, and exit 1 if a file is not laid out
    #[arg(long)]
    check: bool,
    /// Name the files that are not laid out [default: true]
    #[arg(long, switch())]
    list: Option<bool>,
    /// Replace the files; with neither this nor -list, print them [default: true]
    #[arg(long, switch())]
    write: Option<bool>,
    /// Look in the folders within a folder too
    #[arg(long)]
    recursive: bool,
}

impl Fmt {
    /// A file that cannot be formatted does not keep the others from it.
    pub fn run(self, cx: &Context) -> Outcome {
        let mut files = Vec::new();
        for path in &self.paths {
            self.gather(path, &mut files)?;
        }
        let mut passes = true;
        for file in files {
            passes &= match self.format(cx, &file) {
                Ok(differs) => !(differs && self.check),
                Err(error) if error.is::<WriteError>() => return Err(error),
                Err(error) if error.is::<Reported>() => false,
                Err(error) => cx.err.error(format_args!("{error:#}")).map(|()| false)?,
            };
        }
        Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Within a folder, what is hidden is passed over, and so are links to other folders.
    fn gather(&self, path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
        if path == "-" || !path.is_dir() {
            files.push(path.to_owned());
            return Ok(());
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut entries: Vec<PathBuf> = entries.with_context(|| format!("cannot list {}", path.display()))?;
        entries.retain(|entry| !entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
        entries.sort();
        for entry in entries {
            if entry.is_file() && entry.extension().is_some_and(|kind| kind == "hcl" || kind == "nomad") {
                files.push(entry.strip_prefix(".").unwrap_or(&entry).to_owned());
            } else if self.recursive && entry.is_dir() && !entry.is_symlink() {
                self.gather(&entry, files)?;
            }
        }
        Ok(())
    }

    /// Whether the file was not laid out.
    fn format(&self, cx: &Context, path: &Path) -> Result<bool> {
        let (text, is_stdin, mut sources) = (read_text(path)?, path == "-", Sources::default());
        let name = if is_stdin { "stdin".to_owned() } else { path.display().to_string() };
        let laid_out = match drover_hcl::format(&mut sources, &name, &text) {
            Ok(laid_out) => laid_out,
            Err(mistakes) => {
                cx.err.diagnostics(|colour| sources.render(&mistakes, colour))?;
                return Err(Reported.into());
            }
        };
        let differs = laid_out != text;
        let (lists, writes) = (self.list != Some(false), self.write != Some(false) && !self.check);
        if is_stdin || !(lists || writes) {
            cx.out.bytes(laid_out.as_bytes())?;
        } else if differs {
            if writes {
                replace(path, &laid_out).with_context(|| format!("cannot write {name}"))?;
            }
            if lists {
                cx.out.line(name)?;
            }
        }
        Ok(differs)
    }
}

/// A full disk leaves the old text. Symbolic links, the mode, and the owner if we may give it away, all stay.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize()?;
    let old = File::options().write(true).open(&path)?.metadata()?;
    if !old.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    draft.write_all(text.as_bytes())?;
    let _ = fchown(&draft, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&draft, None, Some(old.gid())));
    draft.as_file().set_permissions(old.permissions())?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    Ok(())
}
