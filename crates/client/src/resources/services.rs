//! drover's own service catalog.

use drover_wire::service::{NamespaceServices, ServiceQuery, ServiceRegistration};

use super::{Ack, Base, join};
use crate::{Client, Query, WriteRequest};

impl Client {
    /// The service catalog.
    pub fn services(&self) -> Services<'_> {
        Services(Base::new(self, "/v1"))
    }
}

/// The service catalog.
#[derive(Debug, Clone)]
pub struct Services<'a>(Base<'a>);

impl Services<'_> {
    /// Lists the services' names, by namespace.
    pub fn list(&self) -> Query<Vec<NamespaceServices>> {
        self.0.get("/services")
    }

    /// Lists a service's instances: by default, the healthy ones.
    pub fn instances(&self, name: &str) -> Query<Vec<ServiceRegistration>, ServiceQuery> {
        self.0.get(&join("/service", name))
    }

    /// Takes one instance out of the catalog, until its task restarts.
    pub fn delete(&self, name: &str, id: &str) -> WriteRequest<Ack> {
        self.0.delete(&join(&join("/service", name), id))
    }
}
