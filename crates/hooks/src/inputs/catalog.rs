//! Follows drover's own service catalog, whose changes the leader pushes.

use std::convert::Infallible;

use drover_model::input::{Input, InputAnswer};
use drover_protocol::session::WATCH_SILENCE_MAX;
use drover_protocol::uplink::{Unreachable, Uplink};
use serde_json::Value;
use tokio::time::timeout;

use super::Publisher;

/// Why a watch on the leader has ended.
#[derive(Debug, thiserror::Error)]
pub(super) enum LeaderWatchError {
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    #[error("the connection to the leader was lost")]
    Lost,
}

/// `reshape` turns the leader's answer into what the template expects.
pub(super) async fn follow(uplink: &Uplink, input: &Input, mut publisher: Publisher, reshape: fn(Value) -> Value) {
    loop {
        let Err(error) = listen(uplink, input, &mut publisher, reshape).await;
        publisher.fail(InputAnswer::Unreachable(error.to_string())).await;
    }
}

async fn listen(
    uplink: &Uplink,
    input: &Input,
    publisher: &mut Publisher,
    reshape: fn(Value) -> Value,
) -> Result<Infallible, LeaderWatchError> {
    let mut link = uplink.watch(input.clone()).await?;
    loop {
        match timeout(WATCH_SILENCE_MAX, link.recv()).await {
            Ok(Ok(Some(InputAnswer::Found(json)))) => publisher.publish(InputAnswer::Found(reshape(json))),
            Ok(Ok(Some(answer))) => publisher.publish(answer),
            Ok(Ok(None)) => {}
            Ok(Err(_)) | Err(_) => return Err(LeaderWatchError::Lost),
        }
    }
}
