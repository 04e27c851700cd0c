//! How a node reaches Vault.

use anyhow::{Result, ensure};
use drover_http::ClientTls;
use drover_settings::Vault;
use drover_vault::VaultConfig;

/// `None` unless the settings turn it on.
pub(super) fn config(settings: &Vault) -> Result<Option<VaultConfig>> {
    let Vault { enabled, address, namespace, auth_path, default_role, server_name, .. } = settings.clone();
    let Vault { ca_file, ca_path: ca_folder, cert_file, key_file, skip_verify, .. } = settings.clone();
    ensure!(cert_file.is_some() == key_file.is_some(), "give Vault both a `cert_file` and a `key_file`, or neither");
    let tls = ClientTls { ca_file, ca_dir: ca_folder, identity: cert_file.zip(key_file), skip_verify };
    Ok(enabled.then_some(VaultConfig { address, tls, server_name, namespace, auth_path, default_role }))
}
