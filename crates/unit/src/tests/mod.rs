//! Unit files as people write them, and what must come of them.

mod placement;
mod service;
mod text;

use crate::{UnitError, UnitFile};

fn read(name: &str, text: &str) -> Result<UnitFile, UnitError> {
    UnitFile::read(name.parse().unwrap(), text)
}
