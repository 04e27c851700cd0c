//! The root keys, and their public halves for those who check workload identities.

use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::variable::RootKey;
use drover_state::{Command, Stamped, VariableCommand};
use serde_json::{Value, json};

use crate::context::Context;
use crate::error::{Error, Result};

fn view(key: &Stamped<RootKey>, is_active: bool) -> Value {
    json!({
        "KeyID": key.id,
        "Algorithm": "chacha20-poly1305",
        "State": if is_active { "active" } else { "inactive" },
        "CreateTime": key.created.at,
        "CreateIndex": key.created.index,
        "ModifyIndex": key.modified.index,
    })
}

async fn keys(cx: &Context) -> Result<Vec<Stamped<RootKey>>> {
    cx.server.active_root_key().await?;
    Ok(cx.server.read().await?.root_keys().to_vec())
}

pub(super) async fn list(cx: Context) -> Result<Response> {
    let keys = keys(&cx).await?;
    cx.json(keys.iter().rev().enumerate().map(|(age, key)| view(key, age == 0)).collect::<Value>())
}

pub(super) async fn rotate(cx: Context) -> Result<Response> {
    if cx.text("publish_time").is_some_and(|time| time != "0") {
        return Err(Error::unsupported("publishing a root key ahead of its use"));
    }
    cx.json(json!({"Key": view(&cx.server.rotate_root_key(cx.flag("full")?).await?, true)}))
}

pub(super) async fn remove(cx: Context) -> Result<Response> {
    cx.apply(Command::Variables(VariableCommand::RemoveKey { id: cx.id()?, force: cx.flag("force")? })).await
}

pub(super) async fn public_keys(cx: Context) -> Result<Response> {
    let public = |key: &Stamped<RootKey>| {
        let x = URL_SAFE_NO_PAD.encode(&key.public);
        json!({"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "use": "sig", "kid": key.id, "x": x})
    };
    cx.json(json!({"keys": keys(&cx).await?.iter().map(public).collect::<Value>()}))
}

pub(super) async fn discovery(cx: Context) -> Result<Response> {
    let issuer = cx.server.issuer().ok_or_else(|| Error::not_found("the setting `server { oidc_issuer }`"))?;
    cx.json(json!({
        "issuer": issuer,
        "jwks_uri": format!("{}/.well-known/jwks.json", issuer.trim_end_matches('/')),
        "id_token_signing_alg_values_supported": ["EdDSA"],
        "response_types_supported": ["code"],
        "subject_types_supported": ["public"],
    }))
}
