//! Takes a task from its allocation's hooks to its driver's start.

use std::time::Duration;

use drover_driver::{DriverError, StartFuture, TaskEnd, TaskStatus};
use drover_fs::blocking;
use drover_hooks::{EnvError, Hooks, TaskRef};
use drover_model::alloc::event::TaskEventKind;
use futures_util::future;

use crate::services::{self, ServiceError};

/// How many names that were left untouched one event lists, and how long each may be.
const NAMES_MAX: usize = 20;
const NAME_CHARS_MAX: usize = 60;

/// An attempt that starts when `start` is polled, and the events that come before that.
pub(super) struct PreparedStart {
    pub events: Vec<TaskEventKind>,
    pub start: StartFuture,
}

/// Why no attempt of a task can start.
#[derive(Debug, thiserror::Error)]
enum SetupError {
    #[error(transparent)]
    Env(#[from] EnvError),
    #[error(transparent)]
    Service(#[from] ServiceError),
    #[error(transparent)]
    Driver(#[from] DriverError),
}

impl SetupError {
    fn to_event(&self) -> TaskEventKind {
        match self {
            Self::Driver(error) => error.to_event(),
            _ => TaskEventKind::SetupFailed(self.to_string()),
        }
    }
}

/// A failure gives a start that ends at once. If an allocation hook has failed here, the `restart` policy applies. Any
/// other failure fails the task.
pub(super) async fn prepare(hooks: Hooks, task: TaskRef, attempt: u64, kill_timeout: Duration) -> PreparedStart {
    let alloc = task.alloc.clone();
    let failed = |end| PreparedStart {
        events: Vec::new(),
        start: Box::pin(future::ready(TaskStatus::failed(attempt, alloc.now(), end))),
    };
    let mut events = match hooks.start_alloc(&alloc).await {
        Ok(events) => events,
        Err(error) => return failed(TaskEnd::NotStarted(error.to_string())),
    };
    match blocking(move || prepare_driver(&task, attempt, kill_timeout)).await {
        Ok((start, untouched)) => {
            if attempt == 1 && !untouched.is_empty() {
                events.push(TaskEventKind::LeftUntouched(untouched));
            }
            PreparedStart { events, start }
        }
        Err(error) => failed(TaskEnd::Unrecoverable(error.to_event())),
    }
}

/// Also returns the names in `${...}` that drover does not know, and so has left untouched.
fn prepare_driver(
    task: &TaskRef,
    attempt: u64,
    kill_timeout: Duration,
) -> Result<(StartFuture, Vec<String>), SetupError> {
    let driver = task.driver()?;
    services::validate(task)?;
    let env = task.env()?;
    let mut scope = env.scope().map_err(EnvError::from)?;
    let mut config = env.task_config(&mut scope)?;
    config.kill_timeout = kill_timeout;
    env.make_dirs()?;
    let start = driver.prepare(&config, attempt)?;
    let untouched = scope.unknown().iter().take(NAMES_MAX).map(|name| name.chars().take(NAME_CHARS_MAX).collect());
    Ok((start, untouched.collect()))
}
