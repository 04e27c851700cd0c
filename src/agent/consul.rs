//! How a node reaches Consul: by its settings, or else by the variables that Consul's own command line reads.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drover_consul::ConsulConfig;
use drover_http::ClientTls;
use drover_settings::{Consul, Settings};

const DEFAULT_ADDRESS: &str = "127.0.0.1:8500";
const DEFAULT_AUTH_METHOD: &str = "nomad-workloads";
const TIMEOUT: Duration = Duration::from_secs(5);

/// `None` if the settings turn it off.
pub(super) fn config(settings: &Settings) -> Result<Option<ConsulConfig>> {
    let Consul {
        enabled,
        address,
        token,
        auth,
        namespace,
        ssl,
        verify_ssl,
        ca_file,
        cert_file,
        key_file,
        timeout,
        service_auth_method,
        task_auth_method,
        identities: _,
    } = settings.consul.clone();
    if enabled == Some(false) {
        return Ok(None);
    }
    let path = |name| variable(name).map(Into::into);
    let certificate = cert_file.or(path("CLIENT_CERT"));
    let key = key_file.or(path("CLIENT_KEY"));
    ensure!(certificate.is_some() == key.is_some(), "give Consul both a `cert_file` and a `key_file`, or neither");
    let token = match (token, variable("HTTP_TOKEN_FILE")) {
        (Some(token), _) => Some(token.0),
        (None, Some(file)) => {
            Some(super::files::read(file.as_ref())?.with_context(|| format!("there is no file {file}"))?)
        }
        (None, None) => variable("HTTP_TOKEN"),
    };
    Ok(Some(ConsulConfig {
        address: address.or(variable("HTTP_ADDR")).unwrap_or(DEFAULT_ADDRESS.into()),
        https: ssl.or(flag("HTTP_SSL")?).unwrap_or(false),
        tls: ClientTls {
            ca_file: ca_file.or(path("CACERT")),
            ca_dir: path("CAPATH"),
            identity: certificate.zip(key),
            skip_verify: verify_ssl.or(flag("HTTP_SSL_VERIFY")?) == Some(false),
        },
        server_name: variable("TLS_SERVER_NAME"),
        token,
        auth: auth.map(|auth| auth.0).or(variable("HTTP_AUTH")),
        namespace: namespace.or(variable("NAMESPACE")),
        timeout: timeout.unwrap_or(TIMEOUT),
        max_stale: settings.client.as_ref().map_or(Duration::MAX, |client| client.max_stale),
        service_auth_method: service_auth_method.unwrap_or(DEFAULT_AUTH_METHOD.into()),
        task_auth_method: task_auth_method.unwrap_or(DEFAULT_AUTH_METHOD.into()),
        optional: settings.dev && enabled.is_none(),
    }))
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(format!("CONSUL_{name}")).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn flag(name: &str) -> Result<Option<bool>> {
    let read = |value: String| match &*value.to_ascii_lowercase() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => anyhow::bail!("CONSUL_{name} is {value:?}: expected true or false"),
    };
    variable(name).map(read).transpose()
}
