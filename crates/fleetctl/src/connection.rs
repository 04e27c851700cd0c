//! fleetctl's way of naming a cluster, on top of drover's.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use drover_client::Client;
use drover_command::Connection;
use percent_encoding::percent_decode_str;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct FleetConnection {
    /// The agent's API, in place of DROVER_ADDR: http://, https:// or unix://, with any token as its password
    #[arg(long, global = true, env = "FLEETCTL_ENDPOINT", hide_env_values = true, value_name = "URL")]
    endpoint: Option<String>,
    // clap does not read the variables of these three, since only a flag that was typed is refused without TLS.
    #[arg(long, global = true, hide = true)]
    ca_file: Option<PathBuf>,
    #[arg(long, global = true, hide = true)]
    cert_file: Option<PathBuf>,
    #[arg(long, global = true, hide = true)]
    key_file: Option<PathBuf>,
    #[arg(long, global = true, env = "FLEETCTL_TUNNEL", hide = true)]
    tunnel: Option<String>,
    #[arg(long, global = true, env = "FLEETCTL_DRIVER", hide = true)]
    driver: Option<String>,
    /// Only fleetctl's etcd driver had a use for this and the next.
    #[arg(long, global = true, hide = true)]
    etcd_key_prefix: Option<String>,
    #[arg(long, global = true, hide = true)]
    request_timeout: Option<f64>,
}

impl FleetConnection {
    pub(crate) fn client(&self, ours: &Connection) -> Result<Client> {
        if let Some(host) = self.tunnel.as_ref().filter(|host| !host.is_empty()) {
            bail!("drover does not support --tunnel: run `ssh -L 4646:127.0.0.1:4646 {host}`, and leave it out");
        }
        if self.driver.as_ref().is_some_and(|driver| !driver.eq_ignore_ascii_case("api")) {
            bail!("drover has no etcd, so its only --driver is API");
        }
        let mut connection = ours.clone();
        if let Some(endpoint) = self.endpoint.as_ref().filter(|endpoint| !endpoint.is_empty())
            && ours.address.is_none()
        {
            let (address, password) = without_password(endpoint.split(',').next().unwrap_or_default());
            connection.address = Some(address);
            connection.token = connection.token.or(password);
        }
        let address = connection.address()?;
        let tls = &mut connection.tls;
        for (ours, theirs, flag, variable) in [
            (&mut tls.ca_cert, &self.ca_file, "ca-file", "FLEETCTL_CA_FILE"),
            (&mut tls.client_cert, &self.cert_file, "cert-file", "FLEETCTL_CERT_FILE"),
            (&mut tls.client_key, &self.key_file, "key-file", "FLEETCTL_KEY_FILE"),
        ] {
            if address.is_tls() {
                let from_env = || std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
                *ours = ours.take().or_else(|| theirs.clone()).or_else(from_env);
            } else if theirs.is_some() {
                return Err(drover_command::TlsFlags::needs_tls(flag, &address));
            }
        }
        connection.client()
    }
}

fn without_password(url: &str) -> (String, Option<String>) {
    let parts = url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.split_once('@')?)));
    match parts.filter(|(_, (user, _))| !user.contains('/')) {
        Some((scheme, (user, rest))) => {
            let password =
                user.split_once(':').map(|(_, password)| percent_decode_str(password).decode_utf8_lossy().into());
            (format!("{scheme}://{rest}"), password)
        }
        None => (url.to_owned(), None),
    }
}
