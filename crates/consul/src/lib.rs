//! A client of a Consul agent's HTTP API. It knows nothing of who watches or registers what.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | [`Consul`]: the address, the token and the errors of every call |
//! | `agent` | The local agent: its attributes, services and checks |
//! | `service` | [`ServiceDefinition`]: a service and its checks, as the agent registers them |
//! | `query` | Blocking queries of keys and the catalog, for templates |
//! | `filtering` | Tells an empty list from one that ACLs have emptied |
//! | `acl` | [`Token`]: logs a workload identity in and out |

mod acl;
mod agent;
mod client;
mod filtering;
mod query;
mod service;

pub use self::acl::Token;
pub use self::agent::{AgentCheck, AgentService};
pub use self::client::{Consul, ConsulConfig, ConsulConfigError, ConsulError, TokenWithheld};
pub use self::query::{QueryCursor, instances_as_health, services_as_catalog};
pub use self::service::{CheckPlan, CheckProbe, ServiceDefinition, can_run_check};
