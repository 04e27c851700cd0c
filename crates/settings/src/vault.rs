//! The `vault` block.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::{Attribute, Node};
use drover_model::claims::{CLAIM_NAMES, fill_claim};

use crate::section::Section;
use crate::value::{FromNode, Result, error_at};

/// How to reach Vault, and the identity that tasks log in with by default.
#[derive(Debug, Clone, PartialEq)]
pub struct Vault {
    pub enabled: bool,
    pub address: String,
    pub namespace: Option<String>,
    /// Where the JWT auth method is mounted.
    pub auth_path: String,
    pub default_role: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub ca_path: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub server_name: Option<String>,
    pub skip_verify: bool,
    pub audience: Vec<String>,
    pub identity_ttl: Duration,
    pub extra_claims: BTreeMap<String, String>,
}

impl Default for Vault {
    fn default() -> Self {
        Self {
            enabled: false,
            address: "https://vault.service.consul:8200".into(),
            namespace: None,
            auth_path: "jwt-nomad".into(),
            default_role: None,
            ca_file: None,
            ca_path: None,
            cert_file: None,
            key_file: None,
            server_name: None,
            skip_verify: false,
            audience: vec!["vault.io".into()],
            identity_ttl: Duration::from_secs(60 * 60),
            extra_claims: BTreeMap::new(),
        }
    }
}

impl Vault {
    pub(crate) fn read(&mut self, vault: &mut Section<'_>) {
        let is_another = |node: &Node| Ok(String::from_node(node)? != "default");
        vault.refuse_if("name", is_another, "drover talks to one Vault, and could send it what is meant for this one");
        vault.set("enabled", &mut self.enabled);
        vault.set("address", &mut self.address);
        vault.set("namespace", &mut self.namespace);
        vault.set("jwt_auth_backend_path", &mut self.auth_path);
        vault.set("create_from_role", &mut self.default_role);
        vault.set("ca_file", &mut self.ca_file);
        vault.set("ca_path", &mut self.ca_path);
        vault.set("cert_file", &mut self.cert_file);
        vault.set("key_file", &mut self.key_file);
        vault.set("tls_server_name", &mut self.server_name);
        vault.set("tls_skip_verify", &mut self.skip_verify);
        vault.block("default_identity", |identity| {
            identity.set("aud", &mut self.audience);
            identity.set_nonzero::<Duration, _>("ttl", &mut self.identity_ttl);
            for block in identity.blocks("extra_claims", 0) {
                for Attribute { name, value } in &block.body.attributes {
                    match claim(value) {
                        Ok(value) => drop(self.extra_claims.insert(name.text.clone(), value)),
                        Err(error) => identity.fail(error),
                    }
                }
            }
            identity.ignore("env file");
        });
        vault.ignore("allow_unauthenticated task_token_ttl token");
    }
}

fn claim(node: &Node) -> Result<String> {
    let written = node.text()?.plain();
    let unknown = |name| error_at(node, format!("a claim cannot use `{name}`")).suggest(name, CLAIM_NAMES);
    fill_claim(&written, &[""; CLAIM_NAMES.len()]).map_err(unknown)?;
    Ok(written)
}
