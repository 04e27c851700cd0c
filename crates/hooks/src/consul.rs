//! The node's Consul agent, and the exchange of a workload identity for one of its tokens.
//!
//! Each token is recorded in its allocation's directory, out of the tasks' reach. So the next agent goes on with the same
//! token, and whichever agent sees the allocation end can log it out.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_consul::{Consul, ConsulConfig, ConsulConfigError, ConsulError, Token};
use drover_fs::blocking;
use drover_model::AllocId;
use drover_model::input::{ConsulQuery, InputAnswer};
use drover_protocol::secret::digest;
use drover_protocol::uplink::{Unreachable, Uplink};
use drover_storage::AllocDir;
use serde_json::json;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::env::AllocRef;

/// No task has this name, so the credentials directory of this name is the group's.
const GROUP: &str = "";
pub(crate) const DISABLED: &str = "this node's settings switch Consul off";

/// The Consul agent that a node's settings name, if they name one.
#[derive(Default)]
pub struct ConsulAgent {
    configured: Option<(Consul, ConsulConfig)>,
    is_in_use: OnceCell<bool>,
}

impl ConsulAgent {
    /// How long a starting node waits for Consul.
    pub const FIRST_ANSWER_MAX: Duration = Duration::from_secs(1);

    /// Contacts nothing.
    pub fn new(config: Option<ConsulConfig>) -> Result<Self, ConsulConfigError> {
        let configured = config.map(|config| Consul::new(&config).map(|client| (client, config))).transpose()?;
        Ok(Self { configured, is_in_use: OnceCell::new() })
    }

    /// The client with the node's own token, whether or not Consul answered when the node started.
    pub fn client(&self) -> Option<&Consul> {
        Some(&self.configured.as_ref()?.0)
    }

    pub fn config(&self) -> Option<&ConsulConfig> {
        Some(&self.configured.as_ref()?.1)
    }

    /// The client, unless the node does without Consul. That is decided once, so that no service changes its catalog.
    pub async fn client_if_in_use(&self) -> Option<&Consul> {
        let (client, config) = self.configured.as_ref()?;
        let decide = async || {
            if !config.optional {
                return true;
            }
            let answer = timeout(Self::FIRST_ANSWER_MAX, client.ping()).await;
            let is_absent = matches!(answer, Err(_) | Ok(Err(ConsulError::Unreachable { .. })));
            if is_absent {
                tracing::info!("no Consul answers, so `consul` services go to drover's own catalog");
            }
            !is_absent
        };
        self.is_in_use.get_or_init(decide).await.then_some(client)
    }

    pub(crate) fn is_known_to_be_in_use(&self) -> bool {
        self.is_in_use.get() == Some(&true)
    }

    /// What Consul says now, for a job's plan. There are no answers if the job would need a token of its own.
    pub async fn query_for_plan(&self, is_trusted: bool, queries: Vec<ConsulQuery>) -> Vec<InputAnswer> {
        match self.client().map(|client| client.for_job(is_trusted)) {
            None => vec![InputAnswer::Unreachable(DISABLED.into()); queries.len()],
            Some(Ok(client)) => client.query_all(queries).await,
            Some(Err(_)) => Vec::new(),
        }
    }

    /// Ends the tokens of an allocation that is over. This waits for the disk, and not for Consul.
    pub(crate) async fn log_out_all(&self, alloc: AllocId, dir: AllocDir) {
        let Some(client) = self.client() else { return };
        let Ok(records) = fs::read_dir(dir.credentials(GROUP)) else { return };
        let take = |path: PathBuf| read_token(&path).inspect(|_| drop(fs::remove_file(&path)));
        let tokens: Vec<_> = blocking(move || records.flatten().filter_map(|entry| take(entry.path())).collect()).await;
        for token in tokens {
            let client = client.clone();
            tokio::spawn(async move {
                if client.log_out(&token).await.is_err() {
                    tracing::warn!("a Consul token of allocation {} could not be logged out", alloc.short());
                }
            });
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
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

/// A task or a service that logs in to Consul.
pub struct ConsulLogin {
    pub client: Consul,
    pub auth_method: String,
    pub uplink: Uplink,
    pub alloc: AllocRef,
    /// Empty for a service of the group.
    pub task: String,
    /// The name by which the servers sign the identity.
    pub identity: String,
    /// A service's serial number in its allocation.
    pub service: Option<u32>,
}

impl ConsulLogin {
    /// The recorded token, or else a new one.
    pub async fn token(&self) -> Result<Token, LoginError> {
        let path = self.record();
        if let Some(token) = blocking(move || read_token(&path)).await {
            return Ok(token);
        }
        let jwt = self.uplink.sign(self.alloc.id(), &self.task, &self.identity).await?;
        let token = self.client.log_in(&self.auth_method, &jwt, self.alloc.id(), self.alloc.now()).await;
        let token = token.map_err(|cause| LoginError::Consul { method: self.auth_method.clone(), cause })?;
        let dir = self.alloc.dir();
        let path = self.record();
        blocking(move || {
            dir.create_credentials(GROUP)?;
            write_token(&path, &token)?;
            Ok(token)
        })
        .await
    }

    /// Returns once the token nears its end or Consul no longer knows it, and removes its record.
    pub async fn wait_until_stale(&self, token: &Token) {
        self.client.wait_until_stale(token, || self.alloc.now()).await;
        let path = self.record();
        blocking(move || fs::remove_file(path)).await.ok();
    }

    fn record(&self) -> PathBuf {
        let subject = json!([self.task, self.identity, self.service]).to_string();
        self.alloc.dir().credentials(GROUP).join(hex::encode(digest(subject.as_bytes()).0))
    }
}

fn read_token(path: &Path) -> Option<Token> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// A record that a crash leaves half written reads as none, which costs only another login.
fn write_token(path: &Path, token: &Token) -> io::Result<()> {
    let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(&serde_json::to_vec(token)?)
}
