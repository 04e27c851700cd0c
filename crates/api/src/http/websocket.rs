//! Opening and closing websockets, including those whose token comes in their first frame.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::HeaderValue;
use drover_wire::exec::Handshake;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::HEARTBEAT;
use super::request::Request;
use crate::error::{Error, Result};

const MESSAGE_BYTES_MAX: usize = 1 << 20;
/// What the websocket protocol allows.
const CLOSE_REASON_BYTES_MAX: usize = 123;
/// How long a caller who has shown no token may hold a socket.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A socket that was opened before its request was authorized. It travels among the request's extensions.
#[derive(Clone)]
pub(crate) struct OpenSocket(Arc<Mutex<Option<WebSocket>>>);

impl OpenSocket {
    pub(crate) fn new(socket: WebSocket) -> Self {
        Self(Arc::new(Mutex::new(Some(socket))))
    }

    pub(crate) fn take(&self) -> Option<WebSocket> {
        self.0.lock().take()
    }
}

pub(crate) async fn upgrade(request: &Request) -> Result<WebSocketUpgrade> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut request.head.clone(), &()).await;
    let upgrade = upgrade.map_err(|rejection| Error::invalid(format_args!("this is a websocket: {rejection}")))?;
    Ok(upgrade.max_message_size(MESSAGE_BYTES_MAX).max_frame_size(MESSAGE_BYTES_MAX))
}

/// Reads the token from the socket's first frame. It is empty if the caller has none.
pub(crate) async fn read_token(socket: &mut WebSocket) -> Result<HeaderValue> {
    let malformed = || Error::invalid(r#"with `ws_handshake`, the first frame is {"version":1,"auth_token":"..."}"#);
    let first = timeout(HANDSHAKE_TIMEOUT, socket.recv()).await;
    let Ok(Some(Ok(frame @ (Message::Text(_) | Message::Binary(_))))) = first else { return Err(malformed()) };
    match serde_json::from_slice(&frame.into_data()) {
        Ok(Handshake { version: 1, auth_token }) => auth_token.parse().map_err(|_| malformed()),
        _ => Err(malformed()),
    }
}

/// Closes the socket, with the error's message as the reason if there is one.
pub(crate) async fn close(mut socket: WebSocket, outcome: Result<()>) {
    let (code, reason) =
        outcome.map_or_else(|error| (close_code::ERROR, error.message), |()| (close_code::NORMAL, String::new()));
    let reason = reason[..reason.floor_char_boundary(CLOSE_REASON_BYTES_MAX)].into();
    // Leaving with input unread would reset the connection, and could cost the user the last of the output.
    let _ = timeout(HEARTBEAT, async {
        let _ = socket.send(Message::Close(Some(CloseFrame { code, reason }))).await;
        while let Some(Ok(_)) = socket.recv().await {}
    })
    .await;
}
