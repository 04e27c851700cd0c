//! Finds the files and the facts about the machine, and merges everything in order.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use drover_hcl::{Colour, Diagnostic, FileId, Sources, read_text};

use crate::address::Host;
use crate::agent::SettingsBuilder;
use crate::section::{Report, Section};
use crate::{Flag, Settings};

/// Where the settings come from. Each source overrides those before it: `dev`, `texts`, `paths`, `flags`.
#[derive(Debug, Default)]
pub struct Request {
    pub dev: bool,
    /// Names and contents of settings that are in no file.
    pub texts: Vec<(String, String)>,
    /// Files, and directories of `.hcl` and `.json` files.
    pub paths: Vec<PathBuf>,
    pub flags: Vec<(&'static Flag, Vec<String>)>,
}

/// Why the settings cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the settings in {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot list this machine's addresses")]
    Addresses(#[source] io::Error),
    #[error("{}", sources.render(diagnostics, Colour::Plain))]
    Invalid { sources: Sources, diagnostics: Vec<Diagnostic> },
}

/// Reads and merges the settings for this machine.
pub fn load(request: &Request) -> Result<Settings, Error> {
    let interfaces = if_addrs::get_if_addrs().map_err(Error::Addresses)?;
    let host = Host {
        name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        addresses: interfaces.into_iter().map(|interface| (interface.name, interface.addr.ip())).collect(),
    };
    load_on(request, &host)
}

pub(crate) fn load_on(request: &Request, host: &Host) -> Result<Settings, Error> {
    let mut sources = Sources::default();
    let mut files: Vec<FileId> = request.texts.iter().map(|(name, text)| sources.add(name, text)).collect();
    for path in &request.paths {
        for path in files_at(path).map_err(|source| Error::Read { path: path.clone(), source })? {
            let text = File::open(&path).and_then(read_text);
            let text = text.map_err(|source| Error::Read { path: path.clone(), source })?;
            files.push(sources.add(path.display().to_string(), text));
        }
    }
    for (flag, values) in &request.flags {
        files.push(sources.add(format!("-{}", flag.name), flag.as_file(values)));
    }
    merge(&sources, &files, request.dev, host).map_err(|diagnostics| Error::Invalid { sources, diagnostics })
}

fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let is_emacs_lock = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".#"));
        let is_settings = path.extension().is_some_and(|extension| extension == "hcl" || extension == "json");
        is_settings && !is_emacs_lock && !path.is_dir()
    });
    paths.sort();
    Ok(paths)
}

fn merge(sources: &Sources, files: &[FileId], dev: bool, host: &Host) -> Result<Settings, Vec<Diagnostic>> {
    let mut builder = SettingsBuilder::new(dev);
    let mut report = Report::default();
    for &file in files {
        let parsed = drover_hcl::read(sources, file);
        report.diagnostics.extend(parsed.diagnostics.into_iter().filter(Diagnostic::is_error));
        Section::read(String::new(), parsed.body, &mut report, |section| builder.read(section, host));
    }
    if !report.diagnostics.is_empty() {
        report.diagnostics.sort_by_key(|diagnostic| diagnostic.span);
        return Err(report.diagnostics);
    }
    builder.finish(host, report.ignored.into_iter().collect()).map_err(|diagnostic| vec![diagnostic])
}
