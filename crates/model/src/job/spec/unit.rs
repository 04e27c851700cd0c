//! What a job keeps of the unit file that it was made from.

use std::fmt;

use drover_derive::spec;
use serde::{Deserialize, Serialize};

/// The driver of a plain service, which runs under systemd where there is one and natively elsewhere.
pub const UNIT: &str = "unit";
/// The driver of a unit that only systemd can run.
pub const SYSTEMD: &str = "systemd";

#[spec]
pub struct Unit {
    /// As they were submitted: fleet's clients hash what they get back.
    pub options: Vec<UnitOption>,
    #[spec(in_place)]
    pub state: UnitState,
    /// The first directive that only systemd can carry out.
    pub needs_systemd: Option<String>,
    /// Globs of the units that leave a node when this one comes to it.
    pub replaces: Vec<String>,
}

#[spec]
pub struct UnitOption {
    pub section: String,
    pub name: String,
    pub value: String,
}

/// How far a unit is meant to go, or has gone.
#[spec]
pub enum UnitState {
    /// Stored only.
    Inactive,
    /// On a node, and not started.
    Loaded,
    /// Its start was asked for, whatever came of that.
    Launched,
}

/// How a unit stands on its node, in systemd's words.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitStatus {
    /// The state that the node has acted on.
    pub state: UnitState,
    pub load: String,
    pub active: String,
    pub sub: String,
    /// Whether a start or stop has been asked for and has not ended.
    pub busy: bool,
    /// Why it failed, or was not started.
    pub trouble: Option<String>,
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
        self.trouble.iter().try_for_each(|trouble| write!(f, ": {}", trouble.trim_end_matches('.')))
    }
}
