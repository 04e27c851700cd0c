//! Renews and revokes tokens and leases.

use std::time::Duration;

use drover_model::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Secret, Session, VaultError};

/// A token or a lease is replaced when one part in this many of its time is left.
const MARGIN_DIVISOR: u32 = 8;
const RENEW_RETRY_MAX: Duration = Duration::from_secs(30);
const RESUME_RETRY: Duration = Duration::from_secs(2);
const REVOKE_TRIES: u32 = 10;
const REVOKE_PAUSE: Duration = Duration::from_secs(15);

/// How long a process may go on with a token or a lease of this duration, once that has been replaced.
pub(crate) fn grace_period(duration: Duration) -> Duration {
    duration / MARGIN_DIVISOR / 2
}

impl Session {
    /// Renews a secret if it has a lease, and returns when it is time to read it again.
    ///
    /// `age` is for a secret that an earlier agent read.
    pub async fn wait_until_stale(&self, secret: Secret<'_>, age: Option<Duration>, now: Timestamp) {
        if let Some(lease_id) = secret.lease_id().filter(|_| !secret.lease_duration().is_zero()) {
            self.keep_lease_renewed(lease_id, secret, age).await;
        } else if let Some(token) = secret.token().filter(|_| !secret.token_duration().is_zero()) {
            let left = secret.token_duration().saturating_sub(age.unwrap_or_default());
            self.with_token(token).keep_token_renewed(left, secret.is_token_renewable()).await;
        } else if secret.secret_id_ttl().is_some() {
            sleep(secret.reread_after(now).saturating_sub(age.unwrap_or_default())).await;
        } else {
            sleep(secret.reread_after(now)).await;
        }
    }

    /// Ends a secret's lease, if it has one. It tries for some minutes while Vault is away.
    pub async fn revoke(&self, secret: Secret<'_>) -> Result<(), VaultError> {
        if let Some(lease_id) = secret.lease_id() {
            retry_revocation(|| self.revoke_lease(lease_id)).await
        } else if let Some(token) = secret.token() {
            self.with_token(token).revoke_self().await
        } else {
            Ok(())
        }
    }

    /// Ends the session's own token, and with it the token's leases. It tries for some minutes while Vault is away.
    pub async fn revoke_self(&self) -> Result<(), VaultError> {
        retry_revocation(|| async { self.put("auth/token/revoke-self", &json!({})).await.map(drop) }).await
    }

    async fn revoke_lease(&self, lease_id: &str) -> Result<(), VaultError> {
        match self.put("sys/leases/revoke", &json!({ "lease_id": lease_id })).await {
            // Vault's default policy does not let a token revoke its leases, but does let it cut them short.
            Err(error) if error.is_permanent() => self.renew_lease(lease_id, Duration::from_secs(1)).await.map(drop),
            revoked => revoked.map(drop),
        }
    }

    pub(crate) async fn keep_token_renewed(&self, ttl: Duration, renewable: bool) {
        let renew = || async { Ok(Secret(&self.put("auth/token/renew-self", &json!({})).await?).token_duration()) };
        keep_renewed(ttl, renewable, renew).await;
    }

    async fn keep_lease_renewed(&self, lease_id: &str, secret: Secret<'_>, age: Option<Duration>) {
        let duration = secret.lease_duration();
        let renewable = secret.is_lease_renewable();
        let renew = || self.renew_lease(lease_id, duration);
        let left = match age {
            // Only Vault knows what an earlier agent's renewals left, and an outage is no reason to replace a secret.
            Some(_) if renewable => loop {
                match renew().await {
                    Err(error) if !error.is_permanent() => sleep(RESUME_RETRY).await,
                    left => break left.unwrap_or_default(),
                }
            },
            _ => duration.saturating_sub(age.unwrap_or_default()),
        };
        keep_renewed(left, renewable, renew).await;
    }

    /// Asks that a lease end after `increment` from now, and returns what Vault grants.
    async fn renew_lease(&self, lease_id: &str, increment: Duration) -> Result<Duration, VaultError> {
        let request = json!({"lease_id": lease_id, "increment": increment.as_secs()});
        Ok(Secret(&self.put("sys/leases/renew", &request).await?).lease_duration())
    }
}

async fn retry_revocation<F>(revoke: impl Fn() -> F) -> Result<(), VaultError>
where
    F: Future<Output = Result<(), VaultError>>,
{
    for _ in 1..REVOKE_TRIES {
        match revoke().await {
            Err(error) if !error.is_permanent() => sleep(REVOKE_PAUSE).await,
            outcome => return outcome,
        }
    }
    revoke().await
}

/// Renews a token or a lease until it nears an end that Vault will not put off.
///
/// `renew` gives the time that is left. It is tried again while Vault is away. A refusal ends this at once.
async fn keep_renewed<F>(duration: Duration, renewable: bool, renew: impl Fn() -> F)
where
    F: Future<Output = Result<Duration, VaultError>>,
{
    let margin = duration / MARGIN_DIVISOR;
    let mut expiry = Instant::now() + duration;
    let mut pause = duration / 2;
    while renewable && Instant::now() + pause < expiry - margin {
        sleep(pause).await;
        match renew().await {
            Ok(left) => {
                expiry = Instant::now() + left;
                pause = (left / 2).max(margin);
            }
            Err(error) if error.is_permanent() => return,
            Err(_) => pause = margin.min(RENEW_RETRY_MAX),
        }
    }
    sleep_until(expiry - margin).await;
}
