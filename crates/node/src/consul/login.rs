//! Exchanges a workload identity for a Consul token.
//!
//! Each token is on record in its allocation's folder, out of the tasks' reach. So the next agent goes on with the same
//! one, and whichever agent sees the allocation end can log it out.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use drover_model::{AllocId, Timestamp};
use drover_protocol::secret::digest;
use drover_protocol::uplink::Unreachable;
use hyper::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{ANONYMOUS, Consul, ConsulError};
use crate::blocking::blocking;
use crate::site::{Site, now};

/// No task has this name, so the safe of this name is the group's.
const GROUP: &str = "";
/// How often Consul is asked whether it still knows a token.
const CHECK_EVERY: Duration = Duration::from_secs(60);
const KEPT_MIN: Duration = Duration::from_secs(1);
const LOGOUT_TRIES: u32 = 10;
const LOGOUT_PAUSE: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoginError {
    #[error("its identity for Consul cannot be had: {0}")]
    Unsigned(#[from] Unreachable),
    #[error("the login at the auth method {method:?} fails: {cause}")]
    Consul { method: String, cause: ConsulError },
    #[error("its Consul token cannot be recorded: {0}")]
    Record(#[from] io::Error),
}

impl LoginError {
    pub(crate) fn is_denial(&self) -> bool {
        matches!(self, Self::Consul { cause, .. } if cause.is_denial())
    }
}

/// It has no `Debug`, since it is a secret.
#[derive(Serialize, Deserialize)]
pub(crate) struct Token {
    pub secret: String,
    /// When two thirds of its life are over, if its auth method has a `MaxTokenTTL`.
    replace_at: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Issued {
    #[serde(rename = "SecretID")]
    secret: String,
    create_time: Option<String>,
    expiration_time: Option<String>,
}

impl Issued {
    /// Both times are Consul's, whose clock may differ from the node's.
    fn lifetime(&self) -> Option<Duration> {
        let time = |text: &Option<String>| text.as_ref()?.parse::<jiff::Timestamp>().ok();
        time(&self.expiration_time)?.duration_since(time(&self.create_time)?).try_into().ok()
    }
}

/// A task or a service that logs in.
pub(crate) struct Login<'a> {
    pub site: &'a Site,
    pub consul: &'a Consul,
    pub alloc: AllocId,
    /// Empty for a service of the group.
    pub task: &'a str,
    /// The name by which the servers sign it.
    pub identity: String,
    /// A service's number in its allocation's roster.
    pub service: Option<u32>,
}

impl Login<'_> {
    /// The token on record, or else a new one.
    pub(crate) async fn token(&self) -> Result<Token, LoginError> {
        let path = self.record();
        if let Some(token) = blocking(move || read(&path)).await {
            return Ok(token);
        }
        let config = self.site.config.consul.as_ref();
        let method =
            config.map(|it| if self.service.is_some() { &it.service_auth_method } else { &it.task_auth_method });
        let method = method.cloned().unwrap_or_default();
        let jwt = self.site.uplink.sign(self.alloc, self.task, &self.identity).await?;
        let meta = json!({"requested_by": "drover", "allocation": self.alloc.to_string()});
        let request = json!({"AuthMethod": method, "BearerToken": jwt, "Meta": meta}).to_string();
        let log_in = async {
            let answer = self.consul.with_token(ANONYMOUS).call(Method::POST, "/v1/acl/login", request.into()).await?;
            Ok(serde_json::from_slice::<Issued>(&answer)?)
        };
        let issued = log_in.await.map_err(|cause| LoginError::Consul { method, cause })?;
        let replace_at = issued.lifetime().map(|lifetime| now() + (lifetime / 3 * 2).max(KEPT_MIN));
        let token = Token { secret: issued.secret, replace_at };
        let folders = self.site.folders(self.alloc);
        let path = self.record();
        Ok(blocking(move || folders.make_safe(GROUP).and_then(|()| write(&path, &token)).map(|()| token)).await?)
    }

    /// Returns once the token nears its end or Consul no longer knows it, and takes it off the record.
    pub(crate) async fn outlast(&self, token: &Token) {
        let own = self.consul.with_token(&token.secret);
        loop {
            let left = token.replace_at.map_or(Duration::MAX, |at| at.since(now()));
            sleep(left.min(CHECK_EVERY)).await;
            if left <= CHECK_EVERY || own.get::<Value>("/v1/acl/token/self").await.is_err_and(|it| it.is_denial()) {
                break;
            }
        }
        let path = self.record();
        blocking(move || fs::remove_file(path)).await.ok();
    }

    fn record(&self) -> PathBuf {
        let subject = json!([self.task, self.identity, self.service]).to_string();
        self.site.folders(self.alloc).safe(GROUP).join(hex::encode(digest(subject.as_bytes()).0))
    }
}

/// Ends the tokens of an allocation that is over. It waits for the disk, and not for Consul.
pub(crate) async fn log_out_all(site: &Site, alloc: AllocId) {
    let Some(consul) = site.services.consul_client() else { return };
    let Ok(records) = fs::read_dir(site.folders(alloc).safe(GROUP)) else { return };
    let take = |path: PathBuf| read(&path).inspect(|_| drop(fs::remove_file(&path)));
    let tokens: Vec<_> = blocking(move || records.flatten().filter_map(|entry| take(entry.path())).collect()).await;
    for token in tokens {
        tokio::spawn(log_out(consul.with_token(&token.secret), alloc));
    }
}

async fn log_out(consul: Consul, alloc: AllocId) {
    for _ in 0..LOGOUT_TRIES {
        match consul.call(Method::POST, "/v1/acl/logout", Bytes::new()).await {
            Err(error) if !error.is_denial() => sleep(LOGOUT_PAUSE).await,
            _ => return,
        }
    }
    tracing::warn!("a Consul token of allocation {} could not be logged out", alloc.short());
}

fn read(path: &Path) -> Option<Token> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// A record that a crash leaves half written reads as none, which costs only another login.
fn write(path: &Path, token: &Token) -> io::Result<()> {
    let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(&serde_json::to_vec(token)?)
}
