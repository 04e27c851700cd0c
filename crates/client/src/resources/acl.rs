//! Namespaces, and ACL policies, roles and tokens.

use drover_model::{AccessorId, RoleId};
use drover_wire::acl::{
    BootstrapRequest, Namespace, NamespaceReceipt, NamespaceRequest, OneTimeTokenReceipt, Policy, PolicyRequest, Role,
    RoleRequest, Token, TokenListQuery, TokenRequest,
};

use super::{Ack, Base, join};
use crate::{Client, Query, WriteRequest};

impl Client {
    /// Namespaces.
    pub fn namespaces(&self) -> Namespaces<'_> {
        Namespaces(Base::new(self, "/v1"))
    }

    /// ACL policies.
    pub fn policies(&self) -> Policies<'_> {
        Policies(Base::new(self, "/v1/acl"))
    }

    /// ACL roles.
    pub fn roles(&self) -> Roles<'_> {
        Roles(Base::new(self, "/v1/acl"))
    }

    /// ACL tokens.
    pub fn tokens(&self) -> Tokens<'_> {
        Tokens(Base::new(self, "/v1/acl"))
    }
}

/// Namespaces.
#[derive(Debug, Clone)]
pub struct Namespaces<'a>(Base<'a>);

impl Namespaces<'_> {
    /// Lists the namespaces that the token may see.
    pub fn list(&self) -> Query<Vec<Namespace>> {
        self.0.get("/namespaces")
    }

    /// One namespace.
    pub fn get(&self, name: &str) -> Query<Namespace> {
        self.0.get(&join("/namespace", name))
    }

    /// Creates or replaces a namespace. An agent of release 0.2 answers with no receipt.
    pub fn put(&self, request: &NamespaceRequest) -> WriteRequest<Option<NamespaceReceipt>> {
        self.0.put("/namespace", request)
    }

    /// Deletes a namespace, and its dead jobs with it.
    pub fn delete(&self, name: &str) -> WriteRequest<Ack> {
        self.0.delete(&join("/namespace", name))
    }
}

/// ACL policies.
#[derive(Debug, Clone)]
pub struct Policies<'a>(Base<'a>);

impl Policies<'_> {
    /// Lists the policies, without their rules.
    pub fn list(&self) -> Query<Vec<Policy>> {
        self.0.get("/policies")
    }

    /// Lists the policies of the client's token.
    pub fn own(&self) -> Query<Vec<Policy>> {
        self.0.get("/policy/self")
    }

    /// One policy, with its rules.
    pub fn get(&self, name: &str) -> Query<Policy> {
        self.0.get(&join("/policy", name))
    }

    /// Creates or replaces a policy.
    pub fn put(&self, name: &str, request: &PolicyRequest) -> WriteRequest<Ack> {
        self.0.put(&join("/policy", name), request)
    }

    /// Deletes a policy.
    pub fn delete(&self, name: &str) -> WriteRequest<Ack> {
        self.0.delete(&join("/policy", name))
    }
}

/// ACL roles.
#[derive(Debug, Clone)]
pub struct Roles<'a>(Base<'a>);

impl Roles<'_> {
    /// Lists the roles.
    pub fn list(&self) -> Query<Vec<Role>> {
        self.0.get("/roles")
    }

    /// One role, by id.
    pub fn get(&self, id: RoleId) -> Query<Role> {
        self.0.get(&join("/role", id))
    }

    /// One role, by name.
    pub fn named(&self, name: &str) -> Query<Role> {
        self.0.get(&join("/role/name", name))
    }

    /// Creates a role.
    pub fn create(&self, request: &RoleRequest) -> WriteRequest<Role> {
        self.0.put("/role", request)
    }

    /// Replaces a role.
    pub fn update(&self, id: RoleId, request: &RoleRequest) -> WriteRequest<Role> {
        self.0.put(&join("/role", id), request)
    }

    /// Deletes a role.
    pub fn delete(&self, id: RoleId) -> WriteRequest<Ack> {
        self.0.delete(&join("/role", id))
    }
}

/// ACL tokens.
#[derive(Debug, Clone)]
pub struct Tokens<'a>(Base<'a>);

impl Tokens<'_> {
    /// Makes a cluster's first token. Only a server's own machine may ask.
    pub fn bootstrap(&self, request: &BootstrapRequest) -> WriteRequest<Token> {
        self.0.put("/bootstrap", request)
    }

    /// Lists the tokens, without their secrets.
    pub fn list(&self) -> Query<Vec<Token>, TokenListQuery> {
        self.0.get("/tokens")
    }

    /// The client's token.
    pub fn own(&self) -> Query<Token> {
        self.0.get("/token/self")
    }

    /// One token.
    pub fn get(&self, accessor: AccessorId) -> Query<Token> {
        self.0.get(&join("/token", accessor))
    }

    /// Makes a token. Only this answer has its secret.
    pub fn create(&self, request: &TokenRequest) -> WriteRequest<Token> {
        self.0.put("/token", request)
    }

    /// Changes a token's name, type, policies and roles.
    pub fn update(&self, accessor: AccessorId, request: &TokenRequest) -> WriteRequest<Token> {
        self.0.put(&join("/token", accessor), request)
    }

    /// Deletes a token.
    pub fn delete(&self, accessor: AccessorId) -> WriteRequest<Ack> {
        self.0.delete(&join("/token", accessor))
    }

    /// Makes a secret that signs one browser in as the client's token.
    pub fn one_time(&self) -> WriteRequest<OneTimeTokenReceipt> {
        self.0.trigger("/token/onetime")
    }
}
