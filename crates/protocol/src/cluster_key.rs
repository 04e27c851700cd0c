//! The key that servers share. It authenticates them to each other, and encrypts the secrets kept in Raft.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use drover_model::trust::{Digest, Sealed};
use ring::{aead, hmac};

use crate::secret::random;

const KEY_BYTES_MIN: usize = 16;

/// The current key, and during a rotation the others that are still accepted.
#[derive(Clone)]
pub struct ClusterKey {
    current: Key,
    others: Vec<Key>,
}

/// One master key. A separate key is derived from it for each purpose.
#[derive(Clone)]
pub(crate) struct Key(hmac::Key);

impl Key {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, bytes))
    }

    /// Encrypts `secret`. The result can be opened only with the same `context`.
    pub(crate) fn seal(&self, secret: &[u8], context: &[u8]) -> bytes::Bytes {
        let nonce = random::<{ aead::NONCE_LEN }>();
        let mut bytes = Vec::with_capacity(nonce.len() + secret.len() + aead::MAX_TAG_LEN);
        bytes.extend_from_slice(&nonce);
        bytes.extend_from_slice(secret);
        let nonce = aead::Nonce::assume_unique_for_key(nonce);
        let tag =
            self.cipher().seal_in_place_separate_tag(nonce, aead::Aad::from(context), &mut bytes[aead::NONCE_LEN..]);
        bytes.extend_from_slice(tag.expect("a secret in memory is within the cipher's limit").as_ref());
        bytes.into()
    }

    pub(crate) fn open(&self, sealed: &[u8], context: &[u8]) -> Option<Vec<u8>> {
        let (&nonce, bytes) = sealed.split_first_chunk()?;
        let nonce = aead::Nonce::assume_unique_for_key(nonce);
        let mut bytes = bytes.to_vec();
        let length = self.cipher().open_in_place(nonce, aead::Aad::from(context), &mut bytes).ok()?.len();
        bytes.truncate(length);
        Some(bytes)
    }

    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        let mut derived = [0; 32];
        derived.copy_from_slice(hmac::sign(&self.0, purpose.as_bytes()).as_ref());
        derived
    }

    fn fingerprint(&self) -> Digest {
        Digest(self.derive("drover fingerprint"))
    }

    fn prover(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.derive("drover proof"))
    }

    fn cipher(&self) -> aead::LessSafeKey {
        let key = aead::UnboundKey::new(&aead::CHACHA20_POLY1305, &self.derive("drover seal"));
        aead::LessSafeKey::new(key.expect("a derived key has the cipher's length"))
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "a cluster key is at least {KEY_BYTES_MIN} random bytes in base64, as `drover operator gossip keyring generate` prints"
)]
pub struct BadClusterKey;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("its secrets are wrapped by the cluster key with fingerprint {}, which is not in `server {{ encrypt }}`", .0.short())]
pub struct WrongClusterKey(pub Digest);

impl FromStr for ClusterKey {
    type Err = BadClusterKey;

    /// Reads one key, or several with commas between them, the current one first.
    fn from_str(text: &str) -> Result<Self, BadClusterKey> {
        let mut keys = text.split(',').map(|key| match STANDARD.decode(key.trim()) {
            Ok(bytes) if bytes.len() >= KEY_BYTES_MIN => Ok(Key::new(&bytes)),
            _ => Err(BadClusterKey),
        });
        Ok(Self { current: keys.next().ok_or(BadClusterKey)??, others: keys.collect::<Result<_, _>>()? })
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ClusterKey({})", self.fingerprint().short())
    }
}

impl ClusterKey {
    /// A new key, as text for `encrypt`.
    pub fn generate() -> String {
        STANDARD.encode(random::<32>())
    }

    /// Identifies the current key without revealing it.
    pub fn fingerprint(&self) -> Digest {
        self.current.fingerprint()
    }

    fn all(&self) -> impl Iterator<Item = &Key> {
        std::iter::once(&self.current).chain(&self.others)
    }

    /// A proof that we hold the key. `context` must be unique to one side of one TLS session.
    pub(crate) fn prove(&self, context: &[u8]) -> Vec<u8> {
        hmac::sign(&self.current.prover(), context).as_ref().to_vec()
    }

    pub(crate) fn accepts(&self, context: &[u8], proof: &[u8]) -> bool {
        self.all().any(|key| hmac::verify(&key.prover(), context, proof).is_ok())
    }

    pub fn seal(&self, secret: &[u8]) -> Sealed {
        Sealed { key: self.fingerprint(), bytes: self.current.seal(secret, &[]) }
    }

    /// Like [`Self::seal`], under the key with this fingerprint, which during a rotation may not be the current one.
    pub fn seal_under(&self, fingerprint: Digest, secret: &[u8]) -> Result<Sealed, WrongClusterKey> {
        let key = self.all().find(|key| key.fingerprint() == fingerprint).ok_or(WrongClusterKey(fingerprint))?;
        Ok(Sealed { key: fingerprint, bytes: key.seal(secret, &[]) })
    }

    pub fn open(&self, sealed: &Sealed) -> Result<Vec<u8>, WrongClusterKey> {
        let key = self.all().find(|key| key.fingerprint() == sealed.key);
        key.and_then(|key| key.open(&sealed.bytes, &[])).ok_or(WrongClusterKey(sealed.key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_opens_only_for_a_ring_that_holds_its_key() {
        let old = ClusterKey::generate();
        let new = ClusterKey::generate();
        let key = |text: &str| text.parse::<ClusterKey>().unwrap();
        let sealed = key(&old).seal(b"the authority's key");
        assert!(!sealed.bytes.windows(9).any(|window| window == b"authority"));
        assert_eq!(key(&format!("{new}, {old}")).open(&sealed).unwrap(), b"the authority's key");
        assert_eq!(key(&new).open(&sealed), Err(WrongClusterKey(key(&old).fingerprint())));
    }

    #[test]
    fn a_proof_holds_only_for_its_own_context() {
        let key: ClusterKey = ClusterKey::generate().parse().unwrap();
        assert!(key.accepts(b"one session", &key.prove(b"one session")));
        assert!(!key.accepts(b"another session", &key.prove(b"one session")));
    }

    #[test]
    fn short_and_malformed_keys_are_refused() {
        for text in ["", "c2hvcnQ=", "not base64 at all, really not"] {
            assert_eq!(text.parse::<ClusterKey>().unwrap_err(), BadClusterKey);
        }
    }
}
