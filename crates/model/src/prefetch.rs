//! Fetching a replacement's images on its node, before the allocation that it replaces is stopped.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::version::Revision;
use crate::{AllocId, NodeId};

/// How many other nodes are tried when one fails to get an image.
pub const OTHER_NODES_MAX: usize = 8;

/// The images that a running allocation's replacement needs, and the node that is to have them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Prefetch {
    /// The allocation that is to be replaced. It runs on meanwhile, and its replacement holds no resources yet.
    pub alloc: AllocId,
    /// The version that the replacement will run.
    pub revision: Revision,
    pub node: NodeId,
    pub status: PrefetchStatus,
    /// The nodes that have failed to get an image. `node` is among them once no other is left to try.
    pub failed_on: Vec<NodeId>,
}

/// How far a node has got with a [`Prefetch`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PrefetchStatus {
    Pending,
    /// The last attempt failed for this reason, which may pass.
    Failing(String),
    /// No attempt will succeed until somebody changes the job or the registry.
    Refused(String),
    Done,
}

impl PrefetchStatus {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failing(_) | Self::Refused(_))
    }
}

impl Prefetch {
    /// Whether the search for a node that can get the images is over.
    pub fn is_on_last_node(&self) -> bool {
        self.failed_on.contains(&self.node) || self.failed_on.len() > OTHER_NODES_MAX
    }

    pub fn needs_another_node(&self) -> bool {
        self.status.is_failure() && !self.is_on_last_node()
    }

    /// Whether the image was refused, and no other node is left to try.
    pub fn is_refused(&self) -> bool {
        matches!(self.status, PrefetchStatus::Refused(_)) && self.is_on_last_node()
    }
}

/// A [`Prefetch`], as `why` shows it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PrefetchWhy {
    /// The node's name.
    pub node: String,
    pub status: PrefetchStatus,
}

impl fmt::Display for PrefetchWhy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "It is not stopped until {} has the images of its replacement", self.node)?;
        match &self.status {
            PrefetchStatus::Pending | PrefetchStatus::Done => f.write_str("."),
            PrefetchStatus::Failing(why) => write!(f, ". The node keeps trying: {why}"),
            PrefetchStatus::Refused(why) => write!(f, ": {why}"),
        }
    }
}
