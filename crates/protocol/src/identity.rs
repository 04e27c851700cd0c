//! An agent's own key, and the certificate that it presents.

use std::sync::Arc;

use bytes::Bytes;
use drover_model::NodeId;
use parking_lot::RwLock;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use crate::secret::digest;

/// The DER prefixes of an Ed25519 key's 32 bytes, in PKCS #8 and in a certificate (RFC 8410).
const ED25519_PRIVATE_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
const ED25519_PUBLIC_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 3, 0x21, 0];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum PublicKey {
    /// Identifies an agent.
    Ed25519(Bytes),
    /// Serves HTTPS, since browsers do not accept Ed25519.
    P256(Bytes),
}

impl PublicKey {
    pub(crate) fn of_agent(certificate: &CertificateDer<'_>) -> Option<Self> {
        let info = ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info();
        Some(Self::Ed25519(Bytes::copy_from_slice(info.strip_prefix(&ED25519_PUBLIC_PREFIX)?)))
    }

    /// The id of the node that holds this key. It is derived from the key, so no node can claim another's.
    pub fn node_id(&self) -> NodeId {
        let hash = digest(rcgen::PublicKeyData::der_bytes(self)).0;
        NodeId::from_bits(hash.iter().take(16).fold(0, |bits, &byte| bits << 8 | u128::from(byte)))
    }
}

/// The id of the `nth` node of an agent. Node 0 is `first` itself; only a simulator has more.
pub fn nth_node_id(first: NodeId, nth: u32) -> NodeId {
    match nth {
        0 => first,
        _ => PublicKey::Ed25519([&first.bits().to_be_bytes()[..], &nth.to_be_bytes()].concat().into()).node_id(),
    }
}

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        let (Self::Ed25519(bytes) | Self::P256(bytes)) = self;
        bytes
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        match self {
            Self::Ed25519(_) => &rcgen::PKCS_ED25519,
            Self::P256(_) => &rcgen::PKCS_ECDSA_P256_SHA256,
        }
    }
}

/// A private key. It presents a self-signed certificate until the cluster issues one, and switches to a renewed one
/// without a restart.
#[derive(Debug)]
pub struct Identity {
    public: PublicKey,
    certified: RwLock<Arc<CertifiedKey>>,
}

impl Identity {
    /// The agent key derived from these secret bytes.
    pub fn from_seed(seed: &[u8; 32]) -> Arc<Self> {
        let der = PrivatePkcs8KeyDer::from([&ED25519_PRIVATE_PREFIX[..], seed].concat());
        let pair = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&der, &rcgen::PKCS_ED25519);
        Self::new(&pair.expect("any 32 bytes are an Ed25519 key"), PublicKey::Ed25519)
    }

    /// A fresh key for serving HTTPS.
    pub fn for_https() -> Arc<Self> {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        Self::new(&pair.expect("the kernel gives random bytes"), PublicKey::P256)
    }

    fn new(pair: &rcgen::KeyPair, kind: fn(Bytes) -> PublicKey) -> Arc<Self> {
        let certificate = rcgen::CertificateParams::default().self_signed(pair).expect("the parameters are fixed");
        let key = rustls::crypto::ring::sign::any_supported_type(&PrivateKeyDer::Pkcs8(pair.serialize_der().into()));
        let certified = CertifiedKey::new(vec![certificate.into()], key.expect("both kinds of key are supported"));
        Arc::new(Self {
            public: kind(Bytes::copy_from_slice(pair.public_key_raw())),
            certified: RwLock::new(Arc::new(certified)),
        })
    }

    pub fn public_key(&self) -> &PublicKey {
        &self.public
    }

    /// Presents this certificate from the next connection on.
    pub fn set_certificate(&self, issued: &crate::authority::Issued) {
        let chain = issued.chain();
        let mut certified = self.certified.write();
        *certified = Arc::new(CertifiedKey::new(chain, certified.key.clone()));
    }

    fn certified(&self) -> Option<Arc<CertifiedKey>> {
        Some(self.certified.read().clone())
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.certified()
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], _: &[rustls::SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.certified()
    }

    fn has_certs(&self) -> bool {
        true
    }
}
