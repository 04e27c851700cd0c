//! The identities with which tasks and services log in to Consul.

use serde::{Deserialize, Serialize};

use crate::job::{Group, Identity, Provider, Service, Task};

/// The start of a service identity's name. The service's name follows, as the job writes it.
pub const SERVICE_IDENTITY_PREFIX: &str = "consul-service_";

/// The servers' `task_identity` and `service_identity`, for tasks and services that declare none themselves.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DefaultIdentities {
    pub task: Option<Identity>,
    pub service: Option<Identity>,
}

impl DefaultIdentities {
    /// No defaults, for servers that set neither.
    pub const NONE: &Self = &Self { task: None, service: None };

    /// The identity that `task` logs in with. It gets the default only if it or its group has a `consul` block.
    pub fn of_task<'a>(&'a self, group: &Group, task: &'a Task) -> Option<&'a Identity> {
        let own = task.all_identities().find(|identity| identity.name() == Identity::FOR_CONSUL);
        own.or(self.task.as_ref().filter(|_| task.consul.is_some() || group.consul.is_some()))
    }

    /// The identity that `service` is registered with; `None` unless its provider is Consul.
    pub fn of_service<'a>(&'a self, service: &'a Service) -> Option<&'a Identity> {
        service.identity.as_ref().or(self.service.as_ref()).filter(|_| service.provider == Provider::Consul)
    }
}
