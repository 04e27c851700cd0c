//! What the cluster remembers about who may join it. The cryptography is `drover-protocol`'s.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{ClusterId, Timestamp};

/// A SHA-256 hash: of a public key, which names the key, or of a secret, which recognises it.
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

/// What makes a set of servers one cluster. The first leader writes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub id: ClusterId,
    /// The Raft log that this state lives in. A recovery, or a restore onto new servers, moves it to another.
    #[serde(rename = "lineage")]
    pub incarnation: ClusterId,
    /// Rises with each such move. A node never goes back to an earlier one, whose servers may yet come to life.
    pub epoch: Timestamp,
    /// The newest log format that every server reads. A leader writes nothing newer.
    pub version: u32,
    /// The certificate authority's certificate, as DER.
    pub certificate: Bytes,
    pub certificate_expires: Timestamp,
    pub authority_key: Sealed,
    /// Certificates that lead from earlier keys of the authority to this one, the newest first: each is signed by the
    /// key in the next. There are none until the key is rotated, which needs format 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cross_signed: Vec<Bytes>,
}

/// What an introduction token admits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Introduction {
    pub pool: Option<String>,
    pub node_name: Option<String>,
    pub expires: Timestamp,
}

/// What the holder of one key may be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    /// The name that it first gave, by which it can be found once its node has been collected.
    pub joined_as: String,
    pub pool: String,
    pub node_name: Option<String>,
    /// How many nodes it speaks for: one, unless it is a simulator.
    #[serde(rename = "seats")]
    pub node_count: u32,
}
