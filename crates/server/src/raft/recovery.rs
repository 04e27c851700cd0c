//! Recovery from a permanently lost quorum: one surviving server continues alone, with its whole log.

use std::collections::BTreeMap;

use drover_model::ClusterId;
use drover_protocol::handshake::Dialer;
use futures_util::future::join_all;
use openraft::storage::RaftStateMachine;
use openraft::vote::RaftLeaderId;
use openraft::{EntryPayload, Membership};

use super::peers::Peer;
use super::{Entry, LogId, Member, Vote};
use crate::StartError;
use crate::store::{Disk, Log, RECOVERY_FILE, StateMachine, StoredIdentity};

pub(crate) struct PeerRecovery<'a> {
    pub(crate) disk: &'a dyn Disk,
    pub(crate) log: Log,
    pub(crate) fsm: StateMachine,
    pub(crate) dialer: &'a Dialer,
    pub(crate) member: &'a Member,
}

impl PeerRecovery<'_> {
    /// Makes this server the only member. It takes a new incarnation, so that the old members cannot count its vote and
    /// nodes that have seen it no longer follow them.
    pub(crate) async fn recover_alone(
        mut self,
        identity: &mut StoredIdentity,
        incarnation: ClusterId,
    ) -> Result<(), StartError> {
        if identity.incarnation.is_none() {
            return Err(StartError::NeedlessRecovery("this server has no log to go on with".into()));
        }
        if let Some(leader) = self.live_leader(identity).await? {
            return Err(StartError::NeedlessRecovery(format!("the cluster has a leader, at {leader}")));
        }
        tracing::warn!("found {RECOVERY_FILE:?}: this server is now the only member of its cluster");
        identity.incarnation = Some(incarnation);
        identity.save(self.disk).await?;
        let alone = EntryPayload::Membership(Membership::from(BTreeMap::from([(identity.id, self.member.clone())])));
        let takeover = |term, index| {
            let vote = Vote::new(term, identity.id);
            (vote, Entry { log_id: LogId::new(vote.leader_id.to_committed(), index), payload: alone })
        };
        self.log.force(takeover).await?;
        Ok(self.disk.remove(RECOVERY_FILE).await?)
    }

    async fn live_leader(&mut self, identity: &StoredIdentity) -> Result<Option<String>, StartError> {
        let (_, in_snapshot) = self.fsm.applied_state().await?;
        let membership = self.log.last_membership().unwrap_or_else(|| in_snapshot.membership().clone());
        let others = membership.nodes().filter(|&(&id, _)| id != identity.id);
        let mut others: Vec<_> = others.map(|(_, other)| Peer::new(self.dialer, &other.address)).collect();
        let answers = join_all(others.iter_mut().map(|other| other.status(&self.member.address))).await;
        Ok(answers
            .into_iter()
            .flatten()
            .filter(|other| other.incarnation == identity.incarnation)
            .find_map(|other| other.leader))
    }
}
