//! The handshake that starts every connection to a server: who is calling, and what it requests.
//!
//! After TLS both sides send a [`Hello`]. The dialer sends nothing more until it trusts the server, by its certificate
//! or by its proof of the cluster key. Then it sends one [`Request`], which is accepted or refused.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use drover_model::trust::Digest;
use drover_model::{NodeId, Timestamp};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::authority::{self, Role, Untrusted};
use crate::net::{Network, Stream};
use crate::{Clock, ClusterKey, Identity, Link, LinkError, PublicKey, tls};

/// The versions of this protocol that we speak. Adjacent releases share one.
const VERSIONS: RangeInclusive<u32> = 1..=1;
/// How long a server has to authenticate itself.
const HELLO_TIMEOUT: Duration = Duration::from_secs(3);
/// How long either side has for the request and its answer, which may need a write to the log.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Hello {
    versions: RangeInclusive<u32>,
    /// A proof of the cluster key, for this side of this TLS session.
    proof: Option<Vec<u8>>,
    /// The epoch of the sender's cluster.
    epoch: Timestamp,
}

/// The purpose of a connection.
#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Raft and membership, between servers. Answered with `()`.
    Peer,
    /// A certificate for a node's key. Answered with [`authority::Issued`].
    Enrol(JoinRequest),
    /// A certificate for a client's HTTPS key. Answered with [`authority::Issued`].
    Https { key: PublicKey },
    /// A node's session. `run` distinguishes this process from another with the same key. Answered with
    /// [`crate::session::SessionTerms`].
    Session {
        run: u64,
        name: String,
        pool: String,
        #[serde(rename = "seats")]
        node_count: u32,
    },
    /// The connection that a server asked a node to open for one call. Answered with `()`.
    Callback { ticket: u64 },
    /// The sticky disk that the allocation `previous` leaves to `alloc`, which is on the caller's node. Answered with
    /// `()`, then as [`crate::call::Call::Pack`] is.
    #[serde(rename = "Inherit")]
    MigrateDisk {
        #[serde(rename = "heir")]
        alloc: drover_model::AllocId,
        #[serde(rename = "forebear")]
        previous: drover_model::AllocId,
    },
    /// HTTP, relayed for another agent; with `stale`, to any server and not only the leader. Answered with `()`.
    Http { stale: bool },
    /// A service's healthy instances, for a node's DNS. Answered with their [`drover_model::alloc::service::Endpoint`]s.
    Discover { namespace: String, name: String },
    /// The identity of this name, for a task of one of the caller's allocations or for a service of that task. For a
    /// service of the group, `task` is empty. Answered with the token.
    Sign { alloc: drover_model::AllocId, task: String, identity: String },
    /// Variables for the caller's tasks. Answered with `()`, and then as [`crate::workload`] says.
    Variables,
    /// Starts a drain of the caller's node, or with `None` only checks on it. Answered with whether it has ended.
    Drain(Option<drover_model::node::drain::DrainSpec>),
    /// An input of a template. Answered with `()`, then an `Option` of its answer for each change, or none as a heartbeat.
    Watch(drover_model::input::Input),
}

/// A node's request to join the cluster, or to renew its certificate.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    /// An introduction token's secret. A key that has joined before needs none, nor does a server's own node.
    pub secret: Option<[u8; 32]>,
    pub name: String,
    pub pool: String,
    #[serde(rename = "seats")]
    pub node_count: u32,
}

/// Why a server refuses a [`Request`].
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("it is not the leader")]
    NotLeader { leader: Option<String> },
    #[error("the cluster key differs: every server needs the same `server {{ encrypt }}`")]
    WrongClusterKey,
    #[error("this node has no current certificate from the cluster")]
    NoCertificate,
    #[error("this node has not joined the cluster, or was purged: give it a token from `drover node intro create`")]
    NotEnrolled,
    #[error("the introduction token is unknown, expired or revoked: make another with `drover node intro create`")]
    BadToken,
    #[error("this node may join only with {what} {allowed:?}, and its settings say {asked:?}")]
    NotAsAgreed { what: String, allowed: String, asked: String },
    #[error(
        "node {node} is connected already, as {name:?} from {address}: two agents cannot share a copy of one data folder"
    )]
    Duplicate {
        node: NodeId,
        name: String,
        address: String,
        /// If that agent is dead, its session ends within this time.
        lapses_in: Duration,
    },
    #[error("{0}")]
    Unable(String),
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("it did not answer in time")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error("it speaks protocol versions {0:?}, and this agent {VERSIONS:?}: upgrade one release at a time")]
    Version(RangeInclusive<u32>),
    #[error(transparent)]
    Untrusted(#[from] Untrusted),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl From<std::io::Error> for HandshakeError {
    fn from(error: std::io::Error) -> Self {
        Self::Link(error.into())
    }
}

/// How a dialer authenticates a server.
#[derive(Clone)]
pub enum Trust {
    /// By a certificate from the authority with this fingerprint, in a cluster of this epoch or a later one.
    Authority { fingerprint: Digest, epoch: Timestamp },
    /// By its proof of the cluster key, which the dialer proves in turn.
    Key(ClusterKey),
}

/// Opens connections to servers.
#[derive(Clone)]
pub struct Dialer {
    pub network: Arc<dyn Network>,
    pub identity: Arc<Identity>,
    pub trust: Trust,
    pub clock: Clock,
}

impl Dialer {
    /// Makes `request` of the server at `address`, and returns its answer with the connection.
    pub async fn dial<Answer: DeserializeOwned, Tx, Rx>(
        &self,
        address: &str,
        request: &Request,
    ) -> Result<(Answer, Link<Tx, Rx>), HandshakeError> {
        let mut link: Link<Request, Result<Answer, Refusal>> =
            timeout(HELLO_TIMEOUT, self.handshake(address)).await??.retype();
        link.lift_limit();
        link.send(request).await?;
        let answer = timeout(REQUEST_TIMEOUT, link.recv()).await???;
        Ok((answer, link.retype()))
    }

    async fn handshake(&self, address: &str) -> Result<Link<Hello, Hello>, HandshakeError> {
        let session = tls::connect(self.network.connect(address).await?, &self.identity).await?;
        let (key, epoch_min) = match &self.trust {
            Trust::Key(key) => (Some(key), Timestamp::default()),
            Trust::Authority { fingerprint, epoch } => {
                authority::verify(&session.chain, Role::Server, *fingerprint, self.clock.now())?;
                (None, *epoch)
            }
        };
        let mut link = Link::unauthenticated(session.stream);
        let (proved, epoch) = exchange(&mut link, key, epoch_min, &session.binding, [DIALER, LISTENER]).await?;
        if key.is_some() && !proved {
            return Err(Refusal::WrongClusterKey.into());
        }
        if epoch < epoch_min {
            return Err(Untrusted::Superseded.into());
        }
        Ok(link)
    }
}

// The two sides prove different things, so that neither proof can be sent back as the other.
const DIALER: u8 = 0;
const LISTENER: u8 = 1;

/// Swaps hellos. Returns whether the other side proved the cluster key, and its epoch.
async fn exchange(
    link: &mut Link<Hello, Hello>,
    key: Option<&ClusterKey>,
    epoch: Timestamp,
    binding: &[u8],
    [ours, theirs]: [u8; 2],
) -> Result<(bool, Timestamp), HandshakeError> {
    let context = |side: u8| [binding, &[side]].concat();
    link.send(&Hello { versions: VERSIONS, proof: key.map(|key| key.prove(&context(ours))), epoch }).await?;
    let Hello { versions, proof, epoch } = link.recv().await?;
    if versions.start() > VERSIONS.end() || versions.end() < VERSIONS.start() {
        return Err(HandshakeError::Version(versions));
    }
    Ok((key.zip(proof).is_some_and(|(key, proof)| key.accepts(&context(theirs), &proof)), epoch))
}

/// An agent that has connected to a server, and is waiting for its request to be accepted or refused.
pub struct Caller {
    /// The key that the caller has proved it holds.
    pub key: PublicKey,
    /// Whether the caller has proved the cluster key, and so runs on a server's machine.
    pub is_server: bool,
    chain: Vec<CertificateDer<'static>>,
    link: Link<(), Request>,
}

impl Caller {
    pub async fn handshake(
        stream: Stream,
        identity: &Arc<Identity>,
        key: &ClusterKey,
        epoch: Timestamp,
    ) -> Result<(Self, Request), HandshakeError> {
        let greeting = async {
            let session = tls::accept(stream, identity).await?;
            let mut link = Link::unauthenticated(session.stream);
            let (is_server, _) = exchange(&mut link, Some(key), epoch, &session.binding, [LISTENER, DIALER]).await?;
            let key = session.chain.first().and_then(PublicKey::of_agent).ok_or(Untrusted::NoCluster)?;
            let mut link = link.retype();
            let request = link.recv().await?;
            Ok((Self { key, is_server, chain: session.chain, link }, request))
        };
        timeout(REQUEST_TIMEOUT, greeting).await?
    }

    /// Whether the caller presented a current node certificate from the authority with the fingerprint `trusted`.
    pub fn is_certified(&self, trusted: Digest, now: Timestamp) -> bool {
        authority::verify(&self.chain, Role::Node, trusted, now).is_ok()
    }

    pub async fn accept<Answer: Serialize, Tx, Rx>(self, answer: Answer) -> Result<Link<Tx, Rx>, LinkError> {
        let mut link: Link<Result<Answer, Refusal>, ()> = self.link.retype();
        link.send(&Ok(answer)).await?;
        link.lift_limit();
        Ok(link.retype())
    }

    pub async fn refuse(self, refusal: Refusal) -> Result<(), LinkError> {
        self.link.retype::<Result<(), Refusal>, ()>().send(&Err(refusal)).await
    }
}
