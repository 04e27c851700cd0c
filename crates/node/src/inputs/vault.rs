//! Follows a secret in Vault, which has no blocking queries: it is read again when its lease or its time is up.
//!
//! A task gets only what its own token has read. But of all the tasks that use one secret of a KV store, only one keeps
//! the [`Lookout`] for it, and the others read it again when that one finds a change.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use drover_model::input::{Input, InputAnswer};
use drover_model::trust::Digest;
use drover_protocol::root_key::unix_seconds;
use drover_protocol::secret::digest;
use serde_json::{Map, Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::lease::{self, Record};
use super::{Teller, retry_pause};
use crate::site::{Site, now};
use crate::vault::{Mount, Session, VaultError, seconds};

/// For a secret with no lease and no `ttl` item.
const REREAD_EVERY: Duration = Duration::from_secs(5 * 60);
const REREAD_MIN: Duration = Duration::from_secs(1);

/// Vault's namespace, and what is read in it.
type Subject = (Option<String>, Input);

#[derive(Default)]
pub(super) struct Lookouts(Mutex<HashMap<Subject, Weak<Lookout>>>);

#[derive(Default)]
struct Lookout {
    duty: tokio::sync::Mutex<()>,
    /// Stands for what was found last.
    found: watch::Sender<Option<Digest>>,
}

impl Lookouts {
    fn of(&self, session: &Session, input: &Input) -> Arc<Lookout> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() == all.capacity() {
            all.retain(|_, lookout| lookout.strong_count() > 0);
        }
        let known = all.entry((session.namespace.clone(), input.clone())).or_default();
        let lookout = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lookout);
        lookout
    }
}

pub(super) async fn follow(site: &Site, input: &Input, mut teller: Teller) {
    let Some(asker) = teller.asker() else { return };
    let held = site.held.get(asker.work.id(), &asker.task);
    let Some(mut held) = held.filter(|held| held.borrow().vault.is_some()) else {
        return teller.tell(InputAnswer::Denied("the task has no `vault` block".into()));
    };
    loop {
        let Some(session) = held.borrow().vault.clone() else { return };
        let (record, lookout) = (Record::new(site, &asker, input, &session), site.inputs.lookouts.of(&session, input));
        // A lease ends with the token that took it.
        let replaced = async {
            held.wait_for(|held| held.vault.as_ref().is_none_or(|it| it.token != session.token)).await.is_ok()
        };
        tokio::select! {
            _ = follow_with(&session, input, &record, &lookout, &mut teller) => {}
            is_held = replaced => if !is_held {
                return;
            },
        }
    }
}

async fn follow_with(
    session: &Session,
    input: &Input,
    record: &Record,
    lookout: &Lookout,
    teller: &mut Teller,
) -> Infallible {
    if let Some((secret, age)) = record.recall().await {
        teller.tell(InputAnswer::Found(secret.clone()));
        outlast(session, &secret, Some(age)).await;
    }
    let (mut duty, mut found, mut was_roused, mut absences) = (None, lookout.found.subscribe(), false, 0);
    loop {
        found.mark_unchanged();
        let (secret, pause) = match read(session, input).await {
            (Ok(secret), Sharing::Common) if !lease::is_leased(&secret) => {
                absences = 0;
                let pause = shelf_life(&secret, unix_seconds(now()));
                (Some(secret), pause)
            }
            (Err(error), Sharing::Common) if error.answer() == InputAnswer::Absent => {
                absences += 1;
                (None, retry_pause(absences - 1))
            }
            (own, _) => {
                (duty, was_roused) = (None, false);
                match own {
                    Ok(secret) => {
                        record.keep(&secret).await;
                        teller.tell(InputAnswer::Found(secret.clone()));
                        outlast(session, &secret, None).await;
                    }
                    Err(error) => teller.fail(error.answer()).await,
                }
                continue;
            }
        };
        let (print, due) = (Some(digest(json!(secret).to_string().as_bytes())), Instant::now() + pause);
        teller.tell(secret.map_or(InputAnswer::Absent, InputAnswer::Found));
        // One that was roused rouses nobody, or two that are shown different things would never rest.
        if !was_roused {
            lookout.found.send_if_modified(|found| std::mem::replace(found, print) != print || duty.is_some());
        }
        let others_differ = async { while found.changed().await.is_ok() && *found.borrow_and_update() == print {} };
        let own_turn = async {
            if duty.is_none() {
                duty = Some(lookout.duty.lock().await);
            }
            sleep_until(due).await;
        };
        was_roused = tokio::select! {
            () = others_differ => true,
            () = own_turn => false,
        };
    }
}

/// Whether all who may read something are shown the same.
enum Sharing {
    Common,
    Own,
}

async fn read(session: &Session, input: &Input) -> (Result<Value, VaultError>, Sharing) {
    let (path, data) = match input {
        Input::Secret { path, data } => (path, Some(&data[..])),
        Input::Secrets { path } => (path, None),
        _ => return (Ok(json!({})), Sharing::Own),
    };
    let mount = match session.mount(path).await {
        Ok(mount) => mount,
        Err(error) => return (Err(error), Sharing::Own),
    };
    let versioned = mount.versioned(path, if data.is_none() { "metadata" } else { "data" });
    let path = versioned.as_ref().unwrap_or(path);
    let answer = match data {
        Some([]) => session.get(path).await,
        Some(data) => {
            let data: Map<_, _> = data.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
            session.put(path, &if versioned.is_some() { json!({ "data": data }) } else { data.into() }).await
        }
        None => match session.get(&format!("{path}?list=true")).await {
            Err(error) if error.answer() == InputAnswer::Absent => Ok(Value::Null),
            listed => listed,
        },
    };
    let tidy = |json: Value| {
        let mut secret = if json.is_object() { json } else { json!({}) };
        // It differs each time, and would make the same secret look like news.
        secret["request_id"].take();
        secret
    };
    let is_common = !matches!(mount, Mount::Other) && data.is_none_or(<[_]>::is_empty);
    (answer.map(tidy), if is_common { Sharing::Common } else { Sharing::Own })
}

/// Returns when it is time to read it again. It has an `age` if an earlier agent read it.
async fn outlast(session: &Session, secret: &Value, age: Option<Duration>) {
    if !lease::keep(session, secret, age).await {
        tokio::time::sleep(shelf_life(secret, unix_seconds(now()))).await;
    }
}

/// Of a secret with no lease.
fn shelf_life(secret: &Value, now: i64) -> Duration {
    let (data, hint) = (&secret["data"], seconds(&secret["lease_duration"]));
    let life = if let Some(expires) = data["expiration"].as_i64().filter(|_| data["certificate"].is_string()) {
        seconds(&expires.saturating_sub(now).into()) * 7 / 8
    } else if data["rotation_period"].is_number() || data["rotation_schedule"].is_string() {
        seconds(&data["ttl"]) + REREAD_MIN
    } else if hint.is_zero() {
        REREAD_EVERY
    } else {
        hint.min(REREAD_EVERY)
    };
    life.max(REREAD_MIN)
}
