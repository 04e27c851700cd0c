//! Contains a panic in the scheduler, and names the job that it was working on.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use drover_model::JobKey;

/// A panic in the scheduler, which is always a bug in drover.
#[derive(Debug, thiserror::Error)]
#[error("it panicked: {message}")]
pub struct SchedulerPanic {
    /// The job that was being worked on, if the work was for one job.
    pub job: Option<JobKey>,
    message: String,
}

impl SchedulerPanic {
    /// Runs `work`, and catches a panic in it. The caller must then discard whatever `work` was changing.
    pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(work)).map_err(Self::from_payload)
    }

    fn from_payload(payload: Box<dyn Any + Send>) -> Self {
        let payload = match payload.downcast::<Self>() {
            Ok(blamed) => return *blamed,
            Err(payload) => payload,
        };
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self { job: None, message: text.unwrap_or("no message").to_owned() }
    }
}

/// Runs `work`. A panic in it continues to unwind, and carries the name of `job` to [`SchedulerPanic::catch`].
pub(crate) fn blame<T>(job: &JobKey, work: impl FnOnce() -> T) -> T {
    SchedulerPanic::catch(work).unwrap_or_else(|mut panic| {
        panic.job.get_or_insert_with(|| job.clone());
        resume_unwind(Box::new(panic))
    })
}

/// Panics if the meta of `job` has `inject_panic` set to `point`. Only tests enable the feature.
#[cfg(any(test, feature = "fault-injection"))]
pub(crate) fn inject(job: &drover_model::Job, point: &str) {
    assert!(job.meta.get("inject_panic").is_none_or(|wanted| wanted != point), "injected in {point}");
}
