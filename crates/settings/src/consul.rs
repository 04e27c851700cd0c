//! The `consul` block.

use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::Node;
use drover_model::consul::DefaultIdentities;
use drover_model::job::{Identity, Nanos};

use crate::section::Section;
use crate::value::{FromNode, Secret};

const DEFAULT_AUDIENCE: &str = "consul.io";

/// How to reach Consul. What is left unset is taken from Consul's own environment variables.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Consul {
    pub enabled: Option<bool>,
    pub address: Option<String>,
    pub token: Option<Secret>,
    /// `user:password`.
    pub auth: Option<Secret>,
    pub namespace: Option<String>,
    pub ssl: Option<bool>,
    pub verify_ssl: Option<bool>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub timeout: Option<Duration>,
    pub service_auth_method: Option<String>,
    pub task_auth_method: Option<String>,
    pub identities: DefaultIdentities,
}

impl Consul {
    pub(crate) fn read(&mut self, consul: &mut Section<'_>) {
        let is_another = |node: &Node| Ok(String::from_node(node)? != "default");
        consul.refuse_if("name", is_another, "drover talks to one Consul, and could send it this one's token");
        consul.set("enabled", &mut self.enabled);
        consul.set("address", &mut self.address);
        consul.set("token", &mut self.token);
        consul.set("auth", &mut self.auth);
        consul.set("namespace", &mut self.namespace);
        consul.set("ssl", &mut self.ssl);
        consul.set("verify_ssl", &mut self.verify_ssl);
        consul.set("ca_file", &mut self.ca_file);
        consul.set("cert_file", &mut self.cert_file);
        consul.set("key_file", &mut self.key_file);
        consul.set_nonzero::<Duration, _>("timeout", &mut self.timeout);
        consul.set("service_auth_method", &mut self.service_auth_method);
        consul.set("task_auth_method", &mut self.task_auth_method);
        consul.block("service_identity", |block| {
            self.identities.service = Some(read_identity(block));
            block.ignore("env file");
        });
        consul.block("task_identity", |block| {
            let mut identity = Identity { name: Some(Identity::FOR_CONSUL.into()), ..read_identity(block) };
            block.set("env", &mut identity.env);
            block.set("file", &mut identity.file);
            self.identities.task = Some(identity);
        });
        consul.ignore(
            "allow_unauthenticated auto_advertise checks_use_advertise client_auto_join client_failures_before_critical
             client_failures_before_warning client_http_check_name client_service_name grpc_address grpc_ca_file
             server_auto_join server_failures_before_critical server_failures_before_warning server_http_check_name
             server_rpc_check_name server_serf_check_name server_service_name share_ssl tags",
        );
    }
}

fn read_identity(block: &mut Section<'_>) -> Identity {
    let mut audience = vec![DEFAULT_AUDIENCE.to_owned()];
    let mut ttl = None::<Duration>;
    block.set("aud", &mut audience);
    block.set_nonzero::<Duration, _>("ttl", &mut ttl);
    block.ignore("extra_claims");
    Identity { audience, ttl: ttl.map(|ttl| Nanos(ttl.max(Identity::TTL_MIN))), ..Identity::default() }
}
