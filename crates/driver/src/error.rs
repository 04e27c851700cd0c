//! Why a driver does not do what it is asked. No error's text holds a filled-in value.

use drover_model::alloc::event::TaskEventKind;
use drover_model::job::{Problem, interpolate};

/// A driver's own error.
type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a driver cannot prepare a task, or run a command in it.
#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    /// The task's `config` cannot be read or filled in.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The driver is off, or the node does not allow or cannot set up what the task asks for.
    #[error(transparent)]
    Setup(Cause),
    /// The task's program, or a command's, cannot be run.
    #[error(transparent)]
    Program(Cause),
    #[error("task {task:?} is not running")]
    NotRunning { task: String },
    #[error("no command was given")]
    NoCommand,
    #[error("the {driver} driver does not run commands inside its tasks")]
    ExecUnsupported { driver: &'static str },
}

impl DriverError {
    pub fn setup(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Setup(Box::new(cause))
    }

    pub fn program(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Program(Box::new(cause))
    }

    /// The event that tells a user why [`crate::Driver::prepare`] failed.
    pub fn to_event(&self) -> TaskEventKind {
        match self {
            Self::Program(_) => TaskEventKind::DriverFailed(self.to_string()),
            _ => TaskEventKind::SetupFailed(self.to_string()),
        }
    }
}

/// What is wrong with a task's `config`.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    Invalid(Vec<Problem>),
    #[error("{field}: {cause}")]
    Unfilled { field: String, cause: interpolate::Error },
}
