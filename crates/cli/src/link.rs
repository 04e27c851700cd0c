//! What changes when the program is run through a link named `nomad`, so that scripts written for that go on working.

use std::ffi::OsString;
use std::path::Path;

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
pub enum Name {
    Drover,
    Nomad,
}

impl Name {
    pub fn of(arguments: &[OsString]) -> Self {
        let is_nomad = arguments.first().is_some_and(|program| Path::new(program).ends_with("nomad"));
        if is_nomad { Self::Nomad } else { Self::Drover }
    }

    pub fn translate(self, mut arguments: Vec<OsString>) -> Vec<OsString> {
        let Some(first) = arguments.get(1).filter(|_| self == Self::Nomad) else { return arguments };
        if first == "-version" || first == "--version" {
            arguments[1] = "version".into();
        } else if let Some((_, new)) = OLD_COMMANDS.iter().find(|(old, _)| first == old) {
            arguments.splice(1..2, new.map(OsString::from));
        }
        arguments
    }

    /// Scripts take Nomad's version from the first line.
    pub fn version(self) -> String {
        let own = concat!("drover ", env!("CARGO_PKG_VERSION"));
        match self {
            Self::Drover => own.into(),
            Self::Nomad => format!("Nomad v{NOMAD_VERSION}\nProvided by {own}"),
        }
    }
}
