//! Whom the command line trusts to be an agent.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use drover_protocol::outside;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use crate::{nomad_variable, variable};

#[derive(Args, Clone, Default)]
pub(crate) struct Trust {
    /// The certificate authority to trust, in place of the system's [env: DROVER_CACERT]
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// A folder of authorities to trust [env: DROVER_CAPATH]
    #[arg(long, global = true, hide_short_help = true, value_name = "FOLDER")]
    ca_path: Option<PathBuf>,
    /// A certificate to present [env: DROVER_CLIENT_CERT]
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    pub client_cert: Option<PathBuf>,
    /// That certificate's key [env: DROVER_CLIENT_KEY]
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    pub client_key: Option<PathBuf>,
    /// The name to expect in the agent's certificate [env: DROVER_TLS_SERVER_NAME]
    #[arg(long, global = true, hide_short_help = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Trust any certificate, so that anyone on the way can take your token [env: DROVER_SKIP_VERIFY]
    #[arg(long, global = true, hide_short_help = true)]
    tls_skip_verify: bool,
    /// Whether the agent is Nomad's, to which no `DROVER_` variable applies.
    #[arg(skip)]
    is_nomad: bool,
}

impl Trust {
    pub(crate) fn of_nomad() -> Self {
        Self { is_nomad: true, ..Self::default() }
    }

    pub(crate) fn settings(&self, host: &str) -> Result<(Arc<ClientConfig>, ServerName<'static>)> {
        let variable = if self.is_nomad { nomad_variable } else { variable };
        let path = |flag: &Option<PathBuf>, name| flag.clone().or_else(|| variable(name).map(PathBuf::from));
        let (certificate, key) = (path(&self.client_cert, "CLIENT_CERT"), path(&self.client_key, "CLIENT_KEY"));
        ensure!(certificate.is_some() == key.is_some(), "give both -client-cert and -client-key, or neither");
        let trust = outside::ClientTls {
            ca_file: path(&self.ca_cert, "CACERT"),
            ca_folder: path(&self.ca_path, "CAPATH"),
            identity: certificate.zip(key),
            skip_verify: self.tls_skip_verify || matches!(variable("SKIP_VERIFY").as_deref(), Some("true" | "1")),
        };
        let config = trust.config()?;
        let name =
            self.tls_server_name.clone().or_else(|| variable("TLS_SERVER_NAME")).unwrap_or_else(|| host.to_owned());
        Ok((Arc::new(config), name.try_into().context("the agent's name cannot be in a certificate")?))
    }
}
