//! A task's identities, and its access to Vault, Consul and other stores.

use std::time::Duration;

use drover_derive::spec;

use super::{ChangeMode, Settings, Signal, Task, Texts};
use crate::job::Nanos;

/// The `vault` block: the Vault token that a task gets.
#[spec]
pub struct Vault {
    pub role: Option<String>,
    pub namespace: Option<String>,
    #[spec(default = "default")]
    pub cluster: String,
    #[spec(default = true)]
    pub env: bool,
    pub disable_file: bool,
    pub change_mode: ChangeMode,
    pub change_signal: Option<Signal>,
    pub allow_token_expiration: bool,
    /// Deprecated in favour of `role`.
    pub policies: Vec<String>,
}

/// The `consul` block of a group or task.
#[spec]
pub struct Consul {
    #[spec(default = "default")]
    pub cluster: String,
    pub namespace: Option<String>,
    pub partition: Option<String>,
}

/// The `identity` block: a workload identity, which is a JWT that the servers sign for a task or service.
#[spec]
pub struct Identity {
    pub name: Option<String>,
    #[spec(hcl = "aud")]
    pub audience: Vec<String>,
    #[spec(default = ChangeMode::Noop)]
    pub change_mode: ChangeMode,
    pub change_signal: Option<Signal>,
    pub env: bool,
    pub file: bool,
    pub filepath: Option<String>,
    pub service_name: Option<String>,
    #[spec(json = "TTL", zero_is_unset)]
    pub ttl: Option<Nanos>,
}

/// The `secret` block: values from a variable or from Vault, for use in `${secret...}`.
#[spec]
pub struct Secret {
    #[spec(label)]
    pub name: String,
    pub provider: String,
    #[spec(run_time)]
    pub path: String,
    pub config: Settings,
    #[spec(run_time)]
    pub env: Texts,
}

impl Identity {
    /// The name of the identity that authenticates to drover's own API.
    pub const DEFAULT: &str = "default";
    /// The name of the identity that a task logs in to Consul with.
    pub const FOR_CONSUL: &str = "consul_default";
    /// The name of the identity that a task logs in to Vault with.
    pub const FOR_VAULT: &str = "vault_default";
    /// The shortest `ttl`: a JWT's times are whole seconds, and it is renewed half way through.
    pub const TTL_MIN: Duration = Duration::from_secs(2);

    /// The identity's name, or [`Self::DEFAULT`] if it has none.
    pub fn name(&self) -> &str {
        self.name.as_deref().filter(|name| !name.is_empty()).unwrap_or(Self::DEFAULT)
    }
}

impl Secret {
    /// One text setting of `config`.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.config.get(key)?.as_str()
    }
}

impl Task {
    /// Whether some of the task's `${...}` may stand for what its `secret` blocks or `env` templates read.
    pub fn takes_variables_from_inputs(&self) -> bool {
        !self.secrets.is_empty() || self.templates.iter().any(|template| template.env)
    }

    /// The default identity, if it is declared, then the named ones.
    pub fn all_identities(&self) -> impl Iterator<Item = &Identity> {
        self.identity.iter().chain(&self.identities)
    }
}
