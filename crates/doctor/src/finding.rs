//! The result of one check.

use std::fmt::Display;

use serde::Serialize;

/// How bad a finding is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Something that only some jobs need is missing, or something could not be checked.
    Note,
    Warning,
    Fault,
}

/// What a check has found, and what to do about it.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub found: String,
    pub remedy: Option<String>,
}

/// The name of a check. Its methods require a remedy for every finding but a good one.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, found: impl Display) -> Finding {
        Finding { check: self.0, level: Level::Ok, found: found.to_string(), remedy: None }
    }

    pub fn note(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Note, remedy: Some(remedy.to_string()), ..self.ok(found) }
    }

    pub fn warning(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Warning, ..self.note(found, remedy) }
    }

    pub fn fault(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Fault, ..self.note(found, remedy) }
    }
}
