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
    let old = replaced.and_then(|replaced| replaced.group().task(&task.name));
    let has_inputs =
        old.zip(task.spec()).is_some_and(|(old, new)| old.templates == new.templates && old.secrets == new.secrets);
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
