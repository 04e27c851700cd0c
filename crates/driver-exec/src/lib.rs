//! The drivers that run a task as a process of the supervisor.
//!
//! | Module | Holds |
//! |---|---|
//! | `raw_exec` | [`RawExecDriver`]: a process with no isolation |
//! | `exec` | [`ExecDriver`], for `exec` and `java`: a process in a sandbox |
//! | `sandbox` | What such a task sees of its node |
//! | `probe` | The trial start that shows whether the node can isolate tasks |
//! | `java` | Finding the node's Java |

mod exec;
mod java;
mod probe;
mod raw_exec;
mod sandbox;

pub use exec::{ExecDriver, ExecSettings};
pub use raw_exec::RawExecDriver;
