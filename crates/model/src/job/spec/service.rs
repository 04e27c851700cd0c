//! Services and their health checks.

use std::collections::BTreeMap;

use drover_derive::spec;

use super::{Connect, Identity, Texts};
use crate::job::Nanos;

#[spec(dropped = ["Id", "Namespace"])]
pub struct Service {
    /// `None` is `JOB-GROUP`, or `JOB-GROUP-TASK`.
    pub name: Option<String>,
    pub provider: Provider,
    #[spec(default = "default")]
    pub cluster: String,
    #[spec(json = "PortLabel")]
    pub port: Option<String>,
    pub address: Option<String>,
    pub address_mode: AddressMode,
    pub tags: Vec<String>,
    pub canary_tags: Vec<String>,
    pub enable_tag_override: bool,
    pub meta: Texts,
    pub canary_meta: Texts,
    pub tagged_addresses: Texts,
    #[spec(json = "TaskName")]
    pub task: Option<String>,
    pub on_update: OnUpdate,
    #[spec(hcl = "check")]
    pub checks: Vec<Check>,
    pub check_restart: Option<CheckRestart>,
    pub weights: Option<Weights>,
    pub identity: Option<Identity>,
    pub connect: Option<Box<Connect>>,
    pub kind: Option<String>,
}

#[spec]
pub enum Provider {
    Consul,
    Nomad,
}

#[spec]
pub enum AddressMode {
    Auto,
    Host,
    Driver,
    Alloc,
    AllocIpv6,
}

/// How a check's result bears on a rollout.
#[spec]
pub enum OnUpdate {
    RequireHealthy,
    IgnoreWarnings,
    Ignore,
}

#[spec(dropped = ["Id"])]
pub struct Check {
    pub name: Option<String>,
    #[spec(hcl = "type", json = "Type")]
    pub kind: Option<CheckKind>,
    #[spec(json = "PortLabel")]
    pub port: Option<String>,
    pub address_mode: Option<AddressMode>,
    pub advertise: Option<String>,
    pub interval: Nanos,
    pub timeout: Nanos,
    pub protocol: Option<String>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub header: BTreeMap<String, Vec<String>>,
    pub body: Option<String>,
    #[spec(json = "TLSServerName")]
    pub tls_server_name: Option<String>,
    #[spec(json = "TLSSkipVerify")]
    pub tls_skip_verify: bool,
    #[spec(json = "GRPCService")]
    pub grpc_service: Option<String>,
    #[spec(json = "GRPCUseTLS")]
    pub grpc_use_tls: bool,
    pub command: Option<String>,
    pub args: Vec<String>,
    #[spec(json = "TaskName")]
    pub task: Option<String>,
    pub expose: bool,
    pub initial_status: Option<String>,
    pub notes: Option<String>,
    pub success_before_passing: u32,
    pub failures_before_critical: u32,
    pub failures_before_warning: u32,
    /// `None` follows the service.
    pub on_update: Option<OnUpdate>,
    /// `None` follows the service.
    pub check_restart: Option<CheckRestart>,
}

#[spec]
pub enum CheckKind {
    Http,
    Tcp,
    Grpc,
    Script,
}

#[spec]
pub struct CheckRestart {
    pub limit: u32,
    #[spec(default = "1s")]
    pub grace: Nanos,
    pub ignore_warnings: bool,
}

#[spec]
pub struct Weights {
    #[spec(zero_is_unset)]
    pub passing: Option<u32>,
    #[spec(zero_is_unset)]
    pub warning: Option<u32>,
}
