//! Fetches the images of an allocation that the scheduler means to place here.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_driver::{FsIsolation, PrefetchError};
use drover_fs::blocking;
use drover_hooks::{AllocRef, Allocation, TaskRef};
use drover_protocol::call::{CallError, Output, Reply};
use drover_protocol::session::Assignment;
use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::CallConfig;
use super::reply::{CallResult, Replies};

const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// `assignment` is that of the allocation which is to be replaced, with the version of its replacement.
pub(super) async fn run(config: &CallConfig, assignment: Assignment, replies: &mut Replies) -> CallResult {
    let replaced = config.manager.find(assignment.id).await.ok().map(|handle| handle.alloc());
    let alloc = Allocation::from_assignment(assignment).map(Arc::new);
    let alloc = alloc.ok_or_else(|| CallError::Invalid("the job has no such group".into()))?;
    let alloc = match &replaced {
        Some(replaced) => replaced.updated(alloc),
        None => AllocRef::new(alloc, config.env.clone()),
    };
    let has_image =
        |task: &TaskRef| task.spec().is_some_and(|spec| spec.capabilities().fs_isolation == FsIsolation::Image);
    let mut fetching = try_join_all(alloc.tasks().filter(has_image).map(|task| fetch(task, replaced.as_ref())));
    loop {
        match timeout(KEEP_ALIVE, &mut fetching).await {
            Ok(Ok(_)) => return Ok(Reply::Done),
            Ok(Err(PrefetchError::Refused(reason))) => return Err(CallError::Forbidden(reason).into()),
            Ok(Err(PrefetchError::Failed(reason))) => return Err(CallError::Failed(reason).into()),
            Err(_) => replies.send(&Reply::Output(Output::Stdout, Bytes::new())).await?,
        }
    }
}

async fn fetch(task: TaskRef, replaced: Option<&AllocRef>) -> Result<(), PrefetchError> {
    // If the allocation that is replaced runs here and reads the same inputs, it has the task's credentials.
    let has_inputs = replaced.is_some_and(|replaced| renders_alike(replaced, &task));
    let prepared = blocking(move || {
        let env = if has_inputs { task.env() } else { task.env_without_templates() };
        task.driver().ok().zip(env.and_then(|env| env.prefetch_request(has_inputs)).ok())
    });
    match prepared.await {
        Some((driver, request)) => driver.prefetch(request).await,
        // The task's start reports what is wrong with its environment.
        None => Ok(()),
    }
}

/// Whether the new version of a task has the old one's templates and secrets, and the variables that those can read.
fn renders_alike(replaced: &AllocRef, task: &TaskRef) -> bool {
    let Some((old, new)) = replaced.group().task(&task.name).zip(task.spec()) else { return false };
    (&old.templates, &old.secrets, &old.env, &old.meta) == (&new.templates, &new.secrets, &new.env, &new.meta)
        && replaced.group().meta == task.alloc.group().meta
        && replaced.job.meta == task.alloc.job.meta
}
