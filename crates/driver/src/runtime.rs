//! Small helpers for async code, shared by the node and its drivers.

use std::time::{Duration, SystemTime};

use drover_model::Timestamp;
use futures_util::stream::{self, Stream};
use tokio::sync::{Semaphore, watch};

/// Without a bound, a hundred tasks that start together would cost a hundred threads.
static BLOCKING_THREADS: Semaphore = Semaphore::const_new(4);

/// Runs a call that may wait for a disk on one of a few threads that are set aside for that.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let permit = BLOCKING_THREADS.acquire().await;
    blocking_unqueued(move || {
        // The thread holds the permit, because the call goes on even if this future is dropped.
        let _permit = permit;
        call()
    })
    .await
}

/// Like [`blocking`], for a caller that bounds its own calls and must neither wait for starting tasks nor delay them.
pub async fn blocking_unqueued<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(call).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Yields a channel's current value, and then each later one.
pub fn watch_stream<T: Clone + Send + Sync>(mut receiver: watch::Receiver<T>) -> impl Stream<Item = T> {
    receiver.mark_changed();
    stream::unfold(receiver, |mut receiver| async move {
        receiver.changed().await.ok()?;
        let value = receiver.borrow_and_update().clone();
        Some((value, receiver))
    })
}

/// Sleeps for `length`, or for ever if there is none.
pub async fn sleep_or_forever(length: Option<Duration>) {
    match length {
        Some(length) => tokio::time::sleep(length).await,
        None => std::future::pending().await,
    }
}

/// The time by the machine's clock.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}
