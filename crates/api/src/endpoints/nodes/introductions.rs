//! The tokens with which clients join.

use std::time::Duration;

use drover_model::ALL_POOL;
use drover_model::trust::{Digest, Introduction};
use drover_wire as wire;
use drover_wire::Time;
use drover_wire::node::IntroductionRequest;

use crate::context::Context;
use crate::endpoints::fields;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json, Page};
use crate::route::input::Body;

const LIFETIME_DEFAULT: Duration = Duration::from_hours(1);
const LIFETIME_DAYS_MAX: u64 = 366;

/// A token's public name: the hash of its secret, in hexadecimal.
fn id(token: &Digest) -> String {
    hex::encode(token.0)
}

fn view(token: &Digest, introduction: &Introduction) -> wire::node::Introduction {
    wire::node::Introduction {
        id: id(token),
        node_pool: introduction.pool.clone(),
        node_name: introduction.node_name.clone(),
        expiration_time: Time(introduction.expires),
        jwt: None,
    }
}

pub(super) async fn create(
    cx: Context,
    Body(request): Body<IntroductionRequest>,
) -> Result<Json<wire::node::Introduction>> {
    let lifetime = request.ttl.get().unwrap_or(LIFETIME_DEFAULT);
    if lifetime > Duration::from_hours(24 * LIFETIME_DAYS_MAX) {
        return Err(Error::invalid(format_args!("an introduction token may last up to {LIFETIME_DAYS_MAX} days")));
    }
    let introduction = Introduction {
        pool: request.node_pool.filter(|pool| pool != ALL_POOL),
        node_name: Some(fields::short_text("NodeName", request.node_name)?).filter(|name| !name.is_empty()),
        expires: cx.server.now() + lifetime,
    };
    let token = cx.server.introduce(introduction.clone()).await?;
    cx.json(wire::node::Introduction { jwt: Some(token.to_string()), ..view(&token.id(), &introduction) })
}

pub(super) fn list(cx: &Context) -> Result<Page<wire::node::Introduction>> {
    let now = cx.server.now();
    let valid = cx
        .state
        .introductions()
        .filter(|(token, introduction)| now < introduction.expires && id(token).starts_with(cx.prefix()));
    cx.page(valid, |(token, _)| id(token), |(token, introduction)| view(token, introduction))
}

pub(super) async fn revoke(cx: Context) -> Result<Empty> {
    let token = cx.state.introductions().map(|(&token, _)| token).find(|token| id(token) == cx.subject);
    cx.server.revoke(cx.found("introduction token", token)?).await?;
    Ok(Empty::ok())
}
