//! Unit files on this machine, and `fleet verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use clap::Args;
use drover_client::Client;
use drover_command::{Context, DONE, Outcome, Reported, read_text};
use drover_hcl::ForeignFormat;
use drover_model::job::UnitState;
use drover_unit::{UnitError, UnitFile, UnitName};
use drover_wire::fleet::{UnitOption, UnitRequest, UnitSource};

/// A checked unit, and the name of the file that it came from.
pub struct LocalUnit {
    pub unit: UnitFile,
    pub(crate) origin: String,
}

impl LocalUnit {
    pub(crate) fn new(name: &UnitName, origin: String, text: &str) -> Result<Self> {
        let unit = UnitFile::read(name.clone(), text).map_err(|UnitError { line, message }| {
            let line = line.map(|line| format!(":{line}")).unwrap_or_default();
            in_another_language(&origin, text).unwrap_or_else(|| anyhow!("{origin}{line}: {message}"))
        })?;
        Ok(Self { unit, origin })
    }

    /// Reads the unit `name` from the file called `file` that lies where `argument` points, if there is one.
    pub(crate) fn beside(argument: &str, file: &UnitName, name: &UnitName) -> Result<Option<Self>> {
        let path = Path::new(argument).with_file_name(file.as_str());
        path.exists().then(|| Self::new(name, path.display().to_string(), &read_text(&path)?)).transpose()
    }

    /// From the unit's own file, or else its template's.
    pub(crate) fn find(argument: &str) -> Result<Option<Self>> {
        let name = UnitName::from_argument(argument)?;
        match (Self::beside(argument, &name, &name)?, name.template()) {
            (None, None) if [".yml", ".yaml"].iter().any(|ending| argument.ends_with(ending)) => {
                let text = read_text(Path::new(argument)).unwrap_or_default();
                in_another_language(argument, &text).map_or(Ok(None), Err)
            }
            (None, Some(template)) => Self::beside(argument, &template, &name),
            (own, _) => Ok(own),
        }
    }

    /// Reads the unit at `path`, or an instance of the template beside it.
    pub fn read(path: &Path) -> Result<Self> {
        Self::find(&path.to_string_lossy())?.with_context(|| format!("there is no file {}", path.display()))
    }

    /// Stores the unit in the cluster, with `state` as its desired state.
    pub fn store(&self, client: &Client, state: UnitState) -> Result<()> {
        let options = self.unit.options.iter().cloned();
        let request = UnitRequest {
            name: None,
            desired_state: Some(state.to_string()),
            options: options
                .map(|option| UnitOption { section: option.section, name: option.name, value: option.value })
                .collect(),
            file: Some(UnitSource { name: self.origin.clone(), text: self.unit.text().to_owned() }),
        };
        client.fleet().put_unit(self.unit.name.as_str(), &request).send()?;
        Ok(())
    }
}

fn in_another_language(origin: &str, text: &str) -> Option<anyhow::Error> {
    let foreign = ForeignFormat::of_text(text).filter(|&foreign| foreign != ForeignFormat::Unit)?;
    Some(anyhow!("{origin} looks like {foreign}, and not like a unit, which has a section such as [Service]"))
}

#[derive(Args)]
pub(crate) struct Verify {
    /// Unit files, or instances of the templates beside them
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

impl Verify {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let mut all_valid = true;
        for path in &self.files {
            match LocalUnit::read(path) {
                Ok(LocalUnit { unit, .. }) => {
                    let needs = unit.needs_systemd().map(|what| format!(" It needs systemd, for {what}"));
                    let hash = drover_unit::hash(&unit.options);
                    cx.out.line(format_args!("{} is valid ({hash:.7}).{}", unit.name, needs.unwrap_or_default()))?;
                }
                Err(error) => {
                    all_valid = false;
                    cx.err.error(format_args!("{error:#}"))?;
                }
            }
        }
        if all_valid { DONE } else { Err(Reported.into()) }
    }
}
