//! The file that `operator snapshot save` writes.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use drover_model::alloc::Alloc;
use drover_model::trust::{Digest, Sealed};
use drover_model::{Format, Index, Timestamp};
use drover_protocol::ClusterKey;
use drover_state::State;
use serde::{Deserialize, Serialize};

use crate::store::envelope::{self, FormatError, Magic};
use crate::{Server, ServerError};

/// Marks an unencrypted [`Backup`]: a file from before format 3, or what a restore puts in the log.
const MAGIC: Magic = b"drvrback";
const ENCRYPTED_MAGIC: Magic = b"drvrseal";

#[derive(Serialize, Deserialize)]
struct Encrypted {
    summary: BackupSummary,
    backup: Sealed,
}

/// What a backup file shows without the cluster key.
#[derive(Debug, Serialize, Deserialize)]
pub struct BackupSummary {
    pub taken: Timestamp,
    pub index: Index,
    /// The fingerprint of the cluster key that is needed to restore the backup.
    pub key: Option<Digest>,
    pub jobs: usize,
    pub allocs: usize,
    pub nodes: usize,
}

impl BackupSummary {
    /// Reads the summary, and verifies the file's checksum.
    pub fn read(file: &[u8]) -> Result<Self, FormatError> {
        if file.starts_with(ENCRYPTED_MAGIC) {
            return envelope::unwrap(ENCRYPTED_MAGIC, file).map(|file: Encrypted| file.summary);
        }
        Backup::read(file).map(|backup| backup.summary())
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DecryptError {
    #[error("the snapshot {0}")]
    Format(#[from] FormatError),
    #[error(transparent)]
    Key(#[from] drover_protocol::WrongClusterKey),
}

/// Returns the bytes for [`Backup::read`], from a file of any format.
pub(crate) fn decrypt(file: Bytes, key: &ClusterKey) -> Result<Bytes, DecryptError> {
    if !file.starts_with(ENCRYPTED_MAGIC) {
        return Ok(file);
    }
    let Encrypted { backup, .. } = envelope::unwrap(ENCRYPTED_MAGIC, &file)?;
    drop(file);
    Ok(key.open(&backup)?.into())
}

impl Server {
    /// The file for `backup`, encrypted under the cluster key that its secrets need anyway. While any server is on
    /// format 2 the file is unencrypted, so that that release can restore it.
    pub fn save_snapshot(&self, backup: &Backup) -> Result<Bytes, ServerError> {
        let failed = |cause: &dyn std::fmt::Display| ServerError::Failed(format!("cannot make a snapshot: {cause}"));
        let key = backup.key().ok_or(ServerError::NoLeader)?;
        let plain = backup.to_bytes().map_err(|cause| failed(&cause))?;
        let format = backup.state.format();
        if format < Format::Three {
            return Ok(plain);
        }
        let sealed = self.config.key.seal_under(key, &plain).map_err(|cause| failed(&cause))?;
        drop(plain);
        let file = Encrypted { summary: backup.summary(), backup: sealed };
        envelope::wrap(ENCRYPTED_MAGIC, format, &file).map_err(|cause| failed(&cause))
    }
}

/// The cluster's whole state. It names no server, so it can be restored onto any.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backup {
    pub taken: Timestamp,
    pub state: Arc<State>,
}

impl Backup {
    pub(crate) fn read(bytes: &[u8]) -> Result<Self, FormatError> {
        envelope::unwrap(MAGIC, bytes)
    }

    pub(crate) fn to_bytes(&self) -> io::Result<Bytes> {
        envelope::wrap(MAGIC, self.state.format(), self)
    }

    /// The fingerprint of the cluster key that is needed to restore the backup.
    pub fn key(&self) -> Option<Digest> {
        Some(self.state.cluster()?.authority_key.key)
    }

    fn summary(&self) -> BackupSummary {
        BackupSummary {
            taken: self.taken,
            index: self.state.index(),
            key: self.key(),
            jobs: self.state.jobs().count(),
            allocs: self.state.allocs(..).count(),
            nodes: self.state.nodes(..).count(),
        }
    }

    /// The allocations that are live in `present`, and that restoring this backup would stop.
    pub fn would_stop<'a>(&'a self, present: &'a State) -> impl Iterator<Item = &'a Arc<Alloc>> {
        let kept = |alloc: &Alloc| self.state.alloc(alloc.id).is_some_and(|then| then.is_live());
        present.allocs(..).filter(move |alloc| alloc.is_live() && !kept(alloc))
    }
}
