//! Runs calls that may wait for a disk off the runtime's own threads.

use tokio::sync::Semaphore;

/// Without a bound, a hundred tasks that start together would cost a hundred threads.
static THREADS: Semaphore = Semaphore::const_new(4);

/// Runs `call` on one of a few threads that the whole process shares. A panic in it goes on in the caller.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    #[cfg(feature = "simulation")]
    if crate::simulation::is_entered() {
        return blocking_unbounded(call).await;
    }
    let permit = THREADS.acquire().await;
    blocking_unbounded(move || {
        let _permit = permit;
        call()
    })
    .await
}

/// For a caller that bounds its own calls, and must neither wait for starting tasks nor keep them waiting.
pub async fn blocking_unbounded<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    #[cfg(feature = "simulation")]
    if crate::simulation::is_entered() {
        tokio::task::yield_now().await;
        return call();
    }
    match tokio::task::spawn_blocking(call).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}
