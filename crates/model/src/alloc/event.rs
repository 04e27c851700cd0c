//! Task events: what happens to a task on its node.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::alloc::progress::StartBlocker;
use crate::input::MissingInputs;
use crate::job::UnitStatus;

/// How many of a task's latest events are kept.
pub const EVENTS_MAX: usize = 10;

/// One entry of a task's history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskEvent {
    pub at: Timestamp,
    #[serde(rename = "what")]
    pub kind: TaskEventKind,
}

/// What a task event says. Its `Display` is Nomad's `DisplayMessage`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum TaskEventKind {
    Received,
    /// The node cannot start the task yet.
    #[serde(rename = "Held")]
    StartBlocked(StartBlocker),
    /// These `${...}` name nothing that drover knows, and reach the task as they are written.
    LeftUntouched(Vec<String>),
    /// The task starts without the data of the previous allocation, for this reason.
    DataLeftBehind(String),
    /// The task's directories, user or `${...}` are at fault, so a restart would not help.
    SetupFailed(String),
    /// The task had started, and is now stopped as failed for this reason.
    Aborted(String),
    /// The driver could not start the task.
    DriverFailed(String),
    Started,
    Terminated(Exit),
    Restarting {
        delay: Duration,
    },
    /// The task has used up the restarts that its policy allows in this interval.
    NotRestarting {
        attempts: u32,
        interval: Duration,
    },
    /// The progress of the task's artifacts.
    Downloading(String),
    /// A message about the task's workload identities or Vault token.
    #[serde(rename = "CredentialNews")]
    CredentialMessage(String),
    /// The task's templates cannot be rendered without these.
    AwaitsInputs(MissingInputs),
    /// A message about the task's templates, such as why one keeps its last text.
    #[serde(rename = "TemplateNews")]
    TemplateMessage(String),
    /// The task is restarted because of this change to a template or a credential.
    RestartedFor(String),
    /// A user asked for a restart.
    RestartRequested,
    /// This check has reached the limit of its `check_restart`.
    Unhealthy {
        check: String,
    },
    /// A user sent the task a signal.
    Signalled {
        signal: String,
    },
    SiblingFailed {
        task: Arc<str>,
    },
    /// The group's task with `leader = true` has ended.
    LeaderEnded,
    MainTasksEnded,
    ShutdownDelay {
        delay: Duration,
    },
    Killing {
        signal: String,
        timeout: Duration,
    },
    Killed,
    /// The task's log cannot be written, for this reason.
    OutputDropped(String),
    /// A message from the driver, such as the progress of an image pull.
    #[serde(rename = "DriverNews")]
    DriverMessage(String),
    /// The new status of the systemd unit that the task runs.
    Unit(Box<UnitStatus>),
}

/// How a task's process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The kernel killed it for using more memory than its limit.
    OutOfMemory,
    /// No process was there to collect the exit status. This never counts as a success.
    Unknown,
}

impl Exit {
    pub fn is_success(self) -> bool {
        self == Self::Code(0)
    }

    /// Nomad's `ExitCode`. A signal gives 128 plus its number, as in a shell.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
            Self::OutOfMemory => Self::Signal(9).code(),
            Self::Unknown => -1,
        }
    }
}

impl TaskEventKind {
    /// Nomad's `Type` for the event.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Received => "Received",
            Self::StartBlocked(_) | Self::LeftUntouched(_) | Self::DataLeftBehind(_) => "Task Setup",
            Self::SetupFailed(_) => "Setup Failure",
            Self::DriverFailed(_) => "Driver Failure",
            Self::Downloading(_) => "Downloading Artifacts",
            Self::CredentialMessage(_) => "Credentials",
            Self::Started => "Started",
            Self::Terminated(_) => "Terminated",
            Self::Restarting { .. } => "Restarting",
            Self::NotRestarting { .. } => "Not Restarting",
            Self::AwaitsInputs(_) | Self::TemplateMessage(_) => "Template",
            Self::RestartRequested | Self::RestartedFor(_) | Self::Unhealthy { .. } => "Restart Signaled",
            Self::Signalled { .. } => "Signaling",
            Self::SiblingFailed { .. } => "Sibling Task Failed",
            Self::LeaderEnded => "Leader Task Dead",
            Self::MainTasksEnded => "Main Tasks Dead",
            Self::ShutdownDelay { .. } => "Waiting for shutdown delay",
            Self::Killing { .. } | Self::Aborted(_) => "Killing",
            Self::Killed => "Killed",
            Self::Unit(_) => "Unit",
            Self::OutputDropped(_) | Self::DriverMessage(_) => "Driver",
        }
    }

    /// Nomad's `FailsTask`.
    pub fn fails_task(&self) -> bool {
        matches!(self, Self::SetupFailed(_) | Self::Aborted(_) | Self::NotRestarting { .. })
    }
}

impl fmt::Display for TaskEventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Received => f.write_str("The node received the task"),
            Self::StartBlocked(blocker) => write!(f, "It waits: {blocker}"),
            Self::LeftUntouched(names) => write!(f, "Left for the task itself to expand: {}", names.join(", ")),
            Self::SetupFailed(reason) | Self::DriverFailed(reason) => write!(f, "It could not start: {reason}"),
            Self::DataLeftBehind(reason) => write!(f, "It starts with an empty disk: {reason}"),
            Self::Aborted(reason) => write!(f, "It is stopped as failed: {reason}"),
            Self::Started => f.write_str("The task started"),
            Self::Terminated(exit) => write!(f, "The task {exit}"),
            Self::Restarting { delay } if delay.is_zero() => f.write_str("It restarts now"),
            Self::Restarting { delay } => write!(f, "It restarts in {}", ShortDuration(*delay)),
            Self::NotRestarting { attempts: 0, .. } => f.write_str("Its restart policy allows no restarts"),
            Self::NotRestarting { attempts, interval } => {
                write!(f, "It has used the restarts that its policy allows: {attempts} in {}", ShortDuration(*interval))
            }
            Self::AwaitsInputs(missing) => write!(f, "It waits for its inputs: {missing}"),
            Self::TemplateMessage(message) | Self::Downloading(message) | Self::CredentialMessage(message) => {
                f.write_str(message)
            }
            Self::RestartedFor(change) => write!(f, "It is restarted because {change}"),
            Self::RestartRequested => f.write_str("A user asked for a restart"),
            Self::Unhealthy { check } => write!(f, "It is unhealthy: check `{check}` keeps failing"),
            Self::Signalled { signal } => write!(f, "A user sent it {signal}"),
            Self::SiblingFailed { task } => write!(f, "Task {task:?} of its group failed"),
            Self::LeaderEnded => f.write_str("The leader of its group has ended"),
            Self::MainTasksEnded => f.write_str("The main tasks of its group have ended"),
            Self::ShutdownDelay { delay } => {
                write!(f, "It is stopped after a shutdown delay of {}", ShortDuration(*delay))
            }
            Self::Killing { signal, timeout } => write!(f, "Sent {signal}; it has {} to exit", ShortDuration(*timeout)),
            Self::Killed => f.write_str("The task was stopped"),
            Self::Unit(status) => write!(f, "The unit is {status}"),
            Self::DriverMessage(message) => f.write_str(message),
            Self::OutputDropped(reason) => write!(f, "Its output is being dropped: {reason}"),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was ended by signal {signal}"),
            Self::OutOfMemory => f.write_str("ran out of memory and was killed (OOM)"),
            Self::Unknown => f.write_str("ended with an unknown exit status"),
        }
    }
}

/// A duration in its largest whole unit, or in seconds to the millisecond.
struct ShortDuration(Duration);

impl fmt::Display for ShortDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_millis() {
            ms if ms > 0 && ms % 3_600_000 == 0 => write!(f, "{}h", ms / 3_600_000),
            ms if ms > 0 && ms % 60_000 == 0 => write!(f, "{}m", ms / 60_000),
            ms => write!(f, "{}s", ms as f64 / 1000.0),
        }
    }
}
