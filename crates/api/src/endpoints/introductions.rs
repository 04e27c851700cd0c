//! The tokens with which clients join.

use std::time::Duration;

use axum::response::Response;
use drover_model::ALL_POOL;
use drover_model::trust::{Digest, Introduction};
use serde_json::{Value, json};

use crate::answer::done;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::views::{Text, Time};

const LIFETIME_DEFAULT: Duration = Duration::from_hours(1);
const LIFETIME_DAYS_MAX: u64 = 366;

/// A token's public name: the hash of its secret, in hexadecimal.
fn id(token: &Digest) -> String {
    hex::encode(token.0)
}

fn view(token: &Digest, introduction: &Introduction) -> Value {
    json!({
        "ID": id(token),
        "NodePool": Text(introduction.pool.as_ref()),
        "NodeName": Text(introduction.node_name.as_ref()),
        "ExpirationTime": Time(introduction.expires),
    })
}

pub(super) async fn create(cx: Context) -> Result<Response> {
    let introduction = cx.fields().await?.read(|fields| {
        let lifetime = fields.duration("TTL")?.unwrap_or(LIFETIME_DEFAULT);
        if lifetime > Duration::from_hours(24 * LIFETIME_DAYS_MAX) {
            return Err(Error::invalid(format_args!("an introduction token may last up to {LIFETIME_DAYS_MAX} days")));
        }
        let pool = fields.text("NodePool")?.filter(|pool| pool != ALL_POOL);
        let node_name = Some(fields.remark("NodeName")?).filter(|name| !name.is_empty());
        Ok(Introduction { pool, node_name, expires: cx.server.now() + lifetime })
    })?;
    let token = cx.server.introduce(introduction.clone()).await?;
    let mut answer = view(&token.id(), &introduction);
    answer["JWT"] = token.to_string().into();
    cx.json(answer)
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    let now = cx.server.now();
    let valid = cx
        .state
        .introductions()
        .filter(|(token, introduction)| now < introduction.expires && id(token).starts_with(cx.prefix()));
    cx.page(valid, |(token, _)| id(token), |(token, introduction)| view(token, introduction))
}

pub(super) async fn revoke(cx: Context) -> Result<Response> {
    let token = cx.state.introductions().map(|(&token, _)| token).find(|token| id(token) == cx.subject);
    cx.server.revoke(cx.found("introduction token", token)?).await?;
    done()
}
