//! The `vault` block, and a client's `artifact` block.

use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::{Diagnostic, Node};
use drover_model::artifact::Limits;

use crate::section::Section;
use crate::value::{FromNode, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct Vault {
    pub enabled: bool,
    pub address: String,
    pub namespace: Option<String>,
    pub auth_path: String,
    pub default_role: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub ca_folder: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub server_name: Option<String>,
    pub skip_verify: bool,
    pub audience: Vec<String>,
    pub identity_ttl: Duration,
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
            ca_folder: None,
            cert_file: None,
            key_file: None,
            server_name: None,
            skip_verify: false,
            audience: vec!["vault.io".into()],
            identity_ttl: Duration::from_secs(60 * 60),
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
        vault.set("ca_path", &mut self.ca_folder);
        vault.set("cert_file", &mut self.cert_file);
        vault.set("key_file", &mut self.key_file);
        vault.set("tls_server_name", &mut self.server_name);
        vault.set("tls_skip_verify", &mut self.skip_verify);
        vault.block("default_identity", |identity| {
            identity.set("aud", &mut self.audience);
            identity.set_nonzero::<Duration, _>("ttl", &mut self.identity_ttl);
            identity.ignore("env extra_claims file");
        });
        vault.ignore("allow_unauthenticated task_token_ttl token");
    }
}

/// As in Nomad, a limit of zero is none.
pub(crate) fn read_limits(limits: &mut Limits, artifact: &mut Section<'_>) {
    let time =
        |node: &Node| Ok(Some(Duration::from_node(node)?).filter(|time| !time.is_zero()).unwrap_or(Duration::MAX));
    let unless_zero = |count| if count == 0 { u64::MAX } else { count };
    artifact.set_with("http_read_timeout", &mut limits.http_time, time);
    artifact.set_with("s3_timeout", &mut limits.s3_time, time);
    artifact.set_with("git_timeout", &mut limits.git_time, time);
    artifact.set_with("http_max_size", &mut limits.download_bytes, |node| size(node).map(unless_zero));
    artifact.set_with("decompression_size_limit", &mut limits.unpacked_bytes, |node| size(node).map(unless_zero));
    artifact.set_with("decompression_file_count_limit", &mut limits.files, |node| node.integer().map(unless_zero));
    artifact.ignore(
        "disable_artifact_inspection disable_filesystem_isolation filesystem_isolation_extra_paths gcs_timeout
         hg_timeout set_environment_variables",
    );
}

fn size(node: &Node) -> Result<u64> {
    let text = String::from_node(node)?.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim_end_matches('b');
    let (base, prefix) = unit.strip_suffix('i').map_or((1000f64, unit), |prefix| (1024.0, prefix));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let bytes = number.zip(power).map(|(number, power)| (number * base.powi(power as i32)) as u64);
    bytes.ok_or_else(|| Diagnostic::error(node.span, "expected a size such as \"10GB\""))
}
