//! Variables, which arrive encrypted, and the root keys that they are encrypted under.

use std::sync::Arc;

use drover_model::acl::{self, Capability, Policy};
use drover_model::variable::{Encrypted, Lock, RootKey, Variable, VariableKey, Workload};
use drover_model::{AllocId, Index, KeyId, LockId};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{Rejection, Stamped, State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Variables {
    all: OrdMap<VariableKey, Arc<Stamped<Variable>>>,
    /// The last key is the active one.
    keys: Vec<Stamped<RootKey>>,
    pub(crate) modified: Index,
}

/// A change to a variable, its lock, or the root keys.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum VariableCommand {
    /// `expected` is the index that it must replace, 0 meaning none. A locked variable can be written only by `holder`.
    Put {
        key: VariableKey,
        items: Encrypted,
        expected: Option<Index>,
        holder: Option<LockId>,
    },
    Delete {
        key: VariableKey,
        expected: Option<Index>,
    },
    /// Takes the lock. An existing variable gets the new `items` only with `overwrite`.
    Acquire {
        key: VariableKey,
        items: Encrypted,
        overwrite: bool,
        lock: Lock,
    },
    Renew {
        key: VariableKey,
        holder: LockId,
    },
    Release {
        key: VariableKey,
        holder: LockId,
    },
    /// Stores the same items under another root key, for each variable that is still at the given index.
    Reencrypt(Vec<(VariableKey, Index, Encrypted)>),
    /// Adds a root key, and makes it the active one.
    AddKey(RootKey),
    /// Stores the same root keys under another cluster key.
    Rewrap(Vec<RootKey>),
    /// Removes a root key. With `force`, it does so even if running tasks may hold identities that the key signed.
    RemoveKey {
        id: KeyId,
        force: bool,
    },
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum VariableRejection {
    #[error("variable {0:?} not found")]
    NoSuchVariable(String),
    #[error("variable {0:?} is locked")]
    Locked(String),
    #[error("variable {0:?} is not locked with this id")]
    NotHeld(String),
    #[error("root key {0} not found")]
    NoSuchKey(KeyId),
    #[error("this is the active root key: rotate it first")]
    ActiveKey,
    #[error("variables are still encrypted under this root key: rotate with -full first")]
    KeyHasVariables,
    #[error("running tasks may hold identities that this root key signed: replace them first, or use -force")]
    KeyHasTasks,
    #[error("namespace {:?} still has the variable {:?}: purge it first", .0.namespace, .0.path)]
    NamespaceInUse(VariableKey),
}

impl State {
    pub fn variable(&self, key: &VariableKey) -> Option<&Arc<Stamped<Variable>>> {
        self.variables.all.get(key)
    }

    /// The variables of a namespace whose paths start with `prefix`, in order.
    pub fn variables(
        &self,
        namespace: &str,
        prefix: &str,
    ) -> impl Iterator<Item = (&VariableKey, &Arc<Stamped<Variable>>)> + use<'_> {
        let first = VariableKey::new(namespace, prefix);
        let later = self.variables.all.range(first.clone()..);
        later.take_while(move |(key, _)| key.namespace == first.namespace && key.path.starts_with(&first.path))
    }

    /// The root keys, oldest first. The last is the active one.
    pub fn root_keys(&self) -> &[Stamped<RootKey>] {
        &self.variables.keys
    }

    pub fn root_key(&self, id: KeyId) -> Option<&RootKey> {
        self.root_keys().iter().map(|key| &key.value).find(|key| key.id == id)
    }

    /// The root keys that this state, from a backup, must have when it replaces `present`. A key that only one of the two
    /// has was removed from the other if it is older than the other's active key. It may have leaked, so it stays removed.
    pub fn root_keys_replacing(&self, present: &Self) -> Vec<Stamped<RootKey>> {
        let cluster_id = |state: &Self| state.cluster().map(|cluster| cluster.id);
        if cluster_id(self) != cluster_id(present) {
            return self.root_keys().to_vec();
        }
        // Times order the keys, since the indexes of two histories that have diverged cannot be compared.
        let age = |key: &Stamped<RootKey>| (key.created.at, key.created.index);
        let has_removed = |state: &Self, key: &Stamped<RootKey>| {
            state.root_key(key.id).is_none() && state.root_keys().last().is_some_and(|active| age(key) < age(active))
        };
        let only_saved = self.root_keys().iter().filter(|key| present.root_key(key.id).is_none());
        let all = present.root_keys().iter().chain(only_saved);
        all.filter(|key| !has_removed(self, key) && !has_removed(present, key)).cloned().collect()
    }

    /// This state with other root keys. `reencrypt` gives the new items of each variable whose key is not among them.
    pub fn with_root_keys<E>(
        &self,
        keys: Vec<Stamped<RootKey>>,
        mut reencrypt: impl FnMut(&VariableKey, &Encrypted) -> Result<Encrypted, E>,
    ) -> Result<Self, E> {
        let mut state = self.clone();
        state.variables.keys = keys;
        for (key, variable) in &self.variables.all {
            if state.root_key(variable.items.key).is_none() {
                let mut variable = Stamped::clone(variable);
                variable.value.items = reencrypt(key, &variable.items)?;
                state.variables.all.insert(key.clone(), Arc::new(variable));
            }
        }
        Ok(state)
    }

    /// The workload of a task, or `None` if the allocation has ended or has no such task. A child job uses its root
    /// parent's name.
    pub fn workload(&self, alloc: AllocId, task: &str) -> Option<Workload> {
        let alloc = self.alloc(alloc).filter(|alloc| !alloc.has_ended())?;
        let version = self.version(alloc.revision)?;
        version.job.group(&alloc.group)?.task(task)?;
        let job = version.origin.as_ref().map_or(&alloc.job, |origin| &origin.root).clone();
        Some(Workload { job, group: alloc.group.to_string(), task: task.into() })
    }

    pub fn policies_of<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Arc<Stamped<Policy>>> {
        self.policies().filter(|policy| policy.attachment.as_ref().is_some_and(|to| to.covers(workload)))
    }

    pub fn workload_may(&self, workload: &Workload, capability: Capability, variable: &VariableKey) -> bool {
        let rules: Vec<_> = self.policies_of(workload).flat_map(|policy| &policy.rules).collect();
        acl::allows_variable(&rules, Some(workload), capability, variable)
    }
}

impl Txn<'_> {
    pub(crate) fn variables(&mut self, command: &VariableCommand) -> Result<(), Rejection> {
        match command {
            VariableCommand::Put { key, items, expected, holder } => {
                let lock = self.unless_locked(key, *holder)?;
                Rejection::unless_index(*expected, self.variable_index(key))?;
                self.store_variable(key, items.clone(), lock)?;
            }
            VariableCommand::Delete { key, expected } => {
                self.unless_locked(key, None)?;
                Rejection::unless_index(*expected, self.variable_index(key))?;
                self.state.variables.all.remove(key);
            }
            VariableCommand::Acquire { key, items, overwrite, lock } => {
                self.unless_locked(key, None)?;
                let kept = self.state.variable(key).filter(|_| !overwrite).map(|known| &known.items);
                self.store_variable(key, kept.unwrap_or(items).clone(), Some(Lock { renewed: self.now.at, ..*lock }))?;
            }
            VariableCommand::Renew { key, holder } => {
                let (_, lock) = self.held(key, *holder)?;
                if let Some(known) = self.state.variables.all.get_mut(key) {
                    Arc::make_mut(known).value.lock = Some(Lock { renewed: self.now.at, ..lock });
                }
                // Leave the table's index alone: a renewal should wake no watcher.
                return Ok(());
            }
            VariableCommand::Release { key, holder } => {
                let (items, _) = self.held(key, *holder)?;
                self.store_variable(key, items, None)?;
            }
            VariableCommand::Reencrypt(all) => self.reencrypt(all),
            VariableCommand::AddKey(key) => {
                self.state.variables.keys.push(Stamped { value: key.clone(), created: self.now, modified: self.now });
            }
            VariableCommand::Rewrap(keys) => {
                for known in &mut self.state.variables.keys {
                    known.value = keys.iter().find(|key| key.id == known.id).unwrap_or(&known.value).clone();
                }
            }
            VariableCommand::RemoveKey { id, force } => self.remove_root_key(*id, *force)?,
        }
        self.state.variables.modified = self.now.index;
        Ok(())
    }

    fn variable_index(&self, key: &VariableKey) -> Index {
        self.state.variable(key).map(|known| known.modified.index).unwrap_or_default()
    }

    /// Checks that `holder` may write, and returns its lock. A caller that names a lock which it has lost is refused
    /// too.
    fn unless_locked(&self, key: &VariableKey, holder: Option<LockId>) -> Result<Option<Lock>, VariableRejection> {
        match (self.state.variable(key).and_then(|known| known.lock_at(self.now.at)), holder) {
            (_, Some(holder)) => self.held(key, holder).map(|(_, lock)| Some(lock)),
            (Some(_), None) => Err(VariableRejection::Locked(key.path.clone())),
            (None, None) => Ok(None),
        }
    }

    fn held(&self, key: &VariableKey, holder: LockId) -> Result<(Encrypted, Lock), VariableRejection> {
        let known = self.state.variable(key).ok_or_else(|| VariableRejection::NoSuchVariable(key.path.clone()))?;
        let lock = known.lock_at(self.now.at).filter(|lock| lock.id == holder);
        Ok((known.items.clone(), *lock.ok_or_else(|| VariableRejection::NotHeld(key.path.clone()))?))
    }

    fn store_variable(&mut self, key: &VariableKey, items: Encrypted, lock: Option<Lock>) -> Result<(), Rejection> {
        self.state.namespace(&key.namespace).ok_or_else(|| Rejection::NoSuchNamespace(key.namespace.clone()))?;
        self.state.root_key(items.key).ok_or(VariableRejection::NoSuchKey(items.key))?;
        crate::access::store(&mut self.state.variables.all, key.clone(), &Variable { items, lock }, self.now);
        Ok(())
    }

    fn reencrypt(&mut self, all: &[(VariableKey, Index, Encrypted)]) {
        for (key, index, items) in all {
            if self.state.root_key(items.key).is_some()
                && let Some(known) =
                    self.state.variables.all.get_mut(key).filter(|variable| variable.modified.index == *index)
            {
                Arc::make_mut(known).value.items = items.clone();
            }
        }
    }

    fn remove_root_key(&mut self, id: KeyId, force: bool) -> Result<(), VariableRejection> {
        let keys = self.state.root_keys();
        let position = keys.iter().position(|key| key.id == id).ok_or(VariableRejection::NoSuchKey(id))?;
        let retired = keys.get(position + 1).ok_or(VariableRejection::ActiveKey)?.created;
        if self.state.variables.all.values().any(|variable| variable.items.key == id) {
            return Err(VariableRejection::KeyHasVariables);
        }
        if !force && self.state.allocs(..).any(|alloc| !alloc.has_ended() && alloc.created < retired) {
            return Err(VariableRejection::KeyHasTasks);
        }
        self.state.variables.keys.remove(position);
        Ok(())
    }
}
