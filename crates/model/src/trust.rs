//! What the cluster stores about who may join it. The cryptography is in `drover-protocol`.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{ClusterId, Timestamp};

/// A SHA-256 hash: the fingerprint of a public key, or what a secret is checked against.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "Bytes", try_from = "Bytes")]
pub struct Digest(pub [u8; 32]);

impl From<Digest> for Bytes {
    fn from(digest: Digest) -> Self {
        Self::copy_from_slice(&digest.0)
    }
}

impl TryFrom<Bytes> for Digest {
    type Error = std::array::TryFromSliceError;

    fn try_from(bytes: Bytes) -> Result<Self, Self::Error> {
        bytes[..].try_into().map(Self)
    }
}

impl Digest {
    /// The first eight hexadecimal digits, for messages.
    pub fn short(&self) -> String {
        self.0[..4].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.short())
    }
}

/// A secret, encrypted under a cluster key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    /// The fingerprint of the key that opens it.
    pub key: Digest,
    pub bytes: Bytes,
}

/// A cluster's identity and certificate authority. The first leader writes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub id: ClusterId,
    /// Identifies the Raft log that holds this state. A recovery, or a restore onto new servers, starts a new one.
    #[serde(rename = "lineage")]
    pub incarnation: ClusterId,
    /// Rises with each incarnation. A node never returns to an earlier epoch, whose servers might be started again.
    pub epoch: Timestamp,
    /// The newest log format that every server reads. A leader writes nothing newer.
    pub version: u32,
    /// The certificate authority's certificate, as DER.
    pub certificate: Bytes,
    pub certificate_expires: Timestamp,
    /// The certificate authority's private key.
    pub authority_key: Sealed,
    /// Certificates that lead from earlier keys of the authority to this one, the newest first: each is signed by the
    /// key in the next. There are none until the key is rotated, which needs format 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cross_signed: Vec<Bytes>,
}

/// Which nodes an introduction token admits, and until when.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Introduction {
    pub pool: Option<String>,
    pub node_name: Option<String>,
    pub expires: Timestamp,
}

/// Which nodes the holder of one key may register as.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    /// The name that the node joined with, by which the key can be found after the node is garbage collected.
    pub joined_as: String,
    pub pool: String,
    pub node_name: Option<String>,
    /// How many nodes the key may register: one, unless it belongs to a simulator.
    #[serde(rename = "seats")]
    pub node_count: u32,
}
