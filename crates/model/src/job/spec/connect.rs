//! Consul's service mesh: sidecars and their proxies. These blocks are decoded so that they can be refused by name.

use drover_derive::spec;

use super::{Gateway, Identity, Logs, Resources, Settings, Signal, Texts, VolumeMount};
use crate::job::Nanos;

/// A service's `connect` block.
#[spec]
pub struct Connect {
    pub native: bool,
    pub sidecar_service: Option<SidecarService>,
    pub sidecar_task: Option<SidecarTask>,
    pub gateway: Option<Gateway>,
}

/// The `sidecar_service` block.
#[spec]
pub struct SidecarService {
    pub tags: Vec<String>,
    pub port: Option<String>,
    pub meta: Texts,
    pub proxy: Option<Proxy>,
    #[spec(json = "DisableDefaultTCPCheck")]
    pub disable_default_tcp_check: bool,
}

/// The `sidecar_task` block.
#[spec]
pub struct SidecarTask {
    pub name: Option<String>,
    pub driver: Option<String>,
    pub user: Option<String>,
    pub config: Settings,
    pub env: Texts,
    pub meta: Texts,
    pub resources: Option<Resources>,
    #[spec(json = "LogConfig")]
    pub logs: Option<Logs>,
    pub kill_signal: Option<Signal>,
    pub kill_timeout: Option<Nanos>,
    pub shutdown_delay: Option<Nanos>,
    #[spec(hcl = "volume_mount")]
    pub volume_mounts: Vec<VolumeMount>,
    #[spec(hcl = "identity")]
    pub identities: Vec<Identity>,
}

/// A sidecar's `proxy` block.
#[spec(dropped = ["ExposeConfig"])]
pub struct Proxy {
    pub local_service_address: Option<String>,
    pub local_service_port: u16,
    pub expose: Option<Expose>,
    pub upstreams: Vec<Upstream>,
    pub transparent_proxy: Option<TransparentProxy>,
    pub config: Settings,
}

/// A proxy's `expose` block.
#[spec(dropped = ["Path"])]
pub struct Expose {
    #[spec(hcl = "path")]
    pub paths: Vec<ExposePath>,
}

/// One `path` of an `expose` block.
#[spec]
pub struct ExposePath {
    pub path: String,
    pub protocol: String,
    pub local_path_port: u16,
    pub listener_port: String,
}

/// One `upstreams` block of a proxy.
#[spec]
pub struct Upstream {
    pub destination_name: String,
    pub destination_namespace: Option<String>,
    pub destination_peer: Option<String>,
    pub destination_partition: Option<String>,
    pub destination_type: Option<String>,
    pub datacenter: Option<String>,
    pub local_bind_port: u16,
    pub local_bind_address: Option<String>,
    pub local_bind_socket_path: Option<String>,
    pub local_bind_socket_mode: Option<String>,
    pub mesh_gateway: Option<UpstreamGateway>,
    pub config: Settings,
}

/// An upstream's `mesh_gateway` block.
#[spec]
pub struct UpstreamGateway {
    pub mode: Option<String>,
}

/// The `transparent_proxy` block.
#[spec]
pub struct TransparentProxy {
    #[spec(json = "UID")]
    pub uid: Option<String>,
    pub outbound_port: u16,
    pub exclude_inbound_ports: Vec<String>,
    pub exclude_outbound_ports: Vec<u16>,
    #[spec(json = "ExcludeOutboundCIDRs")]
    pub exclude_outbound_cidrs: Vec<String>,
    #[spec(json = "ExcludeUIDs")]
    pub exclude_uids: Vec<String>,
    #[spec(json = "NoDNS")]
    pub no_dns: bool,
}
