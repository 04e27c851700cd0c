//! Jobs: their types, and the pure functions that read, check, compare and interpolate them.
//!
//! | Module | Holds |
//! |---|---|
//! | `spec` | One `#[spec]` type for each block of a job file |
//! | [`schema`] | The tables that `#[spec]` generates, which decoding and diffing walk |
//! | `decode`, `canonical` | JSON to a [`Job`], with defaults filled in and inherited blocks merged |
//! | `validate`, `problem`, `path` | A job's mistakes, each with the path and line of its field |
//! | `diff`, `digest`, `service_serials` | What an edit changes, and what survives it |
//! | `selector`, `target`, `glob` | Constraints and affinities as tests on a node's attributes |
//! | `task_path` | What a path in a job file means |
//! | [`interpolate`] | The `${...}` that a node fills in at run time |

mod canonical;
mod decode;
mod diff;
mod digest;
mod duration;
mod glob;
pub mod interpolate;
pub(crate) mod json_schema;
mod path;
mod problem;
pub mod schema;
mod selector;
mod service_serials;
mod spec;
mod target;
mod task_path;
mod validate;

pub use canonical::MAX_BLOCKS;
pub use decode::MAX_REPEATS;
pub use diff::{Annotation, Change, DiffKind, FieldDiff, GroupDiff, JobDiff, ObjectDiff, TaskDiff, change, diff};
pub use digest::WorkDigest;
pub use duration::{BadDuration, Nanos};
pub use glob::Glob;
pub use path::{FieldPath, SourceLine, SourceMap};
pub use problem::{Problem, Severity, closest};
pub use selector::{Comparison, Operand, Pattern, Rule, RuleError, Selector};
pub use service_serials::{NumberedService, ServiceSerials, registration_id, registration_prefix};
pub use spec::*;
pub use target::{NodeFacts, Target, UnknownFact};
pub use task_path::TaskPath;
pub use validate::{MAX_ALLOCS, MAX_PRIORITY, MAX_TASKS, admit, check_printed_name, unsupported, validate};
