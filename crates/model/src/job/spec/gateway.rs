//! Consul's service mesh: its gateways. These blocks are decoded so that they can be refused by name.

use std::collections::BTreeMap;

use drover_derive::spec;

use super::{Settings, Texts};
use crate::job::Nanos;

/// The `gateway` block inside `connect`.
#[spec]
pub struct Gateway {
    pub proxy: Option<GatewayProxy>,
    pub ingress: Option<Ingress>,
    pub terminating: Option<Terminating>,
    pub mesh: Option<Mesh>,
}

/// A gateway's `proxy` block.
#[spec]
pub struct GatewayProxy {
    pub connect_timeout: Option<Nanos>,
    pub envoy_gateway_bind_tagged_addresses: bool,
    pub envoy_gateway_bind_addresses: BTreeMap<String, BindAddress>,
    pub envoy_gateway_no_default_bind: bool,
    #[spec(json = "EnvoyDNSDiscoveryType")]
    pub envoy_dns_discovery_type: Option<String>,
    pub config: Settings,
}

/// One `envoy_gateway_bind_addresses` block.
#[spec]
pub struct BindAddress {
    #[spec(label)]
    pub name: String,
    pub address: String,
    pub port: u16,
}

/// A gateway's `ingress` block.
#[spec]
pub struct Ingress {
    #[spec(json = "TLS")]
    pub tls: Option<GatewayTls>,
    #[spec(hcl = "listener")]
    pub listeners: Vec<Listener>,
}

/// The `tls` block of an ingress gateway, or of one of its services.
#[spec]
pub struct GatewayTls {
    pub enabled: bool,
    #[spec(json = "TLSMinVersion")]
    pub tls_min_version: Option<String>,
    #[spec(json = "TLSMaxVersion")]
    pub tls_max_version: Option<String>,
    pub cipher_suites: Vec<String>,
    #[spec(json = "SDS")]
    pub sds: Option<SecretDiscovery>,
}

/// The `sds` block.
#[spec]
pub struct SecretDiscovery {
    pub cluster_name: String,
    pub cert_resource: String,
}

/// One `listener` of an ingress gateway.
#[spec]
pub struct Listener {
    pub port: u16,
    pub protocol: Option<String>,
    #[spec(hcl = "service")]
    pub services: Vec<IngressService>,
}

/// One `service` of a listener.
#[spec]
pub struct IngressService {
    pub name: String,
    pub hosts: Vec<String>,
    #[spec(json = "TLS")]
    pub tls: Option<GatewayTls>,
    pub request_headers: Option<HeaderEdits>,
    pub response_headers: Option<HeaderEdits>,
    pub max_connections: Option<u32>,
    pub max_pending_requests: Option<u32>,
    pub max_concurrent_requests: Option<u32>,
}

/// A `request_headers` or `response_headers` block.
#[spec]
pub struct HeaderEdits {
    pub add: Texts,
    pub set: Texts,
    pub remove: Vec<String>,
}

/// A gateway's `terminating` block.
#[spec]
pub struct Terminating {
    #[spec(hcl = "service")]
    pub services: Vec<LinkedService>,
}

/// One `service` of a terminating gateway.
#[spec]
pub struct LinkedService {
    pub name: String,
    #[spec(json = "CAFile")]
    pub ca_file: Option<String>,
    pub cert_file: Option<String>,
    pub key_file: Option<String>,
    #[spec(json = "SNI")]
    pub sni: Option<String>,
}

/// A gateway's `mesh` block, which has no settings.
#[spec]
pub struct Mesh {}
