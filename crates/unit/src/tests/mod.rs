//! Unit files as people write them, and what must come of them.

mod placement;
mod service;
mod text;

use crate::{Mistake, UnitFile};

fn read(name: &str, text: &str) -> Result<UnitFile, Mistake> {
    UnitFile::read(name.parse().unwrap(), text)
}
