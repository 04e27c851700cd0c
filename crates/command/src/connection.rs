//! The flags and environment variables that name an agent, turned into a client.

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::Args;
use drover_client::{Address, Client, ClientTls, Config, Proxies};

use crate::saved_token;

/// `DROVER_NAME`, or else `NOMAD_NAME`.
pub fn env_var(name: &str) -> Option<String> {
    std::env::var(format!("DROVER_{name}")).ok().filter(|value| !value.is_empty()).or_else(|| nomad_env_var(name))
}

fn nomad_env_var(name: &str) -> Option<String> {
    std::env::var(format!("NOMAD_{name}")).ok().filter(|value| !value.is_empty())
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The agent's API [env: DROVER_ADDR] [default: http://127.0.0.1:4646]
    #[arg(long, global = true, hide_short_help = true, value_name = "URL")]
    pub address: Option<String>,
    /// The secret of an API token [env: DROVER_TOKEN]
    #[arg(long, global = true, hide_short_help = true)]
    pub token: Option<String>,
    /// The namespace, or * for all [env: DROVER_NAMESPACE]
    #[arg(long, global = true, hide_short_help = true)]
    pub namespace: Option<String>,
    /// The region [env: DROVER_REGION]
    #[arg(long, global = true, hide_short_help = true)]
    region: Option<String>,
    #[command(flatten)]
    pub tls: TlsFlags,
}

impl Connection {
    /// From the flag, or else from the environment.
    pub fn namespace(&self) -> Option<String> {
        self.namespace.clone().or_else(|| env_var("NAMESPACE"))
    }

    /// Whether the user has said where the agent is.
    pub fn has_address(&self) -> bool {
        self.address.is_some() || env_var("ADDR").is_some()
    }

    pub fn address(&self) -> Result<Address> {
        let address = self.address.clone().or_else(|| env_var("ADDR"));
        Ok(address
            .map(|address| address.parse())
            .transpose()
            .map_err(drover_client::Error::Address)?
            .unwrap_or_default())
    }

    pub fn client(&self) -> Result<Client> {
        let address = self.address()?;
        self.tls.refuse_unused(&address)?;
        let token = self.token.clone().or_else(|| env_var("TOKEN")).or_else(|| saved_token::read(&address.to_string()));
        Ok(Client::new(Config {
            token: token.map(trim_token),
            namespace: self.namespace(),
            region: self.region.clone().or_else(|| env_var("REGION")),
            ..self.tls.config(address, env_var)?
        })?)
    }

    /// A client of the same port at another host. The user has not named that host, so it gets no token.
    pub fn client_at_host(&self, host: &str) -> Result<Client> {
        let address = self.address()?.at_host(host).context("a Unix socket has no port to try at another host")?;
        Ok(Client::new(self.tls.config(address, env_var)?)?)
    }
}

/// A client of an agent in this process, whatever the environment says.
pub fn local_client(address: &str, token: Option<String>) -> Result<Client> {
    Ok(Client::new(Config { address: address.parse()?, token, ..Config::default() })?)
}

/// A client of a Nomad. No flag or `DROVER_` variable applies, since those are meant for drover.
pub fn nomad_client(address: &str, token: Option<String>) -> Result<Client> {
    Ok(Client::new(Config {
        token: token.or_else(|| nomad_env_var("TOKEN")).map(trim_token),
        region: nomad_env_var("REGION"),
        ..TlsFlags::default().config(address.parse()?, nomad_env_var)?
    })?)
}

/// A token is often the whole of a file, with its newline and any byte order mark.
fn trim_token(token: String) -> String {
    token.trim_start_matches('\u{feff}').trim().to_owned()
}

#[derive(Args, Clone, Default)]
pub struct TlsFlags {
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
}

impl TlsFlags {
    /// Refuses a flag that would be dropped. Variables are not checked, since they are set for many agents.
    fn refuse_unused(&self, address: &Address) -> Result<()> {
        let verifying = [("ca-cert", self.ca_cert.is_some()), ("ca-path", self.ca_path.is_some())];
        let others = [
            ("client-cert", self.client_cert.is_some()),
            ("client-key", self.client_key.is_some()),
            ("tls-server-name", self.tls_server_name.is_some()),
            ("tls-skip-verify", self.tls_skip_verify),
        ];
        let first_given =
            |flags: &[(&'static str, bool)]| flags.iter().find_map(|&(name, given)| given.then_some(name));
        if !address.is_tls()
            && let Some(flag) = first_given(&verifying).or(first_given(&others))
        {
            return Err(Self::needs_tls(flag, address));
        }
        if self.skips_verification(env_var)
            && let Some(flag) = first_given(&verifying)
        {
            bail!("`-{flag}` has no effect while -tls-skip-verify or DROVER_SKIP_VERIFY trusts any certificate");
        }
        Ok(())
    }

    /// The error for a TLS flag that was given with an address that has no TLS.
    pub fn needs_tls(flag: &str, address: &Address) -> anyhow::Error {
        anyhow!("`-{flag}` is for TLS, and {address} has none: write https:// in the address, or leave the flag out")
    }

    fn skips_verification(&self, variable: fn(&str) -> Option<String>) -> bool {
        self.tls_skip_verify || matches!(variable("SKIP_VERIFY").as_deref(), Some("true" | "1"))
    }

    /// The configuration for `address` without a token. `variable` looks up what the flags leave open.
    fn config(&self, address: Address, variable: fn(&str) -> Option<String>) -> Result<Config> {
        let path = |flag: &Option<PathBuf>, name| flag.clone().or_else(|| variable(name).map(PathBuf::from));
        let certificate = path(&self.client_cert, "CLIENT_CERT");
        let key = path(&self.client_key, "CLIENT_KEY");
        let is_paired = certificate.is_some() == key.is_some();
        ensure!(is_paired || !address.is_tls(), "give both -client-cert and -client-key, or neither");
        let tls = ClientTls {
            ca_file: path(&self.ca_cert, "CACERT"),
            ca_dir: path(&self.ca_path, "CAPATH"),
            identity: certificate.zip(key),
            skip_verify: self.skips_verification(variable),
        };
        let tls_server_name = self.tls_server_name.clone().or_else(|| variable("TLS_SERVER_NAME"));
        Ok(Config { address, tls, tls_server_name, proxies: Proxies::from_env(), ..Config::default() })
    }
}
