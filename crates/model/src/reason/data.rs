//! Explains how an allocation's volumes and sticky disk affect where and when it runs.

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::NodeRef;
use super::text::{listed, wait};
use crate::volume::VolumeStatus;
use crate::{AllocId, ClaimId, VolumeId};

/// One fact about data that ties, delays or is left behind by an allocation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DataNote {
    /// `owner`, as in `db.main[0]`, runs only where this volume is. `nodes` are some of those that offer it.
    Volume { owner: String, claim: ClaimId, id: VolumeId, name: String, nodes: Vec<NodeRef>, access: VolumeAccess },
    /// `owner` runs only on the node of its sticky disk. `wait` is how long that holds, if the node is down.
    Disk { owner: String, claim: ClaimId, node: NodeRef, wait: Option<Duration> },
    /// `owner` started empty, and its old sticky disk is still in the directory of `alloc`.
    LeftBehind { owner: String, claim: ClaimId, alloc: AllocId, node: NodeRef },
    /// Nothing runs as `owner` now, and its data stays on `node`. `volume` is `None` for a sticky disk.
    Unused { owner: String, claim: ClaimId, node: NodeRef, volume: Option<String> },
    /// `alloc` may still be running, so its replacement waits: for at most `wait`, or else until its stop is confirmed.
    Unconfirmed { alloc: AllocId, node: NodeRef, volume: Option<String>, wait: Option<Duration> },
    /// The group starts once `alloc`, of a group that the same edit removed, has stopped.
    Renamed { alloc: AllocId, name: String },
    /// Containers of `owner` write to these paths or Docker volumes of `node`, and it leaves that node without them.
    PathsLeft { owner: String, node: NodeRef, paths: Vec<String> },
}

/// How a claimed volume can be reached.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum VolumeAccess {
    /// The volume is on one node, which is up. `failure` is why its latest move failed.
    Local {
        failure: Option<String>,
    },
    NodeDown,
    Shared,
    /// No node offers the volume any longer.
    NotOffered,
    MovingTo(NodeRef),
    Busy(VolumeStatus),
}

impl fmt::Display for DataNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let give_up = |claim: &ClaimId| format!("`drover volume claim delete {}`", claim.short());
        match self {
            Self::Volume { owner, claim, id, name, nodes, access } => {
                write!(f, "The data of {owner} is in volume {name:?}")?;
                if !nodes.is_empty() {
                    write!(f, " on {}", listed(nodes.iter().map(|node| &node.name), "and"))?;
                }
                let id = id.short();
                match access {
                    VolumeAccess::MovingTo(node) => {
                        let cancel = format!("`drover volume move -cancel {id}` calls that off");
                        return write!(f, ", which is being moved to {}. It goes on there; {cancel}.", node.name);
                    }
                    VolumeAccess::Busy(status) => return write!(f, ", which is {status}."),
                    VolumeAccess::Local { failure } => {
                        f.write_str(", so it runs only there.")?;
                        if let Some(failure) = failure {
                            write!(f, " The volume's last move failed: {failure}.")?;
                        }
                        write!(f, " `drover volume move {id} -node NODE` takes the data elsewhere.")?;
                    }
                    VolumeAccess::NodeDown => f.write_str(", which is down. It goes on when that node is back.")?,
                    VolumeAccess::Shared => f.write_str(", so it runs only on a node that offers that same folder.")?,
                    VolumeAccess::NotOffered => {
                        f.write_str(", which is no longer offered. It goes on when it is again.")?
                    }
                }
                write!(f, " {} lets it start without that data.", give_up(claim))
            }
            Self::Disk { owner, claim, node, wait: None } => write!(
                f,
                "The sticky disk of {owner} is on {}, so it runs only there. `migrate = true` in `ephemeral_disk`, or \
                 `drover node drain -move-volumes`, takes the data along. {} lets it start empty, and deletes that data.",
                node.name,
                give_up(claim)
            ),
            Self::Disk { owner, claim, node, wait: Some(time) } => write!(
                f,
                "The sticky disk of {owner} is on {}, which is down. Unless that node is back, it starts empty \
                 elsewhere in {}, and the old data is kept. {} lets it start at once, and deletes that data.",
                node.name,
                wait(*time),
                give_up(claim)
            ),
            Self::LeftBehind { owner, claim, alloc, node } => write!(
                f,
                "{owner} started with an empty disk. Its old data is kept on {}, where `drover alloc fs {}` reads it, \
                 until {}.",
                node.name,
                alloc.short(),
                give_up(claim)
            ),
            Self::Unused { owner, claim, node, volume: None } => {
                write!(f, "{owner} does not run. Its sticky disk stays on {} until {}.", node.name, give_up(claim))
            }
            Self::Unused { owner, node, volume: Some(name), .. } => write!(
                f,
                "{owner} does not run. Its data stays in volume {name:?} on {}, unless `drover volume move` takes it.",
                node.name
            ),
            Self::Unconfirmed { alloc, node, volume, wait: time } => {
                let alloc = alloc.short();
                match volume {
                    Some(volume) => write!(f, "{alloc} may still be writing to volume {volume:?} on {}", node.name)?,
                    None => write!(f, "{alloc} may still be running on {}", node.name)?,
                }
                f.write_str(", so nothing takes its place until that node says it has stopped")?;
                if let Some(time) = time {
                    write!(f, ", or for {} at most", wait(*time))?;
                }
                let purge = format!("`drover node purge {}`", node.id.short());
                write!(f, ". If you know that it has, say so with `drover alloc stop {alloc}` or {purge}.")
            }
            Self::Renamed { alloc, name } => {
                write!(f, "It starts once {name} ({}), of a group that was removed, has stopped.", alloc.short())
            }
            Self::PathsLeft { owner, node, paths } => {
                let paths = listed(paths.iter().map(|path| format!("{path:?}")), "and");
                write!(f, "{owner} leaves {} without what its containers wrote to {paths}.", node.name)
            }
        }
    }
}
