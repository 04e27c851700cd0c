//! Whom the command line trusts to be an agent.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::cli::variable;

#[derive(Args, Default)]
pub(super) struct Trust {
    /// The certificate authority to trust, in place of the system's [env: DROVER_CACERT]
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// A folder of authorities to trust [env: DROVER_CAPATH]
    #[arg(long, global = true, hide_short_help = true, value_name = "FOLDER")]
    ca_path: Option<PathBuf>,
    /// A certificate to present [env: DROVER_CLIENT_CERT]
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    client_cert: Option<PathBuf>,
    /// That certificate's key [env: DROVER_CLIENT_KEY]
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    client_key: Option<PathBuf>,
    /// The name to expect in the agent's certificate [env: DROVER_TLS_SERVER_NAME]
    #[arg(long, global = true, hide_short_help = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Trust any certificate, so that anyone on the way can take your token [env: DROVER_SKIP_VERIFY]
    #[arg(long, global = true, hide_short_help = true)]
    tls_skip_verify: bool,
}

fn path(flag: &Option<PathBuf>, name: &str) -> Option<PathBuf> {
    flag.clone().or_else(|| variable(name).map(PathBuf::from))
}

impl Trust {
    pub(super) fn settings(&self, host: &str) -> Result<(Arc<ClientConfig>, ServerName<'static>)> {
        let provider = drover_protocol::crypto_provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = if self.tls_skip_verify || matches!(variable("SKIP_VERIFY").as_deref(), Some("true" | "1")) {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        } else {
            builder.with_root_certificates(self.authorities()?)
        };
        let config = match (path(&self.client_cert, "CLIENT_CERT"), path(&self.client_key, "CLIENT_KEY")) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(&key)
                    .with_context(|| format!("cannot read the key {}", key.display()))?;
                builder.with_client_auth_cert(certificates(&certificate)?, key)?
            }
            _ => bail!("give both -client-cert and -client-key, or neither"),
        };
        let name =
            self.tls_server_name.clone().or_else(|| variable("TLS_SERVER_NAME")).unwrap_or_else(|| host.to_owned());
        Ok((Arc::new(config), name.try_into().context("the agent's name cannot be in a certificate")?))
    }

    fn authorities(&self) -> Result<RootCertStore> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(match (path(&self.ca_cert, "CACERT"), path(&self.ca_path, "CAPATH")) {
            (Some(file), _) => certificates(&file)?,
            (None, Some(folder)) => {
                let found = rustls_native_certs::load_certs_from_paths(None, Some(&folder)).certs;
                ensure!(!found.is_empty(), "there is no certificate in {}", folder.display());
                found
            }
            (None, None) => rustls_native_certs::load_native_certs().certs,
        });
        Ok(store)
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = found.with_context(|| format!("cannot read the certificate {}", file.display()))?;
    ensure!(!found.is_empty(), "there is no PEM certificate in {}", file.display());
    Ok(found)
}

/// For `-tls-skip-verify`.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict {
        verify_tls12_signature(message, by, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict {
        verify_tls13_signature(message, by, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

type Verdict = Result<HandshakeSignatureValid, rustls::Error>;
