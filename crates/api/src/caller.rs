//! Who is calling, and what their token allows.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::http::StatusCode;
use drover_model::Timestamp;
use drover_model::acl::{self, ANONYMOUS_POLICY, Capability, Policy, Powers, Resource, Token};
use drover_model::variable::{VariableKey, Workload};
use drover_protocol::root_key::{OWN_AUDIENCE, verify};
use drover_protocol::secret::digest;
use drover_state::{Stamped, State};

use crate::error::{Error, Result};
use crate::request::Request;

pub(crate) const NO_TOKEN: &str =
    "this needs a token. Set DROVER_TOKEN; a new cluster's first comes from `drover acl bootstrap`, run on a server";

/// In place of a namespace: all that the caller may see.
pub(crate) const EVERY_NAMESPACE: &str = "*";

#[derive(Clone, Default)]
pub(crate) struct Caller {
    pub token: Option<Arc<Stamped<Token>>>,
    /// Those of the token and its roles, or else the anonymous policy.
    pub policies: Vec<Arc<Stamped<Policy>>>,
    pub is_management: bool,
    /// The task whose identity was shown in place of a token.
    pub workload: Option<Workload>,
}

impl Caller {
    /// Anybody, when tokens are off.
    pub(crate) fn unchecked() -> Self {
        Self { is_management: true, ..Self::default() }
    }

    /// By the token that the request gives, or else by that of its session.
    pub(crate) fn of(state: &State, request: &Request, now: Timestamp) -> Result<Self> {
        match request.secret() {
            None if let Some(token) = request.session(state, now)? => Self::holding(state, token, now),
            secret => Self::identify(state, secret, now),
        }
    }

    pub(crate) fn identify(state: &State, secret: Option<&[u8]>, now: Timestamp) -> Result<Self> {
        let Some(secret) = secret else {
            let policy = state.policy(ANONYMOUS_POLICY).ok_or_else(|| Error::denied(NO_TOKEN))?;
            return Ok(Self { policies: vec![policy.clone()], ..Self::default() });
        };
        if let Some(workload) = workload_of(state, secret, now) {
            let policies = state.policies_of(&workload).cloned().collect();
            return Ok(Self { policies, workload: Some(workload), ..Self::default() });
        }
        let token = state.token_with_secret(&digest(secret));
        Self::holding(state, token.ok_or_else(|| Error::new(StatusCode::FORBIDDEN, "ACL token not found"))?, now)
    }

    fn holding(state: &State, token: &Arc<Stamped<Token>>, now: Timestamp) -> Result<Self> {
        if token.has_expired(now) {
            return Err(Error::new(StatusCode::FORBIDDEN, "ACL token expired"));
        }
        let names: BTreeSet<_> = match &token.powers {
            Powers::Management => BTreeSet::new(),
            Powers::Client { policies, roles } => {
                roles.iter().filter_map(|&id| state.role(id)).flat_map(|role| &role.policies).chain(policies).collect()
            }
        };
        Ok(Self {
            token: Some(token.clone()),
            policies: names.into_iter().filter_map(|name| state.policy(name)).cloned().collect(),
            is_management: token.powers == Powers::Management,
            workload: None,
        })
    }

    /// Who they are, if they are anybody: `deploy (1a2b3c4d)`, with the start of the token's accessor.
    pub(crate) fn in_words(&self) -> Option<String> {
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
            self.lacks(format_args!("the capability {capability} on the variable {path:?} of namespace {namespace:?}"))
        })
    }

    /// Whether they may do anything at all in the namespace.
    pub(crate) fn knows_namespace(&self, name: &str) -> bool {
        self.is_management || !self.granted(&Resource::Namespace, name).is_empty()
    }

    /// `name` is empty for a resource of which there is only one.
    pub(crate) fn require(&self, capability: Capability, resource: &Resource, name: &str) -> Result<()> {
        match name {
            _ if self.may(capability, resource, name) => Ok(()),
            "" => Err(self.lacks(format_args!("`{resource} {{ policy = \"{capability}\" }}`"))),
            name => Err(self.lacks(format_args!("the capability {capability} in {resource} {name:?}"))),
        }
    }

    pub(crate) fn require_management(&self) -> Result<()> {
        self.is_management.then_some(()).ok_or_else(|| Error::denied("this needs a management token"))
    }

    /// The namespaces, out of `asked`, in which they have `capability`. There must be one.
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
        match names.is_empty() {
            true => Err(self.lacks(format_args!("the capability {capability} in any namespace"))),
            false => Ok(Scope::Only(names)),
        }
    }

    fn lacks(&self, what: std::fmt::Arguments<'_>) -> Error {
        let who = match (&self.token, &self.workload) {
            (Some(_), _) => "the token",
            (_, Some(_)) => "the task's identity",
            _ => "no token was given, and the anonymous policy",
        };
        Error::denied(format_args!("{who} does not have {what}"))
    }
}

/// An identity that was made for somebody else opens nothing here, and none outlives its allocation.
fn workload_of(state: &State, secret: &[u8], now: Timestamp) -> Option<Workload> {
    let claims = verify(str::from_utf8(secret).ok()?, |id| state.root_key(id), now)?;
    claims.aud.iter().find(|audience| *audience == OWN_AUDIENCE)?;
    state.workload(claims.nomad_allocation_id, &claims.nomad_task)
}

/// The namespaces that a list covers.
#[derive(Clone)]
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
