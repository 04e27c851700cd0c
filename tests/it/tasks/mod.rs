//! A task's life on its node, whatever its driver.

mod environment;
mod inspection;
mod lifecycle;
mod recovery;
mod redaction;
mod stats;
