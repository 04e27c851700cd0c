//! Running the cluster itself.

use std::io::{BufRead, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use drover_http::header::CONTENT_TYPE;
use drover_wire::operator::{
    Authority, AutopilotHealth, Jwks, LeadershipTransfer, OpenIdConfiguration, PeerQuery, RaftConfiguration,
    RemoveKeyQuery, RootKey, RotateKeyQuery, RotatedKey, SNAPSHOT_KEY_HEADER, SchedulerConfig, SchedulerConfigAnswer,
    SchedulerConfigReceipt, SnapshotRestore,
};
use drover_wire::{CasQuery, DryRunQuery};
use ring::digest;

use super::{Ack, Base, join};
use crate::request::{JSON, OCTET_STREAM};
use crate::{Client, Download, Error, HeaderMap, Method, Query, Result, WriteRequest};

impl Client {
    /// The scheduler's configuration, Raft, snapshots and garbage collection.
    pub fn operator(&self) -> Operator<'_> {
        Operator(Base::new(self, "/v1"))
    }

    /// The root keys, which encrypt variables and sign workload identities.
    pub fn keyring(&self) -> Keyring<'_> {
        Keyring(Base::new(self, ""))
    }
}

/// The scheduler's configuration, Raft, snapshots and garbage collection.
#[derive(Debug, Clone)]
pub struct Operator<'a>(Base<'a>);

impl Operator<'_> {
    /// The scheduler's configuration.
    pub fn scheduler_config(&self) -> Query<SchedulerConfigAnswer> {
        self.0.get("/operator/scheduler/configuration")
    }

    /// Replaces the scheduler's whole configuration.
    pub fn set_scheduler_config(&self, config: &SchedulerConfig) -> WriteRequest<SchedulerConfigReceipt, CasQuery> {
        self.0.put("/operator/scheduler/configuration", config)
    }

    /// How the leader finds each server. Bad health is an answer, and not an error.
    pub fn autopilot_health(&self) -> Query<AutopilotHealth> {
        self.0.get("/operator/autopilot/health").reporting_when(|_, headers| is_json(headers))
    }

    /// The Raft peers.
    pub fn raft_configuration(&self) -> Query<RaftConfiguration> {
        self.0.get("/operator/raft/configuration")
    }

    /// Removes a server that is gone for good.
    pub fn remove_peer(&self, peer: PeerQuery) -> WriteRequest<Ack> {
        self.0.delete("/operator/raft/peer").with(peer)
    }

    /// Has another server lead: the one named, or else any.
    pub fn transfer_leadership(&self) -> WriteRequest<LeadershipTransfer, PeerQuery> {
        self.0.trigger("/operator/raft/transfer-leadership")
    }

    /// Streams the cluster's state to `output`, and verifies its checksum. After an error, discard what was written.
    pub fn save_snapshot(&self, stale: bool, output: &mut dyn Write) -> Result<SavedSnapshot> {
        let call = self.0.call(Method::GET, "/operator/snapshot").optional_param("stale", stale.then_some(true));
        copy_verified(call.download()?, output)
    }

    /// Replaces the cluster's state with a saved one.
    pub fn restore_snapshot(&self, file: Bytes) -> WriteRequest<SnapshotRestore, DryRunQuery> {
        WriteRequest::new(self.0.call(Method::PUT, "/operator/snapshot").content(OCTET_STREAM, file))
    }

    /// Replaces the key of the cluster's certificate authority.
    pub fn rotate_authority(&self) -> WriteRequest<Authority> {
        self.0.trigger("/operator/authority/rotate")
    }

    /// Forgets finished jobs, allocations, evaluations and down nodes now.
    pub fn gc(&self) -> WriteRequest<Ack> {
        self.0.trigger("/system/gc")
    }

    /// Does nothing, since summaries are always right. Nomad has it.
    pub fn reconcile_summaries(&self) -> WriteRequest<Ack> {
        self.0.trigger("/system/reconcile/summaries")
    }
}

/// The root keys, which encrypt variables and sign workload identities.
#[derive(Debug, Clone)]
pub struct Keyring<'a>(Base<'a>);

impl Keyring<'_> {
    /// Lists the keys, newest first.
    pub fn list(&self) -> Query<Vec<RootKey>> {
        self.0.get("/v1/operator/keyring/keys")
    }

    /// Makes a new active key.
    pub fn rotate(&self) -> WriteRequest<RotatedKey, RotateKeyQuery> {
        self.0.trigger("/v1/operator/keyring/rotate")
    }

    /// Removes a key that nothing needs.
    pub fn remove(&self, id: &str) -> WriteRequest<Ack, RemoveKeyQuery> {
        self.0.delete(&join("/v1/operator/keyring/key", id))
    }

    /// The keys that verify workload identities.
    pub fn public_keys(&self) -> Query<Jwks> {
        self.0.get("/.well-known/jwks.json")
    }

    /// The OpenID discovery document.
    pub fn openid_configuration(&self) -> Query<OpenIdConfiguration> {
        self.0.get("/.well-known/openid-configuration")
    }
}

/// A snapshot that has arrived whole.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SavedSnapshot {
    pub bytes: u64,
    /// The fingerprint of the cluster key that a restore needs.
    pub key_fingerprint: String,
}

fn is_json(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(JSON.as_bytes()))
}

fn copy_verified(mut snapshot: Download, output: &mut dyn Write) -> Result<SavedSnapshot> {
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut bytes = 0;
    loop {
        let chunk = snapshot.fill_buf().map_err(Error::Interrupted)?;
        let length = chunk.len();
        if length == 0 {
            break;
        }
        hash.update(chunk);
        output.write_all(chunk).map_err(Error::Output)?;
        snapshot.consume(length);
        bytes += length as u64;
    }
    if snapshot.header("digest") != Some(&format!("sha-256={}", BASE64_STANDARD.encode(hash.finish()))) {
        return Err(Error::Checksum);
    }
    Ok(SavedSnapshot { bytes, key_fingerprint: snapshot.header(SNAPSHOT_KEY_HEADER).unwrap_or_default().to_owned() })
}
