//! Signing in, by a token or by a one-time link.
//!
//! A session has two secrets, and neither is the token. A browser sends its cookie to every port of a host, where a
//! task may listen; so pages and the API also want a key, which only our own origin can read.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use drover_model::acl::Token;
use drover_model::{AccessorId, Timestamp};
use drover_protocol::secret::{digest, random};
use drover_server::{Server, ServerError};
use drover_state::{Command, Rejection, Session, SessionCommand, SessionKind, Stamped, State};
use serde_json::json;
use uuid::Uuid;

use crate::caller::Caller;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::request::Request;
use crate::views::Time;

/// Nomad's name for it.
pub const LINK_PARAMETER: &str = "ott";
const KEY_HEADER: &str = "x-drover-session-key";
/// For a websocket, to which a script can add no header.
const KEY_PARAMETER: &str = "session_key";
const LINK_LIFETIME: Duration = Duration::from_mins(10);
const SESSION_LIFETIME: Duration = Duration::from_hours(7 * 24);

fn new_secret() -> String {
    Uuid::from_bytes(random()).to_string()
}

/// It has the port in it, so that clusters on one host keep apart.
fn cookie_name(headers: &HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let port = host.and_then(|host| host.rsplit_once(':')?.1.parse::<u16>().ok());
    port.map_or_else(|| "drover-session".into(), |port| format!("drover-session-{port}"))
}

fn cookie(headers: &HeaderMap) -> Option<&[u8]> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.find_map(|pair| pair.trim_ascii().strip_prefix(cookie_name(headers).as_bytes())?.strip_prefix(b"="))
}

/// Whether a signed-in browser has followed a link, with which it cannot send its key.
pub(super) fn has_only_cookie(headers: &HeaderMap) -> bool {
    let proofs = [KEY_HEADER, "x-nomad-token"];
    cookie(headers).is_some() && !proofs.iter().any(|&name| headers.contains_key(name))
}

impl Request {
    /// The token that its session stands for, if it has one that has not ended.
    pub(crate) fn session<'a>(&self, state: &'a State, now: Timestamp) -> Result<Option<&'a Arc<Stamped<Token>>>> {
        let pass = cookie(&self.head.headers).and_then(|secret| state.session(&digest(secret), now));
        let Some(Session { token, kind: SessionKind::Session { key }, .. }) = pass else { return Ok(None) };
        let given = self.head.headers.get(KEY_HEADER).map(HeaderValue::as_bytes);
        let given = given.or(self.text(KEY_PARAMETER).map(str::as_bytes));
        if given.map(digest).as_ref() != Some(key) {
            return Err(Error::denied("this browser lacks the key of its session: sign in again"));
        }
        Ok(state.token(*token))
    }

    /// `secret` is empty, to take the cookie away.
    fn with_cookie(&self, response: Response, secret: &str) -> Response {
        let seconds = if secret.is_empty() { 0 } else { SESSION_LIFETIME.as_secs() };
        // Only the browser knows, since a proxy may be what speaks TLS.
        let is_https = self.head.headers.get(header::ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https:"));
        let (name, secure) = (cookie_name(&self.head.headers), if is_https { "; Secure" } else { "" });
        let cookie = format!("{name}={secret}; Path=/ui; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}");
        ([(header::SET_COOKIE, cookie)], response).into_response()
    }
}

pub(super) async fn sign_in(cx: Context) -> Result<Response> {
    let proof = cx.fields().await?.read(|fields| Ok((fields.text("Token")?, fields.text("OneTimeToken")?)))?;
    let now = cx.server.now();
    let (token, link) = match proof {
        (Some(secret), None) => {
            let caller =
                Caller::identify(&cx.state, Some(secret.trim_start_matches('\u{feff}').trim().as_bytes()), now)?;
            (caller.token.ok_or_else(|| Error::denied("a task's identity cannot sign in"))?.accessor, None)
        }
        (None, Some(secret)) => {
            let link = digest(secret.as_bytes());
            (cx.state.session(&link, now).ok_or_else(|| Error::denied(Rejection::SpentLink))?.token, Some(link))
        }
        _ => return Err(Error::invalid("give either `Token` or `OneTimeToken`")),
    };
    let (secret, key) = (new_secret(), new_secret());
    let pass =
        Session { token, expires: now + SESSION_LIFETIME, kind: SessionKind::Session { key: digest(key.as_bytes()) } };
    let command = Command::Session(SessionCommand::Grant { secret: digest(secret.as_bytes()), pass, link });
    cx.write(command, |_| Ok(cx.with_cookie(cx.json(json!({ "Key": key }))?, &secret))).await
}

pub(super) async fn sign_out(cx: Context) -> Result<Response> {
    let response =
        match cookie(&cx.head.headers).map(digest).filter(|secret| cx.state.session(secret, cx.server.now()).is_some())
        {
            Some(secret) => cx.apply(Command::Session(SessionCommand::End(secret))).await?,
            None => ().into_response(),
        };
    Ok(cx.with_cookie(response, ""))
}

/// The secret of a new link, and the command that stores it.
fn new_link(token: AccessorId, now: Timestamp) -> (String, Command) {
    let (secret, pass) = (new_secret(), Session { token, expires: now + LINK_LIFETIME, kind: SessionKind::Link });
    let command = Command::Session(SessionCommand::Grant { secret: digest(secret.as_bytes()), pass, link: None });
    (secret, command)
}

/// Only a token itself makes a link, or a session could prolong itself for ever.
pub(crate) async fn one_time_token(cx: Context) -> Result<Response> {
    let token = cx.caller.token.as_ref().filter(|_| cx.secret().is_some());
    let (accessor, now) = (token.ok_or_else(|| Error::denied("no token was given"))?.accessor, cx.server.now());
    let (secret, command) = new_link(accessor, now);
    let tell = |state: &State| {
        let made = json!({
            "OneTimeSecretID": secret,
            "AccessorID": accessor,
            "ExpiresAt": Time(now + LINK_LIFETIME),
            "CreateIndex": state.index(),
            "ModifyIndex": state.index(),
        });
        cx.json(json!({ "OneTimeToken": made, "Index": state.index() }))
    };
    cx.write(command, tell).await
}

/// The same for whoever started this server, and holds the token with this secret.
pub async fn owner_link(server: &Server, token: &str) -> Result<String, ServerError> {
    let token = server.read().await?.token_with_secret(&digest(token.as_bytes())).map(|token| token.accessor);
    let (secret, command) = new_link(token.unwrap_or_default(), server.now());
    server.write(command).await.map(|_| secret)
}
