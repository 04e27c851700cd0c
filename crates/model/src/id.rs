//! Identifiers: one type for each kind of thing, so that they cannot be mixed up.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use md5::{Digest, Md5};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A text that should have been a UUID.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an id: expected 32 hexadecimal digits in groups of 8-4-4-4-12")]
pub struct BadId(String);

/// The lowest and highest UUID whose text starts with `prefix`, if any can.
fn prefix_bounds(prefix: &str) -> Option<(Uuid, Uuid)> {
    let digits: String = prefix.chars().filter(|&c| c != '-').collect();
    let padded =
        |fill: &str| Uuid::try_parse(&(digits.clone() + &fill.repeat(32usize.checked_sub(digits.len())?))).ok();
    Some((padded("0")?, padded("f")?))
}

/// A hash that is the same in every release. It is for deriving ids, and is not secure against collisions.
pub(crate) fn hash(parts: &[&str]) -> u128 {
    let mut hasher = Md5::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    u128::from_be_bytes(hasher.finalize().into())
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        #[schemars(with = "String", inline, extend("format" = "uuid"))]
        pub struct $name(Uuid);

        impl $name {
            /// The id with these bits. For a fresh id, the caller supplies random ones.
            pub const fn from_bits(bits: u128) -> Self {
                Self(Uuid::from_u128(bits))
            }

            /// An id that depends only on `parts`.
            pub fn derived(parts: &[&str]) -> Self {
                Self::from_bits(hash(parts))
            }

            pub const fn bits(self) -> u128 {
                self.0.as_u128()
            }

            /// The first eight characters, as people see it.
            pub fn short(self) -> String {
                format!("{:08x}", self.bits() >> 96)
            }

            /// Every id whose text starts with `prefix`; `None` if no id can.
            pub fn with_prefix(prefix: &str) -> Option<std::ops::RangeInclusive<Self>> {
                prefix_bounds(prefix).map(|(low, high)| Self(low)..=Self(high))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                Uuid::try_parse(text).map(Self).map_err(|_| BadId(text.to_owned()))
            }
        }
    )*};
}

ids! {
    /// An allocation.
    AllocId;
    /// An evaluation.
    EvalId;
    /// A deployment.
    DeploymentId;
    /// A client node.
    NodeId;
    /// A member of the Raft cluster. A wiped server gets a new one.
    ServerId;
    /// A cluster, from its first election on.
    ClusterId;
    /// The public id of an ACL token.
    AccessorId;
    /// An ACL role.
    RoleId;
    /// A scaling policy.
    PolicyId;
    /// A root key.
    KeyId;
    /// One acquisition of a variable's lock. Knowing this id is what proves that one holds the lock.
    LockId;
    /// A host volume.
    VolumeId;
    /// A claim of a group's index on a volume or a sticky disk.
    ClaimId;
    /// One attempt to move volumes to another node.
    MoveId;
}

/// For tests, where small numbers are easier to follow than UUIDs.
impl From<u64> for ServerId {
    fn from(number: u64) -> Self {
        Self::from_bits(number.into())
    }
}

/// A job's namespace and id. Keys sort in that order, and are cheap to clone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct JobKey {
    pub namespace: Arc<str>,
    pub id: Arc<str>,
}

impl JobKey {
    pub fn new(namespace: &str, id: &str) -> Self {
        Self { namespace: namespace.into(), id: id.into() }
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            crate::DEFAULT_NAMESPACE => f.write_str(&self.id),
            namespace => write!(f, "{} (namespace {namespace})", self.id),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_covers_exactly_the_ids_that_start_with_it() {
        let id: AllocId = "0a1b2c3d-4e5f-6071-8293-a4b5c6d7e8f9".parse().unwrap();
        assert_eq!(id.short(), "0a1b2c3d");
        for prefix in ["", "0", "0a1b2c3d", "0a1b2c3d-4e", &id.to_string()] {
            assert!(AllocId::with_prefix(prefix).unwrap().contains(&id), "{prefix}");
        }
        assert!(!AllocId::with_prefix("0a2").unwrap().contains(&id));
        assert_eq!(AllocId::with_prefix("web"), None);
        assert_eq!(AllocId::with_prefix(&"0".repeat(33)), None);
    }
}
