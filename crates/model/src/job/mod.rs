//! Jobs: their types, and the pure functions that read, check, compare and fill them in.

mod canonical;
mod decode;
mod duration;
mod path;
mod problem;
pub mod schema;
mod spec;

pub use duration::{BadDuration, Nanos};
pub use path::{FieldPath, SourceLine, SourceMap};
pub use problem::{Problem, Severity};
pub use spec::*;
