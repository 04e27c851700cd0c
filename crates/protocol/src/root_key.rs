//! A decrypted root key, which encrypts variables and signs workload identities.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::job::Texts;
use drover_model::variable::{Encrypted, RootKey, VariableKey};
use drover_model::{AllocId, KeyId, Timestamp};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cluster_key::Key;
use crate::secret::random;
use crate::{ClusterKey, WrongClusterKey};

/// The audience that an identity needs for drover's own API.
pub const OWN_AUDIENCE: &str = "nomadproject.io";

pub struct OpenRootKey {
    id: KeyId,
    key: Key,
}

/// The claims of a workload identity, under Nomad's names, which Vault roles refer to. Times are in Unix seconds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Claims {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iss: Option<String>,
    pub sub: String,
    pub aud: Vec<String>,
    pub jti: String,
    pub iat: i64,
    pub nbf: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp: Option<i64>,
    pub nomad_namespace: String,
    pub nomad_job_id: String,
    pub nomad_allocation_id: AllocId,
    /// Empty in the identity of a service.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub nomad_task: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nomad_service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vault_role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vault_namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Texts::is_empty")]
    pub extra_claims: Texts,
}

pub fn unix_seconds(time: Timestamp) -> i64 {
    time.0 / 1_000_000_000
}

impl OpenRootKey {
    pub fn generate(wrapper: &ClusterKey) -> RootKey {
        let id = KeyId::from_bits(u128::from_le_bytes(random()));
        let secret = random::<32>();
        let public = Self { id, key: Key::new(&secret) }.signer().public_key().as_ref().to_vec();
        RootKey { id, secret: wrapper.seal(&secret), public: public.into() }
    }

    pub fn open(key: &RootKey, wrapper: &ClusterKey) -> Result<Self, WrongClusterKey> {
        Ok(Self { id: key.id, key: Key::new(&wrapper.open(&key.secret)?) })
    }

    /// Encrypts `items`. The result can be decrypted only as the items of this same variable.
    pub fn encrypt(&self, variable: &VariableKey, items: &Texts) -> Encrypted {
        Encrypted { key: self.id, bytes: self.key.seal(json!(items).to_string().as_bytes(), &bound_to(variable)) }
    }

    pub fn decrypt(&self, variable: &VariableKey, items: &Encrypted) -> Option<Texts> {
        serde_json::from_slice(&self.key.open(&items.bytes, &bound_to(variable))?).ok()
    }

    /// Signs `claims` as a JSON Web Token.
    pub fn sign(&self, claims: &Claims) -> String {
        let parts = [json!({"alg": "EdDSA", "kid": self.id, "typ": "JWT"}), json!(claims)];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(self.signer().sign(signed.as_bytes())))
    }

    fn signer(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&self.key.derive("drover identity")).expect("any 32 bytes are a seed")
    }
}

fn bound_to(variable: &VariableKey) -> Vec<u8> {
    format!("{}\0{}", variable.namespace, variable.path).into()
}

fn read<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).ok()?).ok()
}

/// A token's `exp` claim if it has one, or `None` if `token` is not a JWT. The signature is not checked.
pub fn expiry(token: &str) -> Option<Option<i64>> {
    read::<Claims>(token.split('.').nth(1)?).map(|claims| claims.exp)
}

/// The claims of a token that one of the cluster's keys signed, unless it has expired.
pub fn verify<'a>(token: &str, key: impl FnOnce(KeyId) -> Option<&'a RootKey>, now: Timestamp) -> Option<Claims> {
    #[derive(Deserialize)]
    struct Header {
        kid: KeyId,
    }
    let (signed, signature) = token.rsplit_once('.')?;
    let (header, claims) = signed.split_once('.')?;
    let public = UnparsedPublicKey::new(&ED25519, &key(read::<Header>(header)?.kid)?.public);
    public.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
    read::<Claims>(claims).filter(|claims| claims.exp.is_none_or(|exp| unix_seconds(now) < exp))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> (RootKey, OpenRootKey) {
        let wrapper = ClusterKey::generate().parse().unwrap();
        let key = OpenRootKey::generate(&wrapper);
        (key.clone(), OpenRootKey::open(&key, &wrapper).unwrap())
    }

    #[test]
    fn items_open_only_at_their_own_path() {
        let (_, key) = key();
        let items = Texts::from([("word".into(), "plum".into())]);
        let encrypted = key.encrypt(&VariableKey::new("default", "a"), &items);
        assert_eq!(key.decrypt(&VariableKey::new("default", "a"), &encrypted), Some(items));
        assert_eq!(key.decrypt(&VariableKey::new("default", "b"), &encrypted), None);
    }

    #[test]
    fn a_token_holds_only_under_its_own_key_and_until_it_expires() {
        let (public, open) = key();
        let (other, _) = key();
        let claims = Claims { exp: Some(1), ..Claims::default() };
        let token = open.sign(&claims);
        assert_eq!(verify(&token, |_| Some(&public), Timestamp(0)), Some(claims));
        assert_eq!(verify(&token, |_| Some(&public), Timestamp(1_000_000_000)), None);
        assert_eq!(verify(&token, |_| Some(&other), Timestamp(0)), None);
    }
}
