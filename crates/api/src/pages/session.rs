//! Signing a browser in, by a token or by a one-time token, and out again.

use drover_protocol::secret::digest;
use drover_state::{Command, Rejection, Session, SessionCommand, SessionKind};
use drover_wire::acl::{SessionKey, SignInRequest};

use crate::auth::Caller;
use crate::auth::session::{SESSION_LIFETIME, cookie, new_secret, set_cookie};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json};
use crate::route::input::Body;

const SET_COOKIE: &str = "set-cookie";

pub(super) async fn sign_in(cx: Context, Body(request): Body<SignInRequest>) -> Result<Json<SessionKey>> {
    let now = cx.server.now();
    let (token, link) = match (request.token, request.one_time_token) {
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

    let secret = new_secret();
    let key = new_secret();
    let session =
        Session { token, expires: now + SESSION_LIFETIME, kind: SessionKind::Session { key: digest(key.as_bytes()) } };
    let command = Command::Session(SessionCommand::Grant { secret: digest(secret.as_bytes()), session, link });
    let answer = cx.write(command, |_| cx.json(SessionKey { key })).await?;
    Ok(answer.with_header(SET_COOKIE, set_cookie(&cx.head.headers, Some(&secret))?))
}

pub(super) async fn sign_out(cx: Context) -> Result<Empty> {
    let secret =
        cookie(&cx.head.headers).map(digest).filter(|secret| cx.state.session(secret, cx.server.now()).is_some());
    let answer = match secret {
        Some(secret) => cx.apply(Command::Session(SessionCommand::End(secret))).await?,
        None => Empty::ok(),
    };
    Ok(answer.with_header(SET_COOKIE, set_cookie(&cx.head.headers, None)?))
}
