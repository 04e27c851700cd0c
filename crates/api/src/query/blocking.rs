//! Blocking queries: a read that waits until its answer has changed.

use axum::http::HeaderValue;
use axum::response::Response;
use drover_model::Index;
use drover_server::{Server, ServerError};
use tokio::time::{Instant, timeout_at};

use crate::context::Context;
use crate::error::Result;

/// The index of the latest change to what an endpoint shows. It runs on every write, so it must be quick.
pub(crate) type Changed = fn(&Context) -> Index;

/// Waits until `changed` has passed the request's `index`, or its `wait` is over. Returns that index too.
pub(crate) async fn block_until_changed(mut cx: Context, changed: Changed) -> Result<(Context, Index)> {
    // A restore changes everything. Never give 0, because a client that sent it back would not wait.
    let changed = move |cx: &Context| changed(cx).max(cx.state.restored()).max(Index(1));
    let seen = Index(cx.parsed("index")?.unwrap_or(0));
    let deadline = Instant::now() + cx.wait_time()?;
    if changed(&cx) <= seen {
        let authorizer = cx.authorizer();
        let has_changed = authorizer.server.until(move |state| {
            cx.state = state.clone();
            changed(&cx) > seen
        });
        tokio::select! {
            // A deposed leader sees no more changes. The error makes the caller retry at the new leader.
            () = authorizer.server.leadership_lost() => return Err(ServerError::NotLeader.into()),
            _ = timeout_at(deadline, has_changed) => {}
        }
        // The caller's token may have been deleted meanwhile.
        cx = authorizer.authorize_now()?;
    }
    let index = changed(&cx);
    Ok((cx, index))
}

/// Adds the headers that say how fresh a read is.
pub(crate) fn with_read_headers(mut response: Response, server: &Server, index: Index) -> Response {
    let known_leader = if server.leader().is_some() { "true" } else { "false" };
    // A server that has heard from no leader since it started is as stale as can be.
    let last_contact = server.last_contact().and_then(|silence| u32::try_from(silence.as_millis()).ok());
    let headers = response.headers_mut();
    headers.insert(crate::http::answer::INDEX_HEADER, index.0.into());
    headers.insert("x-nomad-knownleader", HeaderValue::from_static(known_leader));
    headers.insert("x-nomad-lastcontact", last_contact.unwrap_or(u32::MAX).into());
    response
}
