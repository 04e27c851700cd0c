//! Browser sessions, and the one-time links that start them.
//!
//! A session has two secrets, and neither is the token. A browser sends its cookie to every port of a host, where a
//! task may listen; so pages and the API also want a key, which only our own origin can read.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, header};
use drover_model::acl::Token;
use drover_model::{AccessorId, Timestamp};
use drover_protocol::secret::{digest, random};
use drover_server::{Server, ServerError};
use drover_state::{Command, Session, SessionCommand, SessionKind, Stamped, State};
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::http::Request;

const KEY_HEADER: &str = "x-drover-session-key";
/// For a websocket, to which a script can add no header.
const KEY_PARAMETER: &str = "session_key";
const LINK_LIFETIME: Duration = Duration::from_mins(10);
pub(crate) const SESSION_LIFETIME: Duration = Duration::from_hours(7 * 24);

pub(crate) fn new_secret() -> String {
    Uuid::from_bytes(random()).to_string()
}

/// The name has the port in it, so that the sessions of two clusters on one host do not replace each other.
fn cookie_name(headers: &HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let port = host.and_then(|host| host.rsplit_once(':')?.1.parse::<u16>().ok());
    port.map_or_else(|| "drover-session".into(), |port| format!("drover-session-{port}"))
}

pub(crate) fn cookie(headers: &HeaderMap) -> Option<&[u8]> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.find_map(|pair| pair.trim_ascii().strip_prefix(cookie_name(headers).as_bytes())?.strip_prefix(b"="))
}

/// Whether a signed-in browser has followed a link, with which it cannot send its key.
pub(crate) fn has_only_cookie(headers: &HeaderMap) -> bool {
    let proofs = [KEY_HEADER, "x-nomad-token"];
    cookie(headers).is_some() && !proofs.iter().any(|&name| headers.contains_key(name))
}

/// The token that the request's session stands for, if it has a session that has not ended.
pub(super) fn token<'a>(
    request: &Request,
    state: &'a State,
    now: Timestamp,
) -> Result<Option<&'a Arc<Stamped<Token>>>> {
    let session = cookie(&request.head.headers).and_then(|secret| state.session(&digest(secret), now));
    let Some(Session { token, kind: SessionKind::Session { key }, .. }) = session else { return Ok(None) };
    let given = request.head.headers.get(KEY_HEADER).map(HeaderValue::as_bytes);
    let given = given.or(request.parameter(KEY_PARAMETER).map(str::as_bytes));
    if given.map(digest).as_ref() != Some(key) {
        return Err(Error::denied("this browser lacks the key of its session: sign in again"));
    }
    Ok(state.token(*token))
}

/// The `Set-Cookie` header that gives the browser `secret`, or with `None` takes the cookie away.
pub(crate) fn set_cookie(headers: &HeaderMap, secret: Option<&str>) -> Result<HeaderValue> {
    let name = cookie_name(headers);
    let seconds = secret.map_or(0, |_| SESSION_LIFETIME.as_secs());
    let secret = secret.unwrap_or_default();
    // Only the browser knows the scheme, since a proxy may be what speaks TLS.
    let is_https = headers.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    let secure = if is_https { "; Secure" } else { "" };
    format!("{name}={secret}; Path=/ui; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}")
        .try_into()
        .map_err(Error::internal)
}

/// A one-time link that is yet to be stored.
pub(crate) struct NewLink {
    pub secret: String,
    pub expires: Timestamp,
    pub command: Command,
}

impl NewLink {
    pub(crate) fn new(token: AccessorId, now: Timestamp) -> Self {
        let secret = new_secret();
        let expires = now + LINK_LIFETIME;
        let session = Session { token, expires, kind: SessionKind::Link };
        let grant = SessionCommand::Grant { secret: digest(secret.as_bytes()), session, link: None };
        Self { secret, expires, command: Command::Session(grant) }
    }
}

/// Makes a one-time link for whoever started this server and holds `token`, and returns the link's secret.
pub async fn owner_link(server: &Server, token: &str) -> Result<String, ServerError> {
    let accessor = server.read().await?.token_with_secret(&digest(token.as_bytes())).map(|token| token.accessor);
    let link = NewLink::new(accessor.unwrap_or_default(), server.now());
    server.write(link.command).await?;
    Ok(link.secret)
}
