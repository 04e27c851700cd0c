//! The file that holds a node's key and its membership of the cluster.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use drover_protocol::secret::random;
use drover_protocol::uplink::Membership;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::files;

pub(super) const FILE: &str = "identity.json";
const FORMAT: u32 = 1;

/// Whoever has a copy of these can act as the node.
#[derive(Serialize, Deserialize)]
pub(super) struct NodeCredentials {
    format: u32,
    pub key: [u8; 32],
    pub membership: Option<Membership>,
}

impl NodeCredentials {
    /// Makes a new key if there is no file.
    pub(super) fn open(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Some(text) = files::read(path)? else {
            let new = Self { format: FORMAT, key: random(), membership: None };
            return new.save(path).map(|()| new);
        };
        let read = || {
            let Versioned { format } = serde_json::from_str(&text)?;
            ensure!(format <= FORMAT, "it has format {format}: run a newer drover");
            Ok(serde_json::from_str(&text)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn save(&self, path: &Path) -> Result<()> {
        files::write(path, 0o600, &serde_json::to_string(self)?)
    }

    /// Saves each new membership. A failure is not worth stopping for: the cluster knows the key, and issues another.
    pub(super) async fn keep_saved(mut self, path: PathBuf, mut membership: watch::Receiver<Option<Membership>>) {
        while membership.changed().await.is_ok() {
            self.membership = membership.borrow_and_update().clone();
            if let Err(error) = tokio::task::block_in_place(|| self.save(&path)) {
                tracing::error!("{error:#}");
            }
        }
    }
}
