//! The rules that say who may call an endpoint.

use std::fmt;

use drover_model::PolicyId;
use drover_model::acl::{Capability, Resource};
use drover_state::State;

use super::caller::{Caller, EVERY_NAMESPACE, Scope};
use crate::error::{Error, Result};
use crate::http::Request;

/// Who may call an endpoint. With tokens off, anybody may.
#[derive(Debug, Clone)]
pub(crate) enum Rule {
    Open,
    /// Any token, or none if there is an anonymous policy. The answer holds only what the caller may see.
    AnyToken,
    /// No token, but a caller on a server's own machine.
    ServersMachine,
    Management,
    /// A capability on a resource of which there is one, or on the node pool that the path names.
    On(Resource, Capability),
    /// A capability in the namespace that the request names.
    Namespace(Capability),
    /// Either capability in that namespace.
    NamespaceEither(Capability, Capability),
    /// Like `Namespace`, but the request may name `*`. The handler keeps to the context's `scope`.
    Namespaces(Capability),
    /// Like `Namespaces(ReadJob)`, but a task's identity also has its own namespace.
    Catalog,
    AnyNamespace(Capability),
    EveryNamespace(Capability),
    /// A capability on the variable that the path names.
    Variable(Capability),
    /// This and the next three: a capability in the namespace of the record that the path names.
    Alloc(Capability),
    Eval(Capability),
    Deployment(Capability),
    ScalingPolicy(Capability),
    /// A capability in the namespace that the body names. The handler gets its body as `Unchecked`.
    NamespaceInBody(Capability),
    /// `write` on the node pool that the body names. The handler gets its body as `Unchecked`.
    PoolInBody,
    Both(&'static Rule, &'static Rule),
    Either(&'static Rule, &'static Rule),
    /// The inner rule, and nobody at all with tokens off: a token made then would open the cluster later.
    WithTokens(&'static Rule),
    /// The inner rule, or `ServersMachine` on a server that has no cluster yet, and so no tokens.
    BeforeBootstrap(&'static Rule),
}

impl Rule {
    /// Fails unless the rule lets `caller` make the request. Returns the namespaces that a list may cover.
    pub(crate) fn check(&self, caller: &Caller, state: &State, request: &Request) -> Result<Scope> {
        let check = |rule: &Self| rule.check(caller, state, request);
        let in_any_namespace = |capability| caller.scope(state, capability, EVERY_NAMESPACE).map(drop);
        // Only a caller who could read such a record somewhere may learn that this one does not exist.
        let on_record = |capability, namespace: Option<&str>| match namespace {
            Some(namespace) => caller.require_on_record(capability, namespace),
            None => in_any_namespace(capability),
        };
        match *self {
            Self::Namespaces(capability) => return caller.scope(state, capability, request.namespace()),
            Self::Catalog => return caller.catalog_scope(state, request.namespace()),
            Self::BeforeBootstrap(inner) => return check(inner),
            // The result is the second rule's scope, so a list route must put its namespace rule second.
            Self::Both(first, second) => return check(first).and_then(|_| check(second)),
            Self::Either(first, second) => return check(first).or_else(|refusal| check(second).or(Err(refusal))),
            Self::Open | Self::AnyToken | Self::PoolInBody => Ok(()),
            // With tokens on, the context has unwrapped this rule already.
            Self::WithTokens(_) => {
                Err(Error::invalid("ACL support disabled: the settings say `acl { enabled = false }`"))
            }
            Self::ServersMachine if request.provenance.servers_machine => Ok(()),
            Self::ServersMachine => Err(Error::denied(
                "this works only on a server's own machine, straight to that server, and not through a proxy or client",
            )),
            Self::Management => caller.require_management(),
            Self::On(Resource::NodePool, capability) => {
                caller.require(capability, &Resource::NodePool, &request.subject)
            }
            Self::On(ref resource, capability) => caller.require(capability, resource, ""),
            Self::Namespace(capability) => caller.require_in(request.namespace(), capability),
            Self::NamespaceEither(_, second) if caller.may_in(request.namespace(), second) => Ok(()),
            Self::NamespaceEither(first, _) => caller.require_in(request.namespace(), first),
            Self::AnyNamespace(capability) | Self::NamespaceInBody(capability) => in_any_namespace(capability),
            Self::EveryNamespace(capability) => caller.require_everywhere(state, capability),
            Self::Variable(capability) => caller.require_on_variable(capability, &request.variable_key()),
            Self::Alloc(capability) => {
                let alloc = request.id().ok().and_then(|id| state.alloc(id));
                on_record(capability, alloc.map(|alloc| &*alloc.job.namespace))
            }
            Self::Eval(capability) => {
                let eval = request.id().ok().and_then(|id| state.eval(id));
                on_record(capability, eval.map(|eval| &*eval.job.namespace))
            }
            Self::Deployment(capability) => {
                let deployment = request.id().ok().and_then(|id| state.deployment(id));
                on_record(capability, deployment.map(|deployment| &*deployment.job.namespace))
            }
            Self::ScalingPolicy(capability) => {
                let policy = request.id().ok().and_then(|id: PolicyId| state.scalable(id..=id).next());
                on_record(capability, policy.map(|policy| &*policy.version.job.namespace))
            }
        }?;
        Ok(Scope::NONE)
    }

    /// What is still to be required of the caller, once the body has said on what.
    pub(crate) fn deferred(&self) -> Option<(Resource, Capability)> {
        match *self {
            Self::NamespaceInBody(capability) => Some((Resource::Namespace, capability)),
            Self::PoolInBody => Some((Resource::NodePool, Capability::Write)),
            Self::Both(first, second) | Self::Either(first, second) => first.deferred().or(second.deferred()),
            Self::WithTokens(inner) | Self::BeforeBootstrap(inner) => inner.deferred(),
            _ => None,
        }
    }

    /// Whether the parameter `namespace` bears on the rule.
    pub(crate) fn is_namespaced(&self) -> bool {
        match self {
            Self::Namespace(_)
            | Self::NamespaceEither(..)
            | Self::Namespaces(_)
            | Self::Catalog
            | Self::Variable(_)
            | Self::NamespaceInBody(_) => true,
            Self::Both(first, second) | Self::Either(first, second) => first.is_namespaced() || second.is_namespaced(),
            _ => false,
        }
    }
}

/// What a caller needs, in the manual's words.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Rule::*;
        match self {
            Open => f.write_str("nothing"),
            AnyToken => f.write_str("any token"),
            ServersMachine => f.write_str("a server's machine"),
            Management => f.write_str("management"),
            WithTokens(inner) | BeforeBootstrap(inner) => inner.fmt(f),
            On(resource, capability) => write!(f, "`{resource}:{capability}`"),
            Namespace(needed)
            | Namespaces(needed)
            | Alloc(needed)
            | Eval(needed)
            | Deployment(needed)
            | ScalingPolicy(needed)
            | AnyNamespace(needed)
            | NamespaceInBody(needed) => {
                write!(f, "`{needed}`")
            }
            Catalog => Namespaces(Capability::ReadJob).fmt(f),
            EveryNamespace(needed) => write!(f, "`{needed}` in every namespace"),
            Variable(needed) => write!(f, "`variables:{needed}`"),
            PoolInBody => On(Resource::NodePool, Capability::Write).fmt(f),
            NamespaceEither(first, second) => write!(f, "`{first}` or `{second}`"),
            Both(first, second) => write!(f, "{first}, {second}"),
            Either(first, second) => write!(f, "{first} or {second}"),
        }
    }
}
