//! Messages and trust between drover agents.
//!
//! Every connection is mutual TLS, opens with the exchange in [`handshake`], and then serves one purpose: Raft, a
//! node's [`session`], one [`call`] to a node, its [`workload`] watches, or relayed HTTP. [`uplink`] is the node's
//! side.
//!
//! Messages travel over a [`Link`] on a [`net`] stream. [`authority`], [`Identity`], [`ClusterKey`], [`root_key`] and
//! [`secret`] hold the cryptography. [`usage`] and [`monitor`] are the payloads of two calls.

pub mod authority;
pub mod call;
mod clock;
mod cluster_key;
pub mod handshake;
mod identity;
mod link;
pub mod monitor;
pub mod net;
pub mod root_key;
pub mod secret;
pub mod session;
mod tls;
pub mod uplink;
pub mod usage;
pub mod workload;

pub use clock::Clock;
pub use cluster_key::{BadClusterKey, ClusterKey, WrongClusterKey};
pub use identity::{Identity, PublicKey, nth_node_id};
pub use link::{Link, LinkError, Receiver, Sender, decode, encode};
pub use tls::provider as crypto_provider;

/// The port on which servers listen for other agents.
pub const AGENT_PORT: u16 = 4647;
