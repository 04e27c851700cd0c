//! Follows a secret in Vault, which has no blocking queries: it is read again when its lease or its time is up.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::input::{Answer, Input};
use drover_protocol::root_key::unix_seconds;
use drover_protocol::secret::digest;
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use super::{Asker, Teller};
use crate::blocking::blocking;
use crate::site::{Site, now};
use crate::stage::{Access, Place};
use crate::vault::{Session, VaultError, keep_renewed, seconds};

/// For a secret with no lease and no `ttl` item.
const REREAD_EVERY: Duration = Duration::from_secs(5 * 60);
const REREAD_MIN: Duration = Duration::from_secs(1);
const RENEW_RETRY: Duration = Duration::from_secs(2);

pub(super) async fn follow(site: &Site, input: &Input, mut teller: Teller) {
    let Some(asker) = teller.asker() else { return };
    let held = site.held.get(asker.work.id(), &asker.task);
    let Some(mut held) = held.filter(|held| held.borrow().vault.is_some()) else {
        return teller.tell(Answer::Denied("the task has no `vault` block".into()));
    };
    loop {
        let Some(session) = held.borrow().vault.clone() else { return };
        let record = Record::new(site, &asker, input, &session);
        let follow = async {
            if let Some((secret, age)) = record.recall().await {
                teller.tell(Answer::Found(secret.clone()));
                outlast(&session, &secret, Some(age)).await;
            }
            loop {
                match read(&session, input).await {
                    Ok(mut secret) => {
                        // It differs each time, and would make the same secret look like news.
                        secret["request_id"].take();
                        record.keep(&secret).await;
                        teller.tell(Answer::Found(secret.clone()));
                        outlast(&session, &secret, None).await;
                    }
                    Err(error) => teller.fail(error.answer()).await,
                }
            }
        };
        // A lease ends with the token that took it.
        let replaced = async {
            held.wait_for(|held| held.vault.as_ref().is_none_or(|it| it.token != session.token)).await.is_ok()
        };
        tokio::select! {
            () = follow => {}
            is_held = replaced => if !is_held {
                return;
            },
        }
    }
}

async fn read(session: &Session, input: &Input) -> Result<Value, VaultError> {
    let (Input::Secret { path, .. } | Input::Secrets { path }) = input else { return Ok(json!({})) };
    let is_list = matches!(input, Input::Secrets { .. });
    let versioned = session.versioned(path, if is_list { "metadata" } else { "data" }).await?;
    let path = versioned.as_ref().unwrap_or(path);
    let answer = match input {
        Input::Secret { data, .. } if data.is_empty() => session.get(path).await,
        Input::Secret { data, .. } => {
            let data: Map<_, _> = data.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
            session.put(path, &if versioned.is_some() { json!({ "data": data }) } else { data.into() }).await
        }
        _ => match session.get(&format!("{path}?list=true")).await {
            Err(error) if error.answer() == Answer::Absent => Ok(Value::Null),
            listed => listed,
        },
    };
    answer.map(|json| if json.is_object() { json } else { json!({}) })
}

/// Returns when it is time to read it again. It has an `age` if an earlier agent read it.
async fn outlast(session: &Session, secret: &Value, age: Option<Duration>) {
    let (lease, auth) = (&secret["lease_id"], &secret["auth"]);
    let (length, token_length) = (seconds(&secret["lease_duration"]), seconds(&auth["lease_duration"]));
    if is_leased(secret) && !length.is_zero() {
        let (asked, renewable) =
            (json!({"lease_id": lease, "increment": length.as_secs()}), secret["renewable"] == true);
        let renew = || async { Ok(seconds(&session.put("sys/leases/renew", &asked).await?["lease_duration"])) };
        let left = match age {
            Some(_) if renewable => loop {
                // Only Vault knows what is left of it, and its silence is no reason to replace it.
                match renew().await {
                    Err(error) if !VaultError::is_verdict(&error) => sleep(RENEW_RETRY).await,
                    left => break left.unwrap_or_default(),
                }
            },
            _ => length.saturating_sub(age.unwrap_or_default()),
        };
        keep_renewed(left, renewable, renew).await;
    } else if let Some(token) = auth["client_token"].as_str().filter(|_| !token_length.is_zero()) {
        let left = token_length.saturating_sub(age.unwrap_or_default());
        Session { token: token.into(), ..session.clone() }.keep_token(left, auth["renewable"] == true).await;
    } else {
        sleep(shelf_life(secret, unix_seconds(now())).max(REREAD_MIN)).await;
    }
}

fn is_leased(secret: &Value) -> bool {
    secret["lease_id"].as_str().is_some_and(|lease| !lease.is_empty())
}

/// A secret that Vault made on request, kept among the task's secrets: asking again after the agent's restart would make
/// another, and disturb the task.
struct Record {
    place: Option<Place>,
    /// Stands for the token that the secret belongs to.
    owner: String,
}

impl Record {
    fn new(site: &Site, asker: &Asker, input: &Input, session: &Session) -> Self {
        let name = URL_SAFE_NO_PAD.encode(digest(json!(input).to_string().as_bytes()).0);
        let place = Place::new(&site.folders(asker.work.id()), &asker.task, &format!("secrets/.vault/{name}"));
        Self { place: place.ok(), owner: digest(session.token.as_bytes()).short() }
    }

    async fn keep(&self, secret: &Value) {
        let is_made = is_leased(secret)
            || secret["auth"].is_object()
            || secret["data"]["expiration"].is_number() && secret["data"]["certificate"].is_string();
        if let Some(place) = self.place.clone().filter(|_| is_made) {
            let text = json!((&self.owner, now(), secret)).to_string();
            blocking(move || place.write(text.as_bytes(), Access { mode: 0o600, uid: None, gid: None })).await.ok();
        }
    }

    async fn recall(&self) -> Option<(Value, Duration)> {
        let place = self.place.clone()?;
        let (owner, at, secret): (String, _, _) =
            serde_json::from_slice(&blocking(move || place.read()).await.ok()?).ok()?;
        (owner == self.owner).then(|| (secret, now().since(at)))
    }
}

/// Of a secret with no lease.
fn shelf_life(secret: &Value, now: i64) -> Duration {
    let data = &secret["data"];
    if let Some(expires) = data["expiration"].as_i64().filter(|_| data["certificate"].is_string()) {
        seconds(&expires.saturating_sub(now).into()) * 7 / 8
    } else if data["rotation_period"].is_number() || data["rotation_schedule"].is_string() {
        seconds(&data["ttl"]) + REREAD_MIN
    } else {
        Some(seconds(&secret["lease_duration"]))
            .filter(|hint| !hint.is_zero())
            .unwrap_or(REREAD_EVERY)
            .min(REREAD_EVERY)
    }
}
