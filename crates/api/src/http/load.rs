//! Back-pressure: an agent that is asked for more than it can do says so with 429, and carries on.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::error::{Error, Result};

/// How long work waits for a thread.
const QUEUE_WAIT_MAX: Duration = Duration::from_secs(5);
/// An answer up to this size is never refused for its size.
const SMALL_BYTES: usize = 1 << 20;
/// How much memory other large answers may hold, being made or unread, while one more grows.
const LARGE_BYTES_MAX: usize = 256 << 20;

static LARGE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A few threads for work that may take long, away from those that keep Raft and the sessions going.
pub(crate) struct WorkerPool(LazyLock<Semaphore>);

/// Reads have a pool to themselves, so that no number of them keeps a write waiting.
pub(crate) static READS: WorkerPool = WorkerPool::new();
pub(crate) static WRITES: WorkerPool = WorkerPool::new();

impl WorkerPool {
    const fn new() -> Self {
        Self(LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 1)))
    }

    pub(crate) async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = timeout(QUEUE_WAIT_MAX, self.0.acquire()).await;
        let permit =
            permit.map_err(|_| Error::overloaded(format_args!("no thread came free in {QUEUE_WAIT_MAX:?}")))?;
        run_with(permit.map_err(Error::internal)?, work).await
    }

    /// Waits for a thread without limit, for work after a write, when 429 would wrongly say that nothing was done.
    pub(crate) async fn finish<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        run_with(self.0.acquire().await.map_err(Error::internal)?, work).await
    }
}

async fn run_with<T: Send + 'static>(
    permit: SemaphorePermit<'static>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let work = tokio::task::spawn_blocking(move || {
        let _held_even_if_the_client_leaves = permit;
        work()
    });
    work.await.map_err(Error::internal)?
}

/// The bytes of an answer. A large one counts against all others until its client has read it, or left.
pub(crate) struct AnswerBuffer {
    bytes: Vec<u8>,
    /// How many of the bytes have been added to `total`.
    counted: usize,
    total: &'static AtomicUsize,
    others_max: usize,
}

impl AnswerBuffer {
    pub(crate) fn new() -> Self {
        Self { bytes: Vec::new(), counted: 0, total: &LARGE_BYTES, others_max: LARGE_BYTES_MAX }
    }

    /// For an answer that was made in one piece.
    pub(crate) fn from_bytes(bytes: Vec<u8>) -> io::Result<Self> {
        let mut buffer = Self::new();
        buffer.bytes = bytes;
        if buffer.bytes.len() > SMALL_BYTES {
            buffer.count()?;
        }
        Ok(buffer)
    }

    fn count(&mut self) -> io::Result<()> {
        let others = self.total.fetch_add(self.bytes.len() - self.counted, Ordering::Relaxed) - self.counted;
        self.counted = self.bytes.len();
        if others > self.others_max {
            return Err(io::Error::other("other large answers hold its memory: ask for a page, with `per_page`"));
        }
        Ok(())
    }
}

impl io::Write for AnswerBuffer {
    #[inline]
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        self.bytes.extend_from_slice(more);
        if self.bytes.len() - self.counted > SMALL_BYTES {
            self.count()?;
        }
        Ok(more.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRef<[u8]> for AnswerBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<AnswerBuffer> for Bytes {
    fn from(buffer: AnswerBuffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl Drop for AnswerBuffer {
    fn drop(&mut self) {
        self.total.fetch_sub(self.counted, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use axum::http::StatusCode;

    use super::*;

    #[test]
    fn a_large_answer_is_refused_only_while_others_hold_the_memory() {
        static TOTAL: AtomicUsize = AtomicUsize::new(0);
        let answer = |bytes| {
            let mut buffer = AnswerBuffer { bytes: Vec::new(), counted: 0, total: &TOTAL, others_max: 2 * SMALL_BYTES };
            buffer.write_all(&vec![b'x'; bytes]).map(|()| Bytes::from(buffer))
        };
        let unread = answer(3 * SMALL_BYTES).unwrap();
        assert!(answer(SMALL_BYTES + 1).is_err());
        assert!(answer(SMALL_BYTES).is_ok());
        drop(unread);
        assert!(answer(3 * SMALL_BYTES).is_ok());
        assert_eq!(TOTAL.load(Ordering::Relaxed), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn work_that_finds_no_thread_is_told_to_come_back() {
        static POOL: WorkerPool = WorkerPool::new();
        let all = POOL.0.acquire_many(POOL.0.available_permits() as u32).await;
        assert_eq!(POOL.run(|| Ok(())).await.unwrap_err().status, StatusCode::TOO_MANY_REQUESTS);
        let mut finishing = std::pin::pin!(POOL.finish(|| Ok(())));
        assert!(timeout(QUEUE_WAIT_MAX * 2, &mut finishing).await.is_err());
        drop(all);
        assert!(finishing.await.is_ok() && POOL.run(|| Ok(())).await.is_ok());
    }
}
