//! `drover fmt`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Args;
use drover_command::files::AtomicFile;
use drover_command::{Context, Outcome, Reported, Switch, read_text};
use drover_hcl::Sources;
use drover_terminal::WriteError;

#[derive(Args)]
pub(crate) struct Fmt {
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
    pub(crate) fn run(self, cx: &Context) -> Outcome {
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
                Err(error) => {
                    cx.err.error(format_args!("{error:#}"))?;
                    false
                }
            };
        }
        Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Within a directory, skips hidden files and links to other directories.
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
            let is_hcl = entry.extension().is_some_and(|kind| kind == "hcl" || kind == "nomad");
            if is_hcl && entry.is_file() {
                files.push(entry.strip_prefix(".").unwrap_or(&entry).to_owned());
            } else if self.recursive && entry.is_dir() && !entry.is_symlink() {
                self.gather(&entry, files)?;
            }
        }
        Ok(())
    }

    /// Returns whether the file differed from its formatted text.
    fn format(&self, cx: &Context, path: &Path) -> Result<bool> {
        let text = read_text(path)?;
        let is_stdin = path == "-";
        let mut sources = Sources::default();
        let name = if is_stdin { "stdin".to_owned() } else { path.display().to_string() };
        let formatted = match drover_hcl::format(&mut sources, &name, &text) {
            Ok(formatted) => formatted,
            Err(errors) => {
                cx.err.diagnostics(|colour| sources.render(&errors, colour))?;
                return Err(Reported.into());
            }
        };
        let differs = formatted != text;
        let lists = self.list != Some(false);
        let writes = self.write != Some(false) && !self.check;
        let prints = !lists && !writes;
        if is_stdin || prints {
            cx.out.bytes(formatted.as_bytes())?;
        } else if differs {
            if writes {
                replace(path, &formatted).with_context(|| format!("cannot write {name}"))?;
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
    let mut draft = AtomicFile::create(&path)?;
    let file = draft.file();
    file.write_all(text.as_bytes())?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _ = fchown(&*file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&*file, None, Some(old.gid())));
    }
    file.set_permissions(old.permissions())?;
    draft.commit()
}
