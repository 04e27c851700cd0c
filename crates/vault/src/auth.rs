//! Gets a task its token.

use std::time::Duration;

use serde_json::json;

use crate::lease::grace_period;
use crate::secret::seconds;
use crate::{Session, Vault, VaultError};

/// Vault rounds a TTL down, and a token with under a second left must not pass for one that never ends.
const TTL_MIN: Duration = Duration::from_millis(250);

/// A token that Vault has confirmed.
pub struct Login {
    pub session: Session,
    /// What is left of the token's life. Zero for a token that never ends.
    pub ttl: Duration,
    pub renewable: bool,
}

impl Vault {
    /// The path of the JWT login, without `/v1/`.
    pub fn login_path(&self) -> String {
        format!("auth/{}/login", self.config().auth_path.trim_matches('/'))
    }
}

impl Session {
    /// Exchanges a workload identity for a token. Without a `role`, the node's default applies.
    pub async fn log_in(&self, jwt: &str, role: Option<&str>) -> Result<Login, VaultError> {
        let request = json!({"jwt": jwt, "role": role.or(self.vault.config().default_role.as_deref())});
        let auth = &self.put(&self.vault.login_path(), &request).await?["auth"];
        Ok(Login {
            session: self.with_token(auth["client_token"].as_str().unwrap_or_default()),
            ttl: seconds(&auth["lease_duration"]),
            renewable: auth["renewable"] == true,
        })
    }

    /// Confirms a token from an earlier login, as after a restart of the agent.
    pub async fn resume(&self, token: &str) -> Result<Login, VaultError> {
        let session = self.with_token(token);
        let data = &session.get("auth/token/lookup-self").await?["data"];
        let least = if data["expire_time"].is_null() { Duration::ZERO } else { TTL_MIN };
        Ok(Login { session, ttl: seconds(&data["ttl"]).max(least), renewable: data["renewable"] == true })
    }
}

impl Login {
    /// Renews the token, and returns when it must be replaced.
    pub async fn keep_renewed(&self) {
        self.session.keep_token_renewed(self.ttl, self.renewable).await;
    }

    /// How long a process may go on with a token of this TTL, once that has been replaced.
    pub fn grace_period(&self) -> Duration {
        grace_period(self.ttl)
    }
}
