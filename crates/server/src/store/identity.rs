//! A server's identity. It is stored beside the log, so a server that has lost its log has lost its vote too.

use std::io;

use drover_model::{ClusterId, ServerId};
use serde::{Deserialize, Serialize};

use super::Disk;
use super::envelope::{self, Magic};
use crate::StartError;

pub(super) const FILE: &str = "identity";
const MAGIC: Magic = b"drvr-who";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredIdentity {
    pub(crate) id: ServerId,
    /// Names the Raft log that the server follows, once it has bootstrapped or joined one. It never follows another.
    ///
    /// This is not the id in the cluster's state, which a restored backup carries over to a new log.
    #[serde(rename = "lineage")]
    pub(crate) incarnation: Option<ClusterId>,
}

impl StoredIdentity {
    pub(crate) async fn load(disk: &dyn Disk) -> Result<Option<Self>, StartError> {
        let read = |bytes: bytes::Bytes| envelope::unwrap(MAGIC, &bytes);
        disk.read(FILE).await?.map(read).transpose().map_err(|cause| StartError::Format { file: FILE, cause })
    }

    pub(crate) async fn save(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.replace(FILE, envelope::wrap(MAGIC, drover_model::Format::One, self)?).await
    }
}
