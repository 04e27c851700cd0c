//! The root keys, and their public halves for those who check workload identities.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::variable::RootKey;
use drover_state::{Command, Stamped, VariableCommand};
use drover_wire as wire;
use drover_wire::operator::{Jwk, Jwks, OpenIdConfiguration, RemoveKeyQuery, RootKeyState, RotateKeyQuery, RotatedKey};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json};
use crate::route::input::Query;

fn view(key: &Stamped<RootKey>, state: RootKeyState) -> wire::operator::RootKey {
    wire::operator::RootKey {
        key_id: key.id,
        algorithm: "chacha20-poly1305".into(),
        state,
        create_time: key.created.at,
        create_index: key.created.index,
        modify_index: key.modified.index,
    }
}

/// Oldest first. The first key is made on demand, so there is always one.
async fn keys(cx: &Context) -> Result<Vec<Stamped<RootKey>>> {
    cx.server.active_root_key().await?;
    Ok(cx.server.read().await?.root_keys().to_vec())
}

pub(super) async fn list(cx: Context) -> Result<Json<Vec<wire::operator::RootKey>>> {
    let keys = keys(&cx).await?;
    let states = std::iter::once(RootKeyState::Active).chain(std::iter::repeat(RootKeyState::Inactive));
    cx.json(keys.iter().rev().zip(states).map(|(key, state)| view(key, state)).collect())
}

pub(super) async fn rotate(cx: Context, Query(query): Query<RotateKeyQuery>) -> Result<Json<RotatedKey>> {
    if query.publish_time.is_some_and(|time| time != "0") {
        return Err(Error::unsupported("publishing a root key ahead of its use"));
    }
    cx.json(RotatedKey { key: view(&cx.server.rotate_root_key(query.full).await?, RootKeyState::Active) })
}

pub(super) async fn remove(cx: Context, Query(query): Query<RemoveKeyQuery>) -> Result<Empty> {
    cx.apply(Command::Variables(VariableCommand::RemoveKey { id: cx.id()?, force: query.force })).await
}

pub(super) async fn public_keys(cx: Context) -> Result<Json<Jwks>> {
    let public = |key: &Stamped<RootKey>| Jwk {
        kty: "OKP".into(),
        crv: "Ed25519".into(),
        alg: "EdDSA".into(),
        usage: "sig".into(),
        kid: key.id,
        x: URL_SAFE_NO_PAD.encode(&key.public),
    };
    cx.json(Jwks { keys: keys(&cx).await?.iter().map(public).collect() })
}

pub(super) async fn discovery(cx: Context) -> Result<Json<OpenIdConfiguration>> {
    let issuer = cx.server.issuer().ok_or_else(|| Error::not_found("the setting `server { oidc_issuer }`"))?;
    cx.json(OpenIdConfiguration {
        issuer: issuer.to_owned(),
        jwks_uri: format!("{}/.well-known/jwks.json", issuer.trim_end_matches('/')),
        id_token_signing_alg_values_supported: vec!["EdDSA".into()],
        response_types_supported: vec!["code".into()],
        subject_types_supported: vec!["public".into()],
    })
}
