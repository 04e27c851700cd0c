//! What changes when the program is run through a link named `nomad` or `fleetctl`, so that scripts go on working.

use std::ffi::OsString;
use std::path::Path;

use drover_terminal::FactsLayout;

/// The release of Nomad whose files, commands and API drover has.
const NOMAD_VERSION: &str = "1.11.3";

/// Spellings from before Nomad's commands had groups.
const OLD_COMMANDS: [(&str, [&str; 2]); 7] = [
    ("alloc-status", ["alloc", "status"]),
    ("eval-status", ["eval", "status"]),
    ("node-drain", ["node", "drain"]),
    ("node-status", ["node", "status"]),
    ("server-force-leave", ["server", "force-leave"]),
    ("server-join", ["server", "join"]),
    ("server-members", ["server", "members"]),
];

/// The name by which the program was called.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProgramName {
    Drover,
    Nomad,
    Fleetctl,
}

impl ProgramName {
    pub(crate) fn of(arguments: &[OsString]) -> Self {
        let file = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str()).unwrap_or_default();
        match file.strip_suffix(std::env::consts::EXE_SUFFIX).unwrap_or(file) {
            "nomad" => Self::Nomad,
            "fleetctl" => Self::Fleetctl,
            _ => Self::Drover,
        }
    }

    /// The arguments as they would be given to `drover`.
    pub(crate) fn translate(self, mut arguments: Vec<OsString>) -> Vec<OsString> {
        match (self, arguments.get(1)) {
            (Self::Fleetctl, _) => {
                arguments.splice(..1, ["drover".into(), "fleet".into()]);
            }
            (Self::Nomad, Some(first)) if first == "-version" || first == "--version" => {
                arguments[1] = "version".into()
            }
            (Self::Nomad, Some(first)) => {
                if let Some((_, new)) = OLD_COMMANDS.iter().find(|(old, _)| first == old) {
                    arguments.splice(1..2, new.map(OsString::from));
                }
            }
            (Self::Nomad, None) | (Self::Drover, _) => {}
        }
        arguments
    }

    pub(crate) fn facts_layout(self) -> FactsLayout {
        if self == Self::Nomad { FactsLayout::Nomad } else { FactsLayout::Columns }
    }

    /// Scripts take Nomad's version from the first line.
    pub(crate) fn version(self) -> String {
        let own = concat!("drover ", env!("CARGO_PKG_VERSION"));
        if self == Self::Nomad { format!("Nomad v{NOMAD_VERSION}\nProvided by {own}") } else { own.into() }
    }
}
