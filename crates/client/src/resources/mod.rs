//! The API's endpoints, by resource. Each type here is made by the method of [`Client`] that has its name.

mod acl;
mod agent;
mod allocs;
mod fleet;
mod jobs;
mod nodes;
mod operator;
mod services;
mod variables;
mod volumes;

use drover_http::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::acl::{Namespaces, Policies, Roles, Tokens};
pub use self::agent::Agent;
pub use self::allocs::{Alloc, Deployment, Eval};
pub use self::fleet::Fleet;
pub use self::jobs::{Job, Jobs};
pub use self::nodes::{Introductions, Node, NodePools, Nodes};
pub use self::operator::{Keyring, Operator, SavedSnapshot};
pub use self::services::Services;
pub use self::variables::Variable;
pub use self::volumes::{Volume, Volumes};
use crate::request::Call;
use crate::{Client, Query, WriteRequest};

/// The answer of a write that reports nothing but its success.
pub type Ack = serde::de::IgnoredAny;

/// A client and a path, to which each endpoint adds its own ending.
#[derive(Debug, Clone)]
struct Base<'a> {
    client: &'a Client,
    path: String,
}

impl<'a> Base<'a> {
    fn new(client: &'a Client, path: impl Into<String>) -> Self {
        Self { client, path: path.into() }
    }

    fn call(&self, method: Method, ending: &str) -> Call {
        Call::new(self.client, method, format!("{}{ending}", self.path))
    }

    fn get<T: DeserializeOwned, P: Serialize>(&self, ending: &str) -> Query<T, P> {
        Query::new(self.call(Method::GET, ending))
    }

    fn put<T: DeserializeOwned, P: Serialize>(&self, ending: &str, body: &impl Serialize) -> WriteRequest<T, P> {
        WriteRequest::new(self.call(Method::PUT, ending).json(body))
    }

    /// A `PUT` with nothing to say.
    fn trigger<T: DeserializeOwned, P: Serialize>(&self, ending: &str) -> WriteRequest<T, P> {
        self.put(ending, &drover_wire::EmptyObject {})
    }

    fn delete<T: DeserializeOwned, P: Serialize>(&self, ending: &str) -> WriteRequest<T, P> {
        WriteRequest::new(self.call(Method::DELETE, ending))
    }
}

/// `base`, then a slash and the escaped `name`.
fn join(base: &str, name: impl std::fmt::Display) -> String {
    format!("{base}/{}", crate::escape(name))
}
