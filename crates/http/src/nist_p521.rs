//! The curve P-521, which `ring` lacks and Go has.

use std::sync::LazyLock;

use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::elliptic_curve::sec1::ToSec1Point;
use p521::{PublicKey, SecretKey};
use ring::digest::{self, SHA256, SHA384, SHA512};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::crypto::{ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup, WebPkiSupportedAlgorithms};
use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id};
use rustls::{NamedGroup, PeerMisbehaved, SignatureScheme};

/// 521 bits, rounded up.
const FIELD_BYTES: usize = 66;

type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

static WITH_SHA512: Ecdsa = Ecdsa(&SHA512, alg_id::ECDSA_SHA512);
static WITH_SHA384: Ecdsa = Ecdsa(&SHA384, alg_id::ECDSA_SHA384);
static WITH_SHA256: Ecdsa = Ecdsa(&SHA256, alg_id::ECDSA_SHA256);
static OF_SCHEME: Algorithms = &[&WITH_SHA512];

static ALL: LazyLock<Vec<&'static dyn SignatureVerificationAlgorithm>> = LazyLock::new(|| {
    let own: [&dyn SignatureVerificationAlgorithm; 3] = [&WITH_SHA512, &WITH_SHA384, &WITH_SHA256];
    [ring_provider().signature_verification_algorithms.all, &own].concat()
});
/// In TLS 1.2 a scheme fixes only the hash, so a key on P-521 may sign under any of them. TLS 1.3 uses only the first
/// algorithm of a scheme.
static SCHEMES: LazyLock<Vec<(SignatureScheme, Algorithms)>> = LazyLock::new(|| {
    let with_own = |&(scheme, algorithms): &(SignatureScheme, Algorithms)| {
        let own: Option<&dyn SignatureVerificationAlgorithm> = match scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => Some(&WITH_SHA256),
            SignatureScheme::ECDSA_NISTP384_SHA384 => Some(&WITH_SHA384),
            _ => None,
        };
        (scheme, &*[algorithms, own.as_slice()].concat().leak())
    };
    let of_ring = ring_provider().signature_verification_algorithms.mapping.iter().map(with_own);
    of_ring.chain([(SignatureScheme::ECDSA_NISTP521_SHA512, OF_SCHEME)]).collect()
});

/// `ring`'s cryptography, with P-521 as the last choice.
pub(crate) fn provider() -> CryptoProvider {
    let mut provider = ring_provider();
    provider.signature_verification_algorithms = WebPkiSupportedAlgorithms { all: &ALL, mapping: &SCHEMES };
    // In TLS 1.2, a server uses a certificate only if the client offers its curve for the key exchange too.
    provider.kx_groups.push(&Ecdh);
    provider
}

#[expect(deprecated, reason = "`ring` has no post-quantum key exchange, but needs only a C compiler to build")]
fn ring_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[derive(Debug)]
struct Ecdsa(&'static digest::Algorithm, AlgorithmIdentifier);

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(&self, public_key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(digest::digest(self.0, message).as_ref(), &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

#[derive(Debug)]
struct Ecdh;

struct KeyExchange {
    secret: SecretKey,
    public: Vec<u8>,
}

impl SupportedKxGroup for Ecdh {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        let mut bytes = [0; FIELD_BYTES];
        SystemRandom::new().fill(&mut bytes).map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
        // Of all numbers of 521 bits, fewer than one in 2^260 is no key.
        bytes[0] &= 1;
        let secret = SecretKey::from_slice(&bytes).map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
        let public = secret.public_key().to_sec1_point(false).as_bytes().to_vec();
        Ok(Box::new(KeyExchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for KeyExchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, rustls::Error> {
        let peer = PublicKey::from_sec1_bytes(peer).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        let shared = p521::ecdh::diffie_hellman(self.secret.to_nonzero_scalar(), peer.as_affine());
        Ok(SharedSecret::from(&shared.raw_secret_bytes()[..]))
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
