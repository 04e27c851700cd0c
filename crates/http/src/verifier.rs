//! Judges a server's certificate. It takes what Go's clients take, since people make their certificates for those.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

#[derive(Debug)]
pub(crate) struct Verifier {
    /// With `None`, any certificate is accepted, but the server must still hold its key.
    pub trust: Option<Trust>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
pub(crate) struct Trust {
    authorities: RootCertStore,
    /// The same, as they were written. A server may present one of these as its own.
    certificates: Vec<CertificateDer<'static>>,
}

impl Trust {
    pub(crate) fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut authorities = RootCertStore::empty();
        authorities.add_parsable_certificates(certificates.iter().map(|certificate| certificate.as_ref().into()));
        Self { authorities, certificates }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(Trust { authorities, certificates }) = &self.trust {
            let parsed = ParsedCertificate::try_from(own)?;
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                authorities,
                intermediates,
                now,
                self.algorithms.all,
            ) {
                Err(error) if lacks_only_a_chain(&error) && certificates.iter().any(|trusted| trusted == own) => {}
                verified => verified?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        if algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Reads the certificate as an authority's, since only then does `webpki` take X.509 version 1.
pub(crate) fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let anchor = webpki::anchor_from_trusted_cert(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(webpki::spki_for_anchor(&anchor))
}

/// `webpki` gives these errors only for a certificate that is in date. A test holds it to that order.
fn lacks_only_a_chain(error: &Error) -> bool {
    *error == CertificateError::UnknownIssuer.into() || cause(error) == Some(&webpki::Error::CaUsedAsEndEntity)
}

fn cause(error: &Error) -> Option<&webpki::Error> {
    let Error::InvalidCertificate(CertificateError::Other(other)) = error else { return None };
    other.0.downcast_ref()
}

/// The text of an error from a connection. rustls has only the names of its variants for the commonest TLS failures.
pub fn connection_failure(error: &std::io::Error) -> String {
    use rustls::AlertDescription as Alert;
    let Some(tls) = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) else { return error.to_string() };
    let words = match (tls, cause(tls)) {
        (Error::InvalidCertificate(CertificateError::UnknownIssuer), _) => {
            "its certificate is not from a trusted authority"
        }
        (Error::InvalidCertificate(CertificateError::BadSignature), _) => {
            "its certificate has a signature that is not valid"
        }
        (Error::InvalidCertificate(CertificateError::BadEncoding), _) => "its certificate cannot be read",
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => {
            "its certificate is self-signed or an authority's, and is not itself among the trusted ones"
        }
        (_, Some(webpki::Error::UnsupportedCertVersion)) => {
            "its certificate is of X.509 version 1, which names no host: make one with a subjectAltName"
        }
        (Error::AlertReceived(Alert::HandshakeFailure | Alert::ProtocolVersion), _) => {
            "the server ended the TLS handshake: it wants a client certificate, or shares no version or cipher with drover"
        }
        (Error::AlertReceived(Alert::CertificateRequired | Alert::BadCertificate | Alert::UnknownCA), _) => {
            "the server wants a client certificate from an authority that it trusts"
        }
        (Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType), _) => "the server does not speak TLS",
        _ => return tls.to_string(),
    };
    words.to_owned()
}
