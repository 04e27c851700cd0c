//! The TLS layer of a connection between agents.
//!
//! It establishes only that the other side holds the key in its certificate. Whether that key is trusted is for
//! [`crate::handshake`] to decide, because servers must meet before there is an authority, and a node whose
//! certificate has expired must be able to ask for another.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{ConnectionCommon, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::Identity;
use crate::authority::Role;
use crate::net::Stream;

/// The result of a TLS handshake.
pub(crate) struct TlsSession {
    pub(crate) stream: Stream,
    pub(crate) chain: Vec<CertificateDer<'static>>,
    /// The channel binding: the same at both ends and unique to the session, so a man in the middle cannot match it.
    pub(crate) binding: [u8; 32],
}

/// The cryptography behind all of drover's TLS.
#[expect(deprecated, reason = "`ring` has no post-quantum key exchange, but builds with nothing besides a C compiler")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn algorithms() -> WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

pub(crate) async fn connect(stream: Stream, identity: &Arc<Identity>) -> io::Result<TlsSession> {
    // The provider's first choice, P-384, costs more than all the rest of a handshake, and is stronger than the keys.
    let kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    let provider = CryptoProvider { kx_groups, ..Arc::unwrap_or_clone(provider()) };
    let mut config = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(KeyPossessionVerifier))
        .with_client_cert_resolver(identity.clone());
    config.resumption = rustls::client::Resumption::disabled();
    let name = ServerName::try_from(Role::Server.name()).map_err(io::Error::other)?;
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, stream).await?;
    let (chain, binding) = peer_chain_and_binding(stream.get_ref().1)?;
    Ok(TlsSession { stream: Box::new(stream), chain, binding })
}

pub(crate) async fn accept(stream: Stream, identity: &Arc<Identity>) -> io::Result<TlsSession> {
    let mut config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .with_client_cert_verifier(Arc::new(KeyPossessionVerifier))
        .with_cert_resolver(identity.clone());
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    let stream = tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(stream).await?;
    let (chain, binding) = peer_chain_and_binding(stream.get_ref().1)?;
    Ok(TlsSession { stream: Box::new(stream), chain, binding })
}

fn peer_chain_and_binding<Side>(
    session: &ConnectionCommon<Side>,
) -> io::Result<(Vec<CertificateDer<'static>>, [u8; 32])> {
    let binding =
        session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).map_err(io::Error::other)?;
    Ok((session.peer_certificates().unwrap_or_default().to_vec(), binding))
}

#[derive(Debug)]
struct KeyPossessionVerifier;

type VerifyResult<T> = Result<T, Error>;

/// The part that the verifiers of both sides share.
macro_rules! checks_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> VerifyResult<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> VerifyResult<HandshakeSignatureValid> {
            rustls::crypto::verify_tls13_signature(message, certificate, signature, &algorithms())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

impl ServerCertVerifier for KeyPossessionVerifier {
    checks_signatures!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> VerifyResult<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for KeyPossessionVerifier {
    checks_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> VerifyResult<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }
}
