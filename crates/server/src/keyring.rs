//! The keyring: creates root keys, and encrypts and decrypts variables with them.

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use drover_model::job::Texts;
use drover_model::variable::{Encrypted, RootKey, Variable, VariableKey};
use drover_protocol::root_key::OpenRootKey;
use drover_state::{Command, Stamped, State, VariableCommand};
use serde_json::{Value, json};

use crate::leader::LeaderState;
use crate::{Backup, Server, ServerError};

/// This many variables of the largest size make a log entry of about half a megabyte.
const REENCRYPTED_PER_ENTRY: usize = 8;

impl Server {
    /// The active root key. The first one is created on first use.
    pub async fn active_root_key(&self) -> Result<RootKey, ServerError> {
        let mut state = self.fsm.state();
        if state.root_keys().is_empty() {
            let first = self.new_root_key();
            state =
                self.writable_leader_state()?.decide(|state, _| state.root_keys().is_empty().then_some(first)).await?;
        }
        Ok(state.root_keys().last().ok_or(ServerError::NotLeader)?.value.clone())
    }

    pub async fn encrypt(&self, key: &VariableKey, items: &Texts) -> Result<Encrypted, ServerError> {
        Ok(self.open_root_key(&self.active_root_key().await?)?.encrypt(key, items))
    }

    pub fn decrypt(&self, state: &State, key: &VariableKey, items: &Encrypted) -> Result<Texts, ServerError> {
        let damaged = || ServerError::Failed(format!("variable {:?} cannot be decrypted", key.path));
        self.open_root_key(state.root_key(items.key).ok_or_else(damaged)?)?.decrypt(key, items).ok_or_else(damaged)
    }

    /// Makes a new active key. With `full`, every variable is encrypted under it before this returns.
    pub async fn rotate_root_key(&self, full: bool) -> Result<Stamped<RootKey>, ServerError> {
        let state = self.write(self.new_root_key()).await?;
        let active = state.root_keys().last().ok_or(ServerError::NotLeader)?;
        let open = self.open_root_key(active)?;
        let namespaces = state.namespaces().filter(|_| full);
        let all: Vec<_> = namespaces.flat_map(|namespace| state.variables(&namespace.name, "")).collect();
        for batch in all.chunks(REENCRYPTED_PER_ENTRY) {
            let mut reencrypted = Vec::new();
            for &(key, known) in batch {
                reencrypted.push((
                    key.clone(),
                    known.modified.index,
                    open.encrypt(key, &self.decrypt(&state, key, &known.items)?),
                ));
            }
            self.write(Command::Variables(VariableCommand::Reencrypt(reencrypted))).await?;
        }
        Ok(active.clone())
    }

    /// Rewrites `backup` so that restoring it over `present` brings back no root key that was removed, and makes no old
    /// one active. Encryption is random, so the leader does this before the backup enters the log.
    pub(crate) fn with_current_root_keys(&self, backup: Bytes, present: &State) -> Result<Bytes, ServerError> {
        let failed = |cause: &dyn Display| ServerError::Failed(format!("nothing was restored: {cause}"));
        let Backup { taken, state: saved } = Backup::read(&backup).map_err(|cause| failed(&cause))?;
        let keys = saved.root_keys_replacing(present);
        let Some(active) = keys.last().filter(|_| keys != saved.root_keys()) else { return Ok(backup) };
        drop(backup);
        let active = self.open_root_key(active)?;
        let state = saved.with_root_keys(keys, |key, items| {
            self.decrypt(&saved, key, items).map(|items| active.encrypt(key, &items))
        })?;
        Backup { taken, state: Arc::new(state) }.to_bytes().map_err(|cause| failed(&cause))
    }

    /// Re-encrypts any root key that is not wrapped by the current cluster key.
    pub(crate) async fn rewrap_root_keys(&self, leader: &LeaderState) -> Result<(), ServerError> {
        let state = self.fsm.state();
        let wrapper = &self.config.key;
        let mut keys = Vec::new();
        for key in state.root_keys().iter().filter(|key| key.secret.key != wrapper.fingerprint()) {
            let secret = wrapper.open(&key.secret).map_err(closed)?;
            keys.push(RootKey { secret: wrapper.seal(&secret), ..key.value.clone() });
        }
        if !keys.is_empty() {
            leader.write(Command::Variables(VariableCommand::Rewrap(keys))).await?;
        }
        Ok(())
    }

    pub(crate) fn open_root_key(&self, key: &RootKey) -> Result<OpenRootKey, ServerError> {
        OpenRootKey::open(key, &self.config.key).map_err(closed)
    }

    fn new_root_key(&self) -> Command {
        Command::Variables(VariableCommand::AddKey(OpenRootKey::generate(&self.config.key)))
    }
}

fn closed(cause: drover_protocol::WrongClusterKey) -> ServerError {
    ServerError::Failed(format!("cannot open a root key: {cause}"))
}

/// A variable's metadata, without its items and lock, in the JSON form of the API and templates.
pub fn describe_variable(key: &VariableKey, variable: &Stamped<Variable>) -> Value {
    json!({
        "Namespace": key.namespace,
        "Path": key.path,
        "CreateIndex": variable.created.index,
        "CreateTime": variable.created.at,
        "ModifyIndex": variable.modified.index,
        "ModifyTime": variable.modified.at,
    })
}
