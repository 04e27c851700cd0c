//! What a job keeps of the unit file that it was made from.

use std::fmt;

use drover_derive::spec;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The driver of a plain service, which runs under systemd where there is one and natively elsewhere.
pub const UNIT: &str = "unit";
/// The driver of a unit that only systemd can run.
pub const SYSTEMD: &str = "systemd";

/// The fleet unit behind a job.
#[spec]
pub struct Unit {
    /// The options exactly as they were submitted, because fleet's clients hash what they get back.
    pub options: Vec<UnitOption>,
    #[spec(in_place)]
    pub state: UnitState,
    /// The first directive that only systemd can carry out.
    pub needs_systemd: Option<String>,
    /// Globs of the units that leave a node when this one is placed on it: fleet's `Replaces`.
    pub replaces: Vec<String>,
}

/// One `Name=value` line of a unit file.
#[spec]
pub struct UnitOption {
    pub section: String,
    pub name: String,
    pub value: String,
}

/// fleet's state of a unit, desired or current.
#[spec]
pub enum UnitState {
    /// Stored only.
    Inactive,
    /// On a node, and not started.
    Loaded,
    /// A start was requested, whether or not it succeeded.
    Launched,
}

/// The status of a unit on its node. `load`, `active` and `sub` are systemd's three states.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UnitStatus {
    /// The state that the node has acted on.
    pub state: UnitState,
    pub load: String,
    pub active: String,
    pub sub: String,
    /// Whether a start or stop is in progress.
    pub busy: bool,
    /// Why the unit failed, or was not started.
    #[serde(rename = "trouble")]
    pub failure: Option<String>,
    pub under_systemd: bool,
}

impl UnitStatus {
    pub fn is_active(&self) -> bool {
        matches!(self.active.as_str(), "active" | "reloading")
    }
}

impl fmt::Display for UnitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, and {} ({})", self.state, self.active, self.sub)?;
        match &self.failure {
            Some(reason) => write!(f, ": {}", reason.trim_end_matches('.')),
            None => Ok(()),
        }
    }
}
