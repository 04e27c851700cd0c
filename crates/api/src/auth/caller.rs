//! Who is calling, and what their token allows.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::http::StatusCode;
use drover_model::acl::{self, ANONYMOUS_POLICY, Capability, Permissions, Policy, Resource, Token};
use drover_model::variable::{VariableKey, Workload};
use drover_model::{AllocId, Timestamp, Viewer};
use drover_protocol::root_key::{OWN_AUDIENCE, verify};
use drover_protocol::secret::digest;
use drover_state::{Stamped, State};
use serde::{Deserialize, Serialize};

use super::session;
use crate::error::{Error, Result};
use crate::http::Request;

pub(crate) const NO_TOKEN: &str =
    "this needs a token. Set DROVER_TOKEN; a new cluster's first comes from `drover acl bootstrap`, run on a server";

/// In place of a namespace: all that the caller may see.
pub(crate) const EVERY_NAMESPACE: &str = "*";

#[derive(Clone, Default)]
pub(crate) struct Caller {
    pub token: Option<Arc<Stamped<Token>>>,
    /// The policies of the token and its roles, or else the anonymous policy.
    pub policies: Vec<Arc<Stamped<Policy>>>,
    pub is_management: bool,
    /// The task whose identity was shown in place of a token.
    pub workload: Option<Workload>,
    /// The allocation of that task, with which the identity ends.
    pub alloc: Option<AllocId>,
    /// When the token or identity expires.
    pub expires: Option<Timestamp>,
}

impl Caller {
    /// The caller when tokens are off, who may do anything.
    pub(crate) fn unchecked() -> Self {
        Self { is_management: true, ..Self::default() }
    }

    /// Identifies the caller by the request's token, or else by its browser session.
    pub(crate) fn of(state: &State, request: &Request, now: Timestamp) -> Result<Self> {
        match request.secret() {
            None if let Some(token) = session::token(request, state, now)? => Self::with_token(state, token, now),
            secret => Self::identify(state, secret, now),
        }
    }

    /// `secret` is that of a token, or a workload identity.
    pub(crate) fn identify(state: &State, secret: Option<&[u8]>, now: Timestamp) -> Result<Self> {
        let Some(secret) = secret else {
            let policy = state.policy(ANONYMOUS_POLICY).ok_or_else(|| Error::denied(NO_TOKEN))?;
            return Ok(Self { policies: vec![policy.clone()], ..Self::default() });
        };
        if let Some(task) = Self::with_identity(state, secret, now) {
            return Ok(task);
        }
        let token = state.token_with_secret(&digest(secret));
        Self::with_token(state, token.ok_or_else(|| Error::new(StatusCode::FORBIDDEN, "ACL token not found"))?, now)
    }

    /// `None` unless `secret` is a workload identity whose audience is drover, and whose allocation still runs.
    fn with_identity(state: &State, secret: &[u8], now: Timestamp) -> Option<Self> {
        let claims = verify(str::from_utf8(secret).ok()?, |id| state.root_key(id), now)?;
        claims.aud.iter().find(|audience| *audience == OWN_AUDIENCE)?;
        let workload = state.workload(claims.nomad_allocation_id, &claims.nomad_task)?;
        Some(Self {
            policies: state.policies_of(&workload).cloned().collect(),
            workload: Some(workload),
            alloc: Some(claims.nomad_allocation_id),
            expires: claims.exp.map(Timestamp::from_seconds),
            ..Self::default()
        })
    }

    fn with_token(state: &State, token: &Arc<Stamped<Token>>, now: Timestamp) -> Result<Self> {
        if token.has_expired(now) {
            return Err(Error::new(StatusCode::FORBIDDEN, "ACL token expired"));
        }
        let names: BTreeSet<_> = match &token.permissions {
            Permissions::Management => BTreeSet::new(),
            Permissions::Client { policies, roles } => {
                roles.iter().filter_map(|&id| state.role(id)).flat_map(|role| &role.policies).chain(policies).collect()
            }
        };
        Ok(Self {
            token: Some(token.clone()),
            policies: names.into_iter().filter_map(|name| state.policy(name)).cloned().collect(),
            is_management: token.permissions == Permissions::Management,
            expires: token.expires,
            ..Self::default()
        })
    }

    /// The caller's name for people, such as `deploy (1a2b3c4d)`. `None` for an anonymous caller.
    pub(crate) fn display_name(&self) -> Option<String> {
        match (&self.token, &self.workload) {
            (Some(token), _) if token.name.is_empty() => Some(format!("token {}", token.accessor.short())),
            (Some(token), _) => Some(format!("{} ({})", token.name, token.accessor.short())),
            (_, Some(Workload { job, task, .. })) => Some(format!("task {task} of job {job}")),
            _ => None,
        }
    }

    fn granted(&self, resource: &Resource, name: &str) -> BTreeSet<Capability> {
        let rules = self.policies.iter().flat_map(|policy| &policy.rules);
        acl::granted(rules.filter(|rule| rule.resource == *resource), name)
    }

    pub(crate) fn may(&self, capability: Capability, resource: &Resource, name: &str) -> bool {
        self.is_management || self.granted(resource, name).contains(&capability)
    }

    pub(crate) fn may_on_variable(&self, capability: Capability, variable: &VariableKey) -> bool {
        let rules: Vec<_> = self.policies.iter().flat_map(|policy| &policy.rules).collect();
        self.is_management || acl::allows_variable(&rules, self.workload.as_ref(), capability, variable)
    }

    pub(crate) fn require_on_variable(&self, capability: Capability, variable: &VariableKey) -> Result<()> {
        let VariableKey { namespace, path } = variable;
        self.may_on_variable(capability, variable).then_some(()).ok_or_else(|| {
            self.refusal(format_args!(
                "the capability {capability} on the variable {path:?} of namespace {namespace:?}"
            ))
        })
    }

    /// Whether the caller may do anything at all in the namespace.
    pub(crate) fn knows_namespace(&self, name: &str) -> bool {
        self.is_management || !self.granted(&Resource::Namespace, name).is_empty()
    }

    /// `name` is empty for a resource of which there is only one.
    pub(crate) fn require(&self, capability: Capability, resource: &Resource, name: &str) -> Result<()> {
        match name {
            _ if self.may(capability, resource, name) => Ok(()),
            "" => Err(self.refusal(format_args!("`{resource} {{ policy = \"{capability}\" }}`"))),
            name => Err(self.refusal(format_args!("the capability {capability} in {resource} {name:?}"))),
        }
    }

    pub(crate) fn may_in(&self, namespace: &str, capability: Capability) -> bool {
        self.may(capability, &Resource::Namespace, namespace)
    }

    pub(crate) fn require_in(&self, namespace: &str, capability: Capability) -> Result<()> {
        self.require(capability, &Resource::Namespace, namespace)
    }

    /// For a record that was asked for by its id. The refusal names its namespace only to a caller who knows that.
    pub(crate) fn require_on_record(&self, capability: Capability, namespace: &str) -> Result<()> {
        if self.knows_namespace(namespace) {
            return self.require(capability, &Resource::Namespace, namespace);
        }
        Err(self.refusal(format_args!("the capability {capability} in the namespace of this id")))
    }

    /// For what may name anything of any namespace, such as an agent's log.
    pub(crate) fn require_everywhere(&self, state: &State, capability: Capability) -> Result<()> {
        if state.namespaces().all(|namespace| self.may(capability, &Resource::Namespace, &namespace.name)) {
            return Ok(());
        }
        Err(self.refusal(format_args!("the capability {capability} in every namespace")))
    }

    /// The namespaces, out of `asked`, whose services the caller may look up. A task always has its own.
    pub(crate) fn catalog_scope(&self, state: &State, asked: &str) -> Result<Scope> {
        let own = self.workload.as_ref().map(|workload| &*workload.job.namespace);
        let own = own.filter(|own| [EVERY_NAMESPACE, own].contains(&asked));
        match (self.scope(state, Capability::ReadJob, asked), own) {
            (Ok(Scope::Only(mut names)), Some(own)) => {
                names.insert(own.to_owned());
                Ok(Scope::Only(names))
            }
            (Err(_), Some(own)) => Ok(Scope::Only([own.to_owned()].into())),
            (granted, _) => granted,
        }
    }

    pub(crate) fn require_management(&self) -> Result<()> {
        self.is_management.then_some(()).ok_or_else(|| Error::denied("this needs a management token"))
    }

    /// The namespaces, out of `asked`, in which the caller has `capability`. Fails if there is none.
    pub(crate) fn scope(&self, state: &State, capability: Capability, asked: &str) -> Result<Scope> {
        if asked != EVERY_NAMESPACE {
            return self
                .require(capability, &Resource::Namespace, asked)
                .map(|()| Scope::Only([asked.to_owned()].into()));
        }
        if self.is_management {
            return Ok(Scope::All);
        }
        let names = state.namespaces().map(|namespace| &namespace.name);
        let names: BTreeSet<_> =
            names.filter(|name| self.may(capability, &Resource::Namespace, name)).cloned().collect();
        if names.is_empty() {
            return Err(self.refusal(format_args!("the capability {capability} in any namespace")));
        }
        Ok(Scope::Only(names))
    }

    fn refusal(&self, needed: std::fmt::Arguments<'_>) -> Error {
        let who = match (&self.token, &self.workload) {
            (Some(_), _) => "the token",
            (_, Some(_)) => "the task's identity",
            _ => "no token was given, and the anonymous policy",
        };
        Error::denied(format_args!("{who} does not have {needed}"))
    }
}

impl Viewer for Caller {
    fn may(&self, capability: Capability, resource: &Resource, name: &str) -> bool {
        Caller::may(self, capability, resource, name)
    }

    fn may_on_variable(&self, capability: Capability, variable: &VariableKey) -> bool {
        Caller::may_on_variable(self, capability, variable)
    }

    fn is_management(&self) -> bool {
        self.is_management
    }

    fn token(&self) -> Option<&Token> {
        self.token.as_ref().map(|token| &token.value)
    }
}

/// The namespaces that a list covers.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Scope {
    All,
    Only(BTreeSet<String>),
}

impl Scope {
    pub(crate) const NONE: Self = Self::Only(BTreeSet::new());

    pub(crate) fn covers(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(namespace),
        }
    }
}
