//! Exchanges a workload identity for a Consul token, and ends that token.

use std::time::Duration;

use bytes::Bytes;
use drover_http::Method;
use drover_model::{AllocId, Timestamp};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use crate::{Consul, ConsulError};

/// How often Consul is asked whether it still knows a token.
const CHECK_EVERY: Duration = Duration::from_secs(60);
const REPLACE_AFTER_MIN: Duration = Duration::from_secs(1);
const LOGOUT_TRIES: u32 = 10;
const LOGOUT_PAUSE: Duration = Duration::from_secs(15);

/// A token from a login. Nodes store it as JSON. It has no `Debug`, since it is a secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub secret: String,
    /// When two thirds of its life are over, if its auth method has a `MaxTokenTTL`.
    replace_at: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LoginResponse {
    #[serde(rename = "SecretID")]
    secret: String,
    create_time: Option<String>,
    expiration_time: Option<String>,
}

impl LoginResponse {
    /// Compares two of Consul's own times, since its clock may differ from the node's.
    fn lifetime(&self) -> Option<Duration> {
        let time = |text: &Option<String>| text.as_ref()?.parse::<jiff::Timestamp>().ok();
        time(&self.expiration_time)?.duration_since(time(&self.create_time)?).try_into().ok()
    }
}

impl Consul {
    /// Logs in at an auth method, without the node's own token. `now` is the node's time.
    pub async fn log_in(&self, method: &str, jwt: &str, alloc: AllocId, now: Timestamp) -> Result<Token, ConsulError> {
        let meta = json!({"requested_by": "drover", "allocation": alloc.to_string()});
        let request = json!({"AuthMethod": method, "BearerToken": jwt, "Meta": meta}).to_string();
        let body = self.anonymous().call(Method::POST, "/v1/acl/login", request.into()).await?;
        let response: LoginResponse = serde_json::from_slice(&body)?;
        let replace_at = response.lifetime().map(|lifetime| now + (lifetime / 3 * 2).max(REPLACE_AFTER_MIN));
        Ok(Token { secret: response.secret, replace_at })
    }

    /// Returns once a token nears its end, or Consul no longer knows it. `now` reads the node's clock.
    pub async fn wait_until_stale(&self, token: &Token, now: impl Fn() -> Timestamp) {
        let client = self.with_token(&token.secret);
        loop {
            let left = token.replace_at.map_or(Duration::MAX, |time| time.since(now()));
            sleep(left.min(CHECK_EVERY)).await;
            if left <= CHECK_EVERY {
                return;
            }
            if client.get::<IgnoredAny>("/v1/acl/token/self").await.is_err_and(|error| error.is_denial()) {
                return;
            }
        }
    }

    /// Ends a token, and tries for some minutes while Consul is away. A token that Consul denies has ended already.
    pub async fn log_out(&self, token: &Token) -> Result<(), ConsulError> {
        let client = self.with_token(&token.secret);
        let mut tries = 0;
        loop {
            tries += 1;
            match client.call(Method::POST, "/v1/acl/logout", Bytes::new()).await {
                Ok(_) => return Ok(()),
                Err(error) if error.is_denial() => return Ok(()),
                Err(error) if tries == LOGOUT_TRIES => return Err(error),
                Err(_) => sleep(LOGOUT_PAUSE).await,
            }
        }
    }
}
