//! `dispatch_payload`: writes what a dispatch brought to a file in the task's `local` directory.

use std::io;

use drover_fs::blocking;
use drover_model::job::Task;

use crate::allocation::Allocation;
use crate::hook::{TaskContext, TaskHook};

pub(crate) struct PayloadHook;

#[derive(Debug, thiserror::Error)]
#[error("cannot write its payload to {path}: {cause}")]
pub(crate) struct PayloadError {
    path: String,
    cause: io::Error,
}

impl TaskHook for PayloadHook {
    type State = ();
    type Error = PayloadError;

    fn applies(&self, _: &Allocation, task: &Task) -> bool {
        task.dispatch_payload.is_some()
    }

    /// A dispatch without a payload leaves no file.
    async fn start(&self, TaskContext { env, options, .. }: &TaskContext) -> Result<(), PayloadError> {
        let origin = env.alloc.placement.origin.clone().filter(|origin| !origin.payload.is_empty());
        let Some((origin, block)) = origin.zip(env.task.dispatch_payload.as_ref()) else { return Ok(()) };
        if options.is_running {
            return Ok(());
        }
        let path = block.path();
        let file = env.file(&path).map_err(io::Error::other);
        let access = env.file_access(0o644);
        blocking(move || file?.write(&origin.payload, access)).await.map_err(|cause| PayloadError { path, cause })
    }
}
