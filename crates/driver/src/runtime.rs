//! Small helpers for async code, shared by the node and its drivers.

use std::time::{Duration, SystemTime};

use drover_model::Timestamp;
use futures_util::stream::{self, Stream};
use tokio::sync::watch;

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
