//! A task's identities, and its access to Vault, Consul and other stores.

use drover_derive::spec;

use super::{ChangeMode, Settings, Signal, Texts};
use crate::job::Nanos;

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
    /// Retired in favour of `role`.
    pub policies: Vec<String>,
}

#[spec]
pub struct Consul {
    #[spec(default = "default")]
    pub cluster: String,
    pub namespace: Option<String>,
    pub partition: Option<String>,
}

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
