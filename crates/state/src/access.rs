//! Namespaces, and ACL policies, roles and tokens.

use std::ops::Deref;
use std::sync::Arc;

use drover_model::acl::{Namespace, Permissions, Policy, Role, Token};
use drover_model::trust::Digest;
use drover_model::{AccessorId, DEFAULT_NAMESPACE, Format, Index, Job, JobKey, RoleId, Stamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{EventKind, EventSubject, JobStatus, Rejection, State, Txn};

/// A value, with when it was created and last modified.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamped<T> {
    pub value: T,
    pub created: Stamp,
    pub modified: Stamp,
}

impl<T> Deref for Stamped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

type Records<K, T> = OrdMap<K, Arc<Stamped<T>>>;

pub(crate) fn store<K: Ord + Clone, T: Clone>(
    records: &mut Records<K, T>,
    key: K,
    value: &T,
    now: Stamp,
) -> Arc<Stamped<T>> {
    let created = records.get(&key).map_or(now, |known| known.created);
    let record = Arc::new(Stamped { value: value.clone(), created, modified: now });
    records.insert(key, record.clone());
    record
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Access {
    namespaces: Records<String, Namespace>,
    pub(crate) namespaces_modified: Index,
    policies: Records<String, Policy>,
    roles: Records<RoleId, Role>,
    tokens: Records<AccessorId, Token>,
    secrets: OrdMap<Digest, AccessorId>,
    bootstrapped: Option<Index>,
    /// The index of the latest change to a policy, role or token.
    pub(crate) modified: Index,
}

impl Default for Access {
    fn default() -> Self {
        let default = Namespace {
            name: DEFAULT_NAMESPACE.into(),
            description: "The jobs that name no namespace.".into(),
            ..Namespace::default()
        };
        let mut namespaces = OrdMap::new();
        store(&mut namespaces, default.name.clone(), &default, Stamp::default());
        Self {
            namespaces,
            namespaces_modified: Index(0),
            policies: OrdMap::new(),
            roles: OrdMap::new(),
            tokens: OrdMap::new(),
            secrets: OrdMap::new(),
            bootstrapped: None,
            modified: Index(0),
        }
    }
}

/// A change to a namespace, or to an ACL policy, role or token.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum AccessCommand {
    PutNamespace(Namespace),
    DeleteNamespace(String),
    PutPolicy(Policy),
    DeletePolicy(String),
    PutRole(Role),
    DeleteRole(RoleId),
    /// Stores the first token, or another if `resets` holds the index of the latest bootstrap.
    Bootstrap {
        token: Token,
        resets: Vec<Index>,
    },
    CreateToken(Token),
    UpdateToken {
        accessor: AccessorId,
        name: String,
        #[serde(rename = "powers")]
        permissions: Permissions,
    },
    DeleteToken(AccessorId),
}

/// Why an [`AccessCommand`] was rejected, or a namespace does not allow a job.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum AccessRejection {
    #[error("ACL policy {0:?} not found")]
    NoSuchPolicy(String),
    #[error("ACL role {0} not found")]
    NoSuchRole(RoleId),
    #[error("ACL token {0} not found")]
    NoSuchToken(AccessorId),
    #[error("a role named {0:?} exists already")]
    RoleNameTaken(String),
    #[error("a token with this secret exists already")]
    SecretTaken,
    #[error("ACL bootstrap already done (reset index: {0})")]
    Bootstrapped(Index),
    #[error("the default namespace cannot be deleted")]
    DefaultNamespace,
    #[error("namespace {:?} still has the job {:?}: stop it first", .0.namespace, .0.id)]
    NamespaceInUse(JobKey),
    #[error("namespace {namespace:?} still has ACL policies attached to its jobs: delete {} first", .policies.join(", "))]
    NamespaceHasPolicies { namespace: String, policies: Vec<String> },
    #[error("namespace {namespace:?} does not allow the {what} {name:?}")]
    NotAllowedHere { namespace: String, what: &'static str, name: String },
    #[error("namespace {namespace:?} disables raw_exec, and so also the driver {driver:?}, which isolates no better")]
    UnisolatedDriver { namespace: String, driver: String },
    #[error(
        "namespace {namespace:?} does not allow {}, in which task {task:?} would run by {cause}",
        .mode.as_ref().map_or("a network that only the node can name".into(), |mode| format!("the network mode {mode:?}"))
    )]
    NetworkNotAllowed { namespace: String, task: String, mode: Option<String>, cause: &'static str },
    #[error("namespace {namespace:?} does not allow the node pool {pool:?}")]
    NodePoolNotAllowed { namespace: String, pool: String },
    #[error("namespace {namespace:?} does not allow the priority {priority}: its `max_priority` is {max}")]
    PriorityNotAllowed { namespace: String, priority: u32, max: u32 },
}

impl State {
    pub fn namespace(&self, name: &str) -> Option<&Arc<Stamped<Namespace>>> {
        self.access.namespaces.get(name)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &Arc<Stamped<Namespace>>> {
        self.access.namespaces.values()
    }

    pub fn policy(&self, name: &str) -> Option<&Arc<Stamped<Policy>>> {
        self.access.policies.get(name)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Stamped<Policy>>> {
        self.access.policies.values()
    }

    pub fn role(&self, id: RoleId) -> Option<&Arc<Stamped<Role>>> {
        self.access.roles.get(&id)
    }

    pub fn role_named(&self, name: &str) -> Option<&Arc<Stamped<Role>>> {
        self.roles().find(|role| role.name == name)
    }

    pub fn roles(&self) -> impl Iterator<Item = &Arc<Stamped<Role>>> {
        self.access.roles.values()
    }

    pub fn token(&self, accessor: AccessorId) -> Option<&Arc<Stamped<Token>>> {
        self.access.tokens.get(&accessor)
    }

    pub fn token_with_secret(&self, secret: &Digest) -> Option<&Arc<Stamped<Token>>> {
        self.token(*self.access.secrets.get(secret)?)
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Arc<Stamped<Token>>> {
        self.access.tokens.values()
    }

    /// The index of the latest bootstrap, which a reset file must name.
    pub fn bootstrapped(&self) -> Option<Index> {
        self.access.bootstrapped
    }

    /// Checks that no policy is attached to the namespace's jobs, since a later namespace of that name would inherit it.
    pub(crate) fn check_no_attached_policies(&self, namespace: &str) -> Result<(), AccessRejection> {
        let attached =
            self.policies().filter(|policy| policy.attachment.as_ref().is_some_and(|to| to.namespace == namespace));
        let policies: Vec<_> = attached.map(|policy| format!("{:?}", policy.name)).collect();
        if policies.is_empty() {
            return Ok(());
        }
        Err(AccessRejection::NamespaceHasPolicies { namespace: namespace.to_owned(), policies })
    }

    /// Checks that the job's namespace exists, and allows what the job uses.
    pub(crate) fn check_namespace(&self, job: &Job) -> Result<(), Rejection> {
        let namespace =
            self.namespace(&job.namespace).ok_or_else(|| Rejection::NoSuchNamespace(job.namespace.clone()))?;
        let tasks = job.groups.iter().flat_map(|group| &group.tasks);
        let drivers = tasks.map(|task| ("driver", &task.driver, &namespace.drivers));
        let networks = job.groups.iter().flat_map(|group| {
            let written = group.networks.iter().chain(group.tasks.iter().flat_map(|task| &task.resources.networks));
            written.filter(move |network| !self.only_publishes_ports(group, &network.mode))
        });
        let modes = networks.map(|network| ("network mode", &network.mode, &namespace.network_modes));
        match drivers.chain(modes).find(|(_, name, choices)| !choices.allows(name)) {
            Some((what, name, _)) => {
                Err(AccessRejection::NotAllowedHere { namespace: job.namespace.clone(), what, name: name.clone() }
                    .into())
            }
            None => Ok(()),
        }
    }
}

impl Txn<'_> {
    pub(crate) fn access(&mut self, command: &AccessCommand) -> Result<(), Rejection> {
        let access = &mut self.state.access;
        let now = self.now;
        match command {
            AccessCommand::PutNamespace(namespace) => {
                store(&mut access.namespaces, namespace.name.clone(), namespace, now);
                access.namespaces_modified = now.index;
                return Ok(());
            }
            AccessCommand::DeleteNamespace(name) => return self.delete_namespace(name),
            AccessCommand::PutPolicy(policy) => {
                let policy = store(&mut access.policies, policy.name.clone(), policy, now);
                self.emit(EventKind::PolicyUpserted, EventSubject::Policy(policy));
            }
            AccessCommand::DeletePolicy(name) => {
                let policy = access.policies.remove(name).ok_or_else(|| AccessRejection::NoSuchPolicy(name.clone()))?;
                self.emit(EventKind::PolicyDeleted, EventSubject::Policy(policy));
            }
            AccessCommand::PutRole(role) => self.put_role(role)?,
            AccessCommand::DeleteRole(id) => {
                let role = access.roles.remove(id).ok_or(AccessRejection::NoSuchRole(*id))?;
                self.emit(EventKind::RoleDeleted, EventSubject::Role(role));
            }
            AccessCommand::Bootstrap { token, resets } => {
                if let Some(index) = access.bootstrapped.filter(|index| !resets.contains(index)) {
                    return Err(AccessRejection::Bootstrapped(index).into());
                }
                self.create_token(token)?;
                self.state.access.bootstrapped = Some(now.index);
            }
            AccessCommand::CreateToken(token) => self.create_token(token)?,
            AccessCommand::UpdateToken { accessor, name, permissions: powers } => {
                let known = access.tokens.get(accessor).ok_or(AccessRejection::NoSuchToken(*accessor))?;
                let token = Token { name: name.clone(), permissions: powers.clone(), ..known.value.clone() };
                let token = store(&mut access.tokens, *accessor, &token, now);
                self.emit(EventKind::TokenUpserted, EventSubject::Token(token));
            }
            AccessCommand::DeleteToken(accessor) => {
                access.tokens.get(accessor).ok_or(AccessRejection::NoSuchToken(*accessor))?;
                self.remove_token(*accessor);
            }
        }
        self.state.access.modified = now.index;
        Ok(())
    }

    /// Deletes the namespace's finished jobs too, so that a later namespace of the same name does not inherit them.
    fn delete_namespace(&mut self, name: &str) -> Result<(), Rejection> {
        let state = &*self.state;
        if name == DEFAULT_NAMESPACE {
            return Err(AccessRejection::DefaultNamespace.into());
        }
        state.namespace(name).ok_or_else(|| Rejection::NoSuchNamespace(name.to_owned()))?;
        if let Some((key, _)) = state.variables(name, "").next() {
            return Err(crate::VariableRejection::NamespaceInUse(key.clone()).into());
        }
        let jobs: Vec<_> =
            state.jobs_from(JobKey::new(name, "")).take_while(|(key, _)| *key.namespace == *name).collect();
        if let Some(&(key, _)) = jobs.iter().find(|(_, job)| job.status() != JobStatus::Dead) {
            return Err(AccessRejection::NamespaceInUse(key.clone()).into());
        }
        let allocs: Vec<_> = state.allocs(..).filter(|alloc| *alloc.job.namespace == *name).cloned().collect();
        // A purged job has no record, though its tasks may still be stopping.
        if let Some(alloc) = allocs.iter().find(|alloc| !alloc.has_ended()) {
            return Err(AccessRejection::NamespaceInUse(alloc.job.clone()).into());
        }
        state.check_namespace_data(name)?;
        let claims: Vec<_> =
            state.claims(..).filter(|claim| *claim.owner.job.namespace == *name).map(|claim| claim.id).collect();
        let jobs: Vec<_> = jobs.into_iter().map(|(key, _)| key.clone()).collect();
        let evals: Vec<_> = state.evals(..).filter(|eval| *eval.job.namespace == *name).map(|eval| eval.id).collect();
        for claim in claims {
            self.remove_claim(claim);
        }
        self.forget_namespace(name);
        for alloc in &allocs {
            self.remove_alloc(alloc.id);
        }
        for eval in evals {
            self.remove_eval(eval);
        }
        for key in &jobs {
            self.remove_job(key);
        }
        if self.state.format() >= Format::Three {
            self.remove_history_of_namespace(name);
        }
        self.state.access.namespaces.remove(name);
        self.state.access.namespaces_modified = self.now.index;
        Ok(())
    }

    /// Removes the deployments and versions that outlive their jobs until they are garbage-collected.
    fn remove_history_of_namespace(&mut self, name: &str) {
        let deployments = self.state.deployments(..).filter(|deployment| *deployment.job.namespace == *name);
        for id in deployments.map(|deployment| deployment.id).collect::<Vec<_>>() {
            self.remove_deployment(id);
        }
        let versions = self.state.jobs.versions.values().filter(|version| version.job.namespace == name);
        for revision in versions.map(|version| version.revision()).collect::<Vec<_>>() {
            self.state.jobs.versions.remove(&revision);
        }
    }

    fn put_role(&mut self, role: &Role) -> Result<(), AccessRejection> {
        if self.state.role_named(&role.name).is_some_and(|other| other.id != role.id) {
            return Err(AccessRejection::RoleNameTaken(role.name.clone()));
        }
        if let Some(missing) = role.policies.iter().find(|name| self.state.policy(name).is_none()) {
            return Err(AccessRejection::NoSuchPolicy(missing.clone()));
        }
        let role = store(&mut self.state.access.roles, role.id, role, self.now);
        self.emit(EventKind::RoleUpserted, EventSubject::Role(role));
        Ok(())
    }

    fn create_token(&mut self, token: &Token) -> Result<(), AccessRejection> {
        let access = &mut self.state.access;
        if access.secrets.contains_key(&token.secret) {
            return Err(AccessRejection::SecretTaken);
        }
        access.secrets.insert(token.secret, token.accessor);
        let token = store(&mut access.tokens, token.accessor, token, self.now);
        self.emit(EventKind::TokenUpserted, EventSubject::Token(token));
        Ok(())
    }

    pub(crate) fn remove_token(&mut self, accessor: AccessorId) {
        let access = &mut self.state.access;
        if let Some(token) = access.tokens.remove(&accessor) {
            access.secrets.remove(&token.secret);
            access.modified = self.now.index;
            self.emit(EventKind::TokenDeleted, EventSubject::Token(token));
        }
    }
}
