//! Websockets whose token comes in their first frame, since a browser cannot put it in a header.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::extract::ws::{Message, WebSocket};
use axum::http::HeaderValue;
use axum::response::Response;
use drover_server::Server;
use serde::Deserialize;
use tokio::time::timeout;

use crate::Api;
use crate::endpoints::exec;
use crate::error::{Error, Result};
use crate::request::Request;
use crate::route::Route;

/// How long a stranger may hold a socket.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Greeting {
    version: u32,
    #[serde(default)]
    auth_token: String,
}

/// A socket that was open before its request was allowed. It travels among the request's extensions.
#[derive(Clone)]
pub(crate) struct Opened(Arc<Mutex<Option<WebSocket>>>);

impl Opened {
    pub(crate) fn take(&self) -> Option<WebSocket> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Api {
    /// Opens the socket, and then answers the request as if it had come with the token. A refusal closes the socket.
    pub(crate) async fn shake_hands(
        &self,
        server: &Server,
        route: &'static Route,
        asked: &Request,
    ) -> Result<Response> {
        let (api, server) = (self.clone(), server.clone());
        let mut request = Request::new(asked.head.clone(), Body::empty(), asked.provenance.clone());
        request.subject.clone_from(&asked.subject);
        Ok(exec::upgrade(asked).await?.on_upgrade(move |mut socket| async move {
            match token(&mut socket).await {
                Ok(token) if token.is_empty() => {}
                Ok(token) => drop(request.head.headers.insert("x-nomad-token", token)),
                Err(error) => return exec::close(socket, Err(error)).await,
            }
            let opened = Opened(Arc::new(Mutex::new(Some(socket))));
            request.head.extensions.insert(opened.clone());
            let answer = api.check_and_answer(&server, route, &Arc::new(request)).await;
            if let Some(socket) = opened.take() {
                exec::close(socket, answer.map(drop)).await;
            }
        }))
    }
}

async fn token(socket: &mut WebSocket) -> Result<HeaderValue> {
    let malformed = || Error::invalid(r#"with `ws_handshake`, the first frame is {"version":1,"auth_token":"..."}"#);
    let Ok(Some(Ok(frame @ (Message::Text(_) | Message::Binary(_))))) = timeout(GREETING_TIMEOUT, socket.recv()).await
    else {
        return Err(malformed());
    };
    let greeting = serde_json::from_slice(&frame.into_data()).ok().filter(|greeting: &Greeting| greeting.version == 1);
    greeting.and_then(|greeting| greeting.auth_token.parse().ok()).ok_or_else(malformed)
}
