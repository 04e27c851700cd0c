//! The file that `operator snapshot save` writes.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use drover_model::Timestamp;
use drover_model::alloc::Alloc;
use drover_model::trust::Digest;
use drover_state::State;
use serde::{Deserialize, Serialize};

use crate::store::envelope::{self, FormatError, Magic};

const MAGIC: Magic = b"drvrback";

/// The cluster's whole state. It names no server, so it can be restored onto any.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backup {
    pub taken: Timestamp,
    pub state: Arc<State>,
}

impl Backup {
    pub fn read(bytes: &[u8]) -> Result<Self, FormatError> {
        envelope::unwrap(MAGIC, bytes)
    }

    pub fn to_bytes(&self) -> io::Result<Bytes> {
        envelope::wrap(MAGIC, self.state.format(), self)
    }

    /// The fingerprint of the cluster key that restoring it takes.
    pub fn key(&self) -> Option<Digest> {
        Some(self.state.cluster()?.authority_key.key)
    }

    /// The work that runs in `present` and that restoring would stop.
    pub fn would_stop<'a>(&'a self, present: &'a State) -> impl Iterator<Item = &'a Arc<Alloc>> {
        let kept = |alloc: &Alloc| self.state.alloc(alloc.id).is_some_and(|then| then.is_live());
        present.allocs(..).filter(move |alloc| alloc.is_live() && !kept(alloc))
    }
}
