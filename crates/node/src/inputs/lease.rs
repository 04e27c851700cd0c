//! What Vault makes for one task on request: how it is kept alive, remembered and ended.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::Timestamp;
use drover_model::input::Input;
use drover_protocol::secret::digest;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Asker;
use crate::blocking::blocking;
use crate::site::{Site, now};
use crate::stage::{Access, Place};
use crate::vault::{Session, VaultError, insist, keep_renewed, patience_with_lease, seconds};

const RENEW_RETRY: Duration = Duration::from_secs(2);

/// Whether it has a lease, or is a token, which has one of its own.
pub(super) fn is_leased(secret: &Value) -> bool {
    lease_id(secret).is_some() || token(secret).is_some()
}

/// Whether reading it again would give another.
pub(crate) fn is_dynamic(secret: &Value) -> bool {
    is_leased(secret) || secret["data"]["expiration"].is_number() && secret["data"]["certificate"].is_string()
}

/// How long a process may go on with a secret that has just been replaced: half of what is left of it then. `None` for
/// one that does not run out.
pub(crate) fn patience(secret: &Value, now: Timestamp) -> Option<Duration> {
    let data = &secret["data"];
    if is_leased(secret) {
        Some(patience_with_lease(seconds(&secret["lease_duration"]).max(seconds(&secret["auth"]["lease_duration"]))))
    } else if let Some(expires) = data["expiration"].as_i64().filter(|_| data["certificate"].is_string()) {
        Some(Timestamp(expires.saturating_mul(1_000_000_000)).since(now) / 2)
    } else {
        // A rotated password has stopped working already.
        (data["rotation_period"].is_number() || data["rotation_schedule"].is_string()).then_some(Duration::ZERO)
    }
}

fn lease_id(secret: &Value) -> Option<&str> {
    secret["lease_id"].as_str().filter(|lease| !lease.is_empty())
}

fn token(secret: &Value) -> Option<&str> {
    secret["auth"]["client_token"].as_str()
}

/// Renews a secret until it must be replaced. Returns `false` at once if it has no lease that ends.
pub(super) async fn keep(session: &Session, secret: &Value, age: Option<Duration>) -> bool {
    let auth = &secret["auth"];
    let (length, token_length) = (seconds(&secret["lease_duration"]), seconds(&auth["lease_duration"]));
    if let Some(lease) = lease_id(secret).filter(|_| !length.is_zero()) {
        let (renewable, renew) = (secret["renewable"] == true, || renew(session, lease, length));
        let left = match age {
            Some(_) if renewable => loop {
                // Only Vault knows what is left of it, and its silence is no reason to replace it.
                match renew().await {
                    Err(error) if !error.is_verdict() => sleep(RENEW_RETRY).await,
                    left => break left.unwrap_or_default(),
                }
            },
            _ => length.saturating_sub(age.unwrap_or_default()),
        };
        keep_renewed(left, renewable, renew).await;
    } else if let Some(token) = token(secret).filter(|_| !token_length.is_zero()) {
        let left = token_length.saturating_sub(age.unwrap_or_default());
        Session { token: token.into(), ..session.clone() }.keep_token(left, auth["renewable"] == true).await;
    } else {
        return false;
    }
    true
}

/// Asks that it end after `length` from now, and returns what Vault grants.
async fn renew(session: &Session, lease: &str, length: Duration) -> Result<Duration, VaultError> {
    let asked = json!({"lease_id": lease, "increment": length.as_secs()});
    Ok(seconds(&session.put("sys/leases/renew", &asked).await?["lease_duration"]))
}

/// Vault's default policy does not let a token revoke its leases, but does let it cut them short.
pub(super) async fn end(session: Session, secret: Value) {
    let ended = insist(|| async {
        match (lease_id(&secret), token(&secret)) {
            (Some(lease), _) => match session.put("sys/leases/revoke", &json!({ "lease_id": lease })).await {
                Err(error) if error.is_verdict() => renew(&session, lease, Duration::from_secs(1)).await.map(drop),
                revoked => revoked.map(drop),
            },
            (_, Some(token)) => Session { token: token.into(), ..session.clone() }.revoke().await,
            _ => Ok(()),
        }
    });
    if ended.await.is_err() {
        tracing::warn!("a lease that a template no longer uses could not be revoked, and will lapse");
    }
}

/// A dynamic secret, kept among the task's secrets: asking again after the agent's restart would make another, and
/// disturb the task.
pub(super) struct Record {
    place: Option<Place>,
    /// Stands for the token that the secret belongs to.
    owner: String,
}

impl Record {
    pub(super) fn new(site: &Site, asker: &Asker, input: &Input, session: &Session) -> Self {
        let name = URL_SAFE_NO_PAD.encode(digest(json!(input).to_string().as_bytes()).0);
        let place = Place::new(&site.folders(asker.work.id()), &asker.task, &format!("secrets/.vault/{name}"));
        Self { place: place.ok(), owner: digest(session.token.as_bytes()).short() }
    }

    pub(super) async fn keep(&self, secret: &Value) {
        if let Some(place) = self.place.clone().filter(|_| is_dynamic(secret)) {
            let text = json!((&self.owner, now(), secret)).to_string();
            blocking(move || place.write(text.as_bytes(), Access { mode: 0o600, uid: None, gid: None })).await.ok();
        }
    }

    pub(super) async fn recall(&self) -> Option<(Value, Duration)> {
        let place = self.place.clone()?;
        let (owner, at, secret): (String, _, _) =
            serde_json::from_slice(&blocking(move || place.read()).await.ok()?).ok()?;
        (owner == self.owner).then(|| (secret, now().since(at)))
    }

    pub(super) fn forget(&self) {
        self.place.as_ref().map(Place::remove);
    }
}
