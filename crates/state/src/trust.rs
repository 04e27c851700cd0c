//! The cluster's identity and authority, its introduction tokens, and the node keys that have enrolled.

use std::sync::Arc;

use drover_model::trust::{Cluster, Digest, Enrolment, Introduction};
use drover_model::{Format, NodeId, ServerId};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{Rejection, State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Trust {
    cluster: Option<Arc<Cluster>>,
    /// By the hash of the token's secret.
    pub(crate) introductions: OrdMap<Digest, Arc<Introduction>>,
    /// By the id of the key's first node.
    enrolments: OrdMap<NodeId, Arc<Enrolment>>,
    retired: OrdSet<ServerId>,
    #[serde(default, skip_serializing_if = "Rotations::is_unused")]
    rotations: Rotations,
}

/// How far each node has followed the rotations of the authority's key. It is unused before format 3.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Rotations {
    count: usize,
    /// The `count` when each enrolled key last got a certificate, unless that was 0.
    followed: OrdMap<NodeId, usize>,
}

impl Rotations {
    fn is_unused(&self) -> bool {
        self.count == 0
    }
}

impl Trust {
    /// Forgets a node's key, so that it needs a token to join again.
    pub(crate) fn remove_enrolment(&mut self, node: NodeId) {
        self.enrolments.remove(&node);
        self.rotations.followed.remove(&node);
    }
}

/// A change to the cluster's identity, or to who may join it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrustCommand {
    /// Bootstraps the cluster, or updates its certificate, format or sealed key.
    PutCluster(Cluster),
    Introduce {
        token: Digest,
        introduction: Introduction,
    },
    Revoke {
        token: Digest,
    },
    /// Records that a node is about to get a certificate under the authority's current key.
    Enrol {
        node: NodeId,
        enrolment: Enrolment,
    },
    /// Bars a server that is removed while running from joining again.
    Retire(ServerId),
}

impl State {
    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.trust.cluster.as_ref()
    }

    /// The newest format that every server reads. Nothing newer enters the state.
    pub fn format(&self) -> Format {
        self.cluster().map_or(Format::NEWEST, |cluster| Format::up_to(cluster.version))
    }

    /// This state, from a backup, with the authority of `present` if that is a later key of the same cluster. Nodes
    /// never go back to an earlier key, which may have leaked.
    pub fn with_rotated_authority_of(mut self, present: &Self) -> Self {
        if let (Some(saved), Some(present)) = (self.cluster(), present.cluster())
            && saved.id == present.id
            && !present.cross_signed.is_empty()
            && saved.certificate_expires < present.certificate_expires
        {
            let Cluster { version, incarnation, epoch, .. } = **saved;
            self.trust.cluster = Some(Arc::new(Cluster { version, incarnation, epoch, ..Cluster::clone(present) }));
        }
        // What the nodes trust is a fact about the present, whichever state the servers hold.
        if self
            .cluster()
            .zip(present.cluster())
            .is_some_and(|(kept, present)| kept.cross_signed == present.cross_signed)
        {
            self.trust.rotations = present.trust.rotations.clone();
        }
        self
    }

    pub fn introduction(&self, token: &Digest) -> Option<&Arc<Introduction>> {
        self.trust.introductions.get(token)
    }

    pub fn introductions(&self) -> impl Iterator<Item = (&Digest, &Arc<Introduction>)> {
        self.trust.introductions.iter()
    }

    pub fn is_retired(&self, server: ServerId) -> bool {
        self.trust.retired.contains(&server)
    }

    /// The enrolments whose nodes have been garbage-collected. Each node may come back until it is purged.
    pub fn collected_nodes(&self) -> impl Iterator<Item = (NodeId, &Arc<Enrolment>)> {
        self.enrolments().filter(|&(id, _)| self.node(id).is_none())
    }

    /// Every key that has enrolled, by the id of its first node.
    pub fn enrolments(&self) -> impl Iterator<Item = (NodeId, &Arc<Enrolment>)> {
        self.trust.enrolments.iter().map(|(&id, enrolment)| (id, enrolment))
    }

    /// How many times the authority's key has been rotated since `node` last got a certificate.
    pub fn rotations_missed(&self, node: NodeId) -> usize {
        let Rotations { count, followed } = &self.trust.rotations;
        count - followed.get(&node).unwrap_or(&0)
    }

    pub fn enrolment(&self, node: NodeId) -> Option<&Arc<Enrolment>> {
        self.trust.enrolments.get(&node)
    }
}

impl Txn<'_> {
    pub(crate) fn trust(&mut self, command: &TrustCommand) -> Result<(), Rejection> {
        let had_volume_records = self.state.has_volume_records();
        let trust = &mut self.state.trust;
        match command {
            TrustCommand::PutCluster(cluster) => {
                if trust.cluster.as_ref().is_some_and(|known| known.id != cluster.id) {
                    return Err(Rejection::OtherCluster);
                }
                if trust.cluster.as_ref().is_some_and(|known| known.cross_signed != cluster.cross_signed) {
                    trust.rotations.count += 1;
                }
                trust.cluster = Some(Arc::new(cluster.clone()));
                if !had_volume_records && self.state.has_volume_records() {
                    self.record_existing_volumes();
                }
            }
            TrustCommand::Introduce { token, introduction } => {
                trust.introductions.insert(*token, Arc::new(introduction.clone()));
            }
            TrustCommand::Revoke { token } => {
                trust.introductions.remove(token).ok_or(Rejection::NoSuchIntroduction)?;
            }
            TrustCommand::Retire(server) => trust.retired.extend([*server]),
            TrustCommand::Enrol { node, enrolment } => {
                trust.enrolments.insert(*node, Arc::new(enrolment.clone()));
                if !trust.rotations.is_unused() {
                    trust.rotations.followed.insert(*node, trust.rotations.count);
                }
            }
        }
        Ok(())
    }
}
