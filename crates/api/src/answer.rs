//! Turning values into responses.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::error::{Error, Result};
use crate::request::Request;

impl Request {
    pub(crate) fn json(&self, value: impl Serialize) -> Result<Response> {
        let text = match self.flag("pretty")? {
            true => serde_json::to_vec_pretty(&value).map(|mut text| {
                text.push(b'\n');
                text
            }),
            false => serde_json::to_vec(&value),
        };
        Ok(([(header::CONTENT_TYPE, "application/json")], text.map_err(Error::internal)?).into_response())
    }
}

/// The answer to a write that has nothing to report.
pub(crate) fn done() -> Result<Response> {
    Ok(().into_response())
}

/// Runs work that may take long away from the threads that keep Raft and the sessions going, and a few at a time,
/// which bounds the memory that large answers take while they are made.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    static WORKERS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 2));
    let permit = WORKERS.acquire().await.map_err(Error::internal)?;
    let work = tokio::task::spawn_blocking(move || {
        let _held_even_if_the_client_leaves = permit;
        work()
    });
    work.await.map_err(Error::internal)?
}
