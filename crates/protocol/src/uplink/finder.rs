//! Finds a server that can answer a node, and keeps the node's certificate current.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use drover_model::Timestamp;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{Config, Credential, Membership};
use crate::authority::{Issued, Untrusted, fingerprint};
use crate::handshake::{Dialer, HandshakeError, JoinRequest, Refusal, Request, Trust};
use crate::{Link, LinkError};

/// Why no server could be asked.
#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error(
        "this node has not joined a cluster: set DROVER_CLIENT_INTRO_TOKEN to a token from `drover node intro create`"
    )]
    NoToken,
    #[error("no server is known: name one in `client {{ servers }}`")]
    NoServers,
    #[error("server {address}: {cause}")]
    Server { address: String, cause: HandshakeError },
}

impl Unreachable {
    /// Whether the servers are only unreachable or electing, which needs no operator.
    pub(super) fn is_transient(&self) -> bool {
        let Self::Server { cause, .. } = self else { return false };
        matches!(
            cause,
            HandshakeError::Link(LinkError::Closed | LinkError::Io(_))
                | HandshakeError::Timeout(_)
                | HandshakeError::Refused(Refusal::NotLeader { .. })
                | HandshakeError::Untrusted(Untrusted::NoCluster)
        )
    }

    pub(super) fn refusal(&self) -> Option<&Refusal> {
        let Self::Server { cause: HandshakeError::Refused(refusal), .. } = self else { return None };
        Some(refusal)
    }

    pub(super) fn needs_enrolment(&self) -> bool {
        matches!(self.refusal(), Some(Refusal::NoCertificate | Refusal::NotEnrolled | Refusal::NotAsAgreed { .. }))
    }
}

pub(super) struct ServerFinder {
    pub(super) config: Config,
    pub(super) membership: watch::Sender<Option<Membership>>,
    /// The server that answered last, which is tried first.
    latest: Mutex<Option<String>>,
    /// Whether the node may have allocations from its cluster.
    pub(super) has_work: AtomicBool,
    pub(super) connected: AtomicBool,
}

impl ServerFinder {
    pub(super) fn new(mut config: Config) -> Self {
        let membership = config.membership.take();
        if let Some(membership) = &membership {
            config.identity.set_certificate(&membership.issued);
        }
        let has_work = membership.is_some().into();
        Self {
            config,
            has_work,
            connected: false.into(),
            membership: watch::Sender::new(membership),
            latest: Mutex::default(),
        }
    }

    /// A dialer for the servers. A node that has joined trusts only that cluster, whatever token it is given later.
    pub(super) fn dialer(&self) -> Result<Dialer, Unreachable> {
        let joined = |known: &Membership| Some((fingerprint(&known.issued.authority)?, known.epoch));
        let joined = self.membership.borrow().as_ref().and_then(joined);
        let trust = match (joined, &self.config.credential) {
            (Some((fingerprint, epoch)), _) => Trust::Authority { fingerprint, epoch },
            (None, Some(Credential::Token(token))) => {
                Trust::Authority { fingerprint: token.authority, epoch: Timestamp::default() }
            }
            (None, Some(Credential::Key(key))) => Trust::Key(key.clone()),
            (None, None) => return Err(Unreachable::NoToken),
        };
        let Config { network, identity, clock, .. } = &self.config;
        Ok(Dialer { network: network.clone(), identity: identity.clone(), trust, clock: *clock })
    }

    /// Forgets the cluster, so that a server's own node can follow its server into a restored one, if it has no
    /// allocations.
    pub(super) fn leave_if_idle(&self, failure: &Unreachable) {
        let foreign =
            matches!(failure, Unreachable::Server { cause: HandshakeError::Untrusted(Untrusted::OtherCluster), .. });
        if foreign
            && matches!(self.config.credential, Some(Credential::Key(_)))
            && !self.has_work.load(Ordering::Relaxed)
        {
            self.membership.send_replace(None);
        }
    }

    pub(super) fn certificate_is_due(&self) -> bool {
        self.membership.borrow().as_ref().is_none_or(|membership| self.config.clock.now() >= membership.issued.renew_at)
    }

    /// Joins the cluster, or renews the certificate.
    pub(super) async fn enrol(&self) -> Result<(), Unreachable> {
        let Config { credential, name, pool, node_count, .. } = &self.config;
        let mut dialer = self.dialer()?;
        let mut join_request =
            JoinRequest { secret: None, name: name.clone(), pool: pool.clone(), node_count: *node_count };
        match credential {
            Some(Credential::Token(token)) => join_request.secret = Some(token.secret),
            Some(Credential::Key(key)) => dialer.trust = Trust::Key(key.clone()),
            None => {}
        }
        let (address, issued, _) = self.ask::<Issued, (), ()>(&dialer, &Request::Enrol(join_request)).await?;
        let known = self.membership.borrow().clone();
        // The cluster key alone does not tell one cluster from another that was founded with it.
        if known.as_ref().is_some_and(|known| !issued.succeeds(&known.issued, self.config.clock.now())) {
            return Err(Unreachable::Server { address, cause: Untrusted::OtherCluster.into() });
        }
        self.config.identity.set_certificate(&issued);
        let (epoch, servers) = known.map(|known| (known.epoch, known.servers)).unwrap_or_default();
        self.membership.send_replace(Some(Membership { issued, epoch, servers }));
        Ok(())
    }

    pub(super) fn learn_epoch(&self, epoch: Timestamp) {
        self.membership.send_if_modified(|membership| {
            membership.as_mut().is_some_and(|known| std::mem::replace(&mut known.epoch, epoch) != epoch)
        });
    }

    pub(super) fn learn_servers(&self, servers: Vec<String>) {
        self.membership.send_if_modified(|membership| {
            membership.as_mut().is_some_and(|known| std::mem::replace(&mut known.servers, servers) != known.servers)
        });
    }

    /// Tries each server once, the leader as soon as one names it. Returns the address that answered.
    pub(super) async fn ask<Answer: DeserializeOwned, Tx, Rx>(
        &self,
        dialer: &Dialer,
        request: &Request,
    ) -> Result<(String, Answer, Link<Tx, Rx>), Unreachable> {
        let mut queue = self.candidates();
        let mut tried = Vec::new();
        let mut failure = Unreachable::NoServers;
        while let Some(address) = queue.pop_front() {
            if tried.contains(&address) {
                continue;
            }
            tried.push(address.clone());
            let cause = match dialer.dial(&address, request).await {
                Ok((answer, link)) => {
                    *self.latest.lock() = Some(address.clone());
                    return Ok((address, answer, link));
                }
                Err(cause) => cause,
            };
            if let HandshakeError::Refused(Refusal::NotLeader { leader: Some(leader) }) = &cause {
                queue.push_front(leader.clone());
            }
            // Of several failures, report one that an operator can act on.
            let is_definitive =
                matches!(&cause, HandshakeError::Refused(refusal) if !matches!(refusal, Refusal::NotLeader { .. }));
            if is_definitive || failure.is_transient() || matches!(failure, Unreachable::NoServers) {
                failure = Unreachable::Server { address, cause };
            }
        }
        Err(failure)
    }

    /// Stops preferring a server that has gone silent, so that another is tried first.
    pub(super) fn avoid(&self, address: &str) {
        let other = self.candidates().into_iter().find(|candidate| candidate != address);
        *self.latest.lock() = other;
    }

    fn candidates(&self) -> VecDeque<String> {
        let latest = self.latest.lock().clone();
        let learned = self.membership.borrow().as_ref().map(|membership| membership.servers.clone());
        latest.into_iter().chain(self.config.servers.iter().cloned()).chain(learned.into_iter().flatten()).collect()
    }
}
