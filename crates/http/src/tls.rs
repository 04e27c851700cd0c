//! The TLS settings of a client: which authorities to trust, and which certificate to present.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys};

use crate::nist_p521;
use crate::verifier::{Trust, Verifier, public_key};

const PEM_BYTES_MAX: usize = 8 << 20;

/// The default trusts the system's authorities, and presents no certificate.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClientTls {
    pub ca_file: Option<PathBuf>,
    /// A directory of authorities, used if there is no `ca_file`.
    pub ca_dir: Option<PathBuf>,
    /// A certificate to present, and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientTlsError {
    #[error("cannot read the {what} {}: {cause}", path.display())]
    Unreadable { what: &'static str, path: PathBuf, cause: pem::Error },
    #[error("there is no PEM certificate in {}", .0.display())]
    Empty(PathBuf),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

impl ClientTls {
    /// Reads the files, and so blocks.
    pub fn config(&self) -> Result<ClientConfig, ClientTlsError> {
        let provider = Arc::new(nist_p521::provider());
        let trust = if self.skip_verify { None } else { Some(Trust::new(self.authorities()?)) };
        let verifier = Arc::new(Verifier { trust, algorithms: provider.signature_verification_algorithms });
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        let Some((certificate, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let unreadable = |cause| ClientTlsError::Unreadable { what: "key", path: key.clone(), cause };
        let key = read_pem(key).and_then(|pem| PrivateKeyDer::from_pem_slice(&pem)).map_err(unreadable)?;
        let identity = CertifiedKey::new(certificates(certificate)?, provider.key_provider.load_private_key(key)?);
        // rustls's own comparison would refuse a certificate of X.509 version 1, which servers take from a client.
        if identity.key.public_key() != Some(public_key(identity.end_entity_cert()?)?) {
            return Err(rustls::Error::from(InconsistentKeys::KeyMismatch).into());
        }
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
    }

    fn authorities(&self) -> Result<Certificates, ClientTlsError> {
        match (&self.ca_file, &self.ca_dir) {
            (Some(file), _) => certificates(file),
            (None, Some(dir)) => certificates_in(dir),
            (None, None) => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }
}

/// Reads a PEM file and drops its byte order marks, each of which would hide the section that follows it.
pub fn read_pem(file: &Path) -> Result<Vec<u8>, pem::Error> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(PEM_BYTES_MAX as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(pem::Error::Io)? > PEM_BYTES_MAX {
        let cause = format!("it is larger than the limit of {} MiB", PEM_BYTES_MAX >> 20);
        return Err(pem::Error::Io(io::Error::other(cause)));
    }
    Ok(String::from_utf8_lossy(&bytes).replace('\u{feff}', "").into_bytes())
}

type Certificates = Vec<CertificateDer<'static>>;

fn certificates(file: &Path) -> Result<Certificates, ClientTlsError> {
    let found = read_pem(file).and_then(|pem| CertificateDer::pem_slice_iter(&pem).collect());
    non_empty(
        found.map_err(|cause| ClientTlsError::Unreadable { what: "certificate", path: file.into(), cause })?,
        file,
    )
}

/// Such a directory often holds keys and other files too, which are skipped.
fn certificates_in(dir: &Path) -> Result<Certificates, ClientTlsError> {
    let unreadable =
        |cause| ClientTlsError::Unreadable { what: "folder", path: dir.into(), cause: pem::Error::Io(cause) };
    let files = dir.read_dir().map_err(unreadable)?.flatten().map(|entry| entry.path()).filter(|path| path.is_file());
    non_empty(files.flat_map(|file| certificates(&file).unwrap_or_default()).collect(), dir)
}

fn non_empty(found: Certificates, path: &Path) -> Result<Certificates, ClientTlsError> {
    if found.is_empty() { Err(ClientTlsError::Empty(path.into())) } else { Ok(found) }
}

/// Whether a certificate could be for `name`, a host name or an IP address.
pub fn is_server_name(name: &str) -> bool {
    ServerName::try_from(name).is_ok()
}

/// Encodes a DER certificate as PEM.
pub fn certificate_pem(der: &[u8]) -> String {
    let config = ::pem::EncodeConfig::new().set_line_ending(::pem::LineEnding::LF);
    ::pem::encode_config(&::pem::Pem::new("CERTIFICATE", der), config)
}
