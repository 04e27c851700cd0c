//! Hashes, UUIDs and decryption.

use md5::{Digest, Md5};
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA512, digest};
use ring::rand::SystemRandom;
use rsa::pkcs1::DecodeRsaPrivateKey;
use rsa::pkcs8::DecodePrivateKey;
use rsa::{Pkcs1v15Encrypt, PrivateKey};
use uuid::{Builder, Uuid};

use super::encoding::base64_argument;
use super::{Call, Function, builtin};
use crate::Value;
use crate::eval::budget::Result;

/// The budget charged for one round of bcrypt, and for one RSA operation, which cost time and not memory.
const BCRYPT_ROUND_COST: usize = 4 << 10;
const RSA_COST: usize = 1 << 20;
/// Enough for a key of 8192 bits in PEM.
const RSA_KEY_BYTES_MAX: usize = 8 << 10;

pub(super) const ALL: &[Function] = &[
    builtin("bcrypt", 1..=2, bcrypt),
    builtin("md5", 1..=1, |call| call.map_text(|text| hex::encode(Md5::digest(text)))),
    builtin("rsadecrypt", 2..=2, rsadecrypt),
    builtin("sha1", 1..=1, |call| hash(call, &SHA1_FOR_LEGACY_USE_ONLY)),
    builtin("sha256", 1..=1, |call| hash(call, &SHA256)),
    builtin("sha512", 1..=1, |call| hash(call, &SHA512)),
    builtin("uuidv4", 0..=0, |call| {
        Ok(Value::string(Builder::from_random_bytes(random(call)?).into_uuid().to_string()))
    }),
    builtin("uuidv5", 2..=2, uuidv5),
];

fn hash(call: &Call<'_>, algorithm: &'static Algorithm) -> Result<Value> {
    call.map_text(|text| hex::encode(digest(algorithm, text.as_bytes())))
}

fn random(call: &Call<'_>) -> Result<[u8; 16]> {
    let bytes =
        ring::rand::generate(&SystemRandom::new()).map_err(|_| call.fail("got no random bytes from the system"))?;
    Ok(bytes.expose())
}

fn bcrypt(call: &Call<'_>) -> Result<Value> {
    let cost: u32 = if call.arguments.len() > 1 { call.integer(1)? } else { 10 };
    call.spend(2usize.saturating_pow(cost), BCRYPT_ROUND_COST)?;
    let hash = bcrypt::non_truncating_hash_with_salt(call.text(0)?, cost, random(call)?)
        .map_err(|error| call.fail(format_args!("failed: {error}")))?;
    Ok(Value::string(hash.format_for_version(bcrypt::Version::TwoA)))
}

fn rsadecrypt(call: &Call<'_>) -> Result<Value> {
    call.spend(1, RSA_COST)?;
    let pem = call.text(1)?;
    let key = Some(pem.trim())
        .filter(|pem| pem.len() <= RSA_KEY_BYTES_MAX)
        .and_then(|pem| PrivateKey::from_pkcs1_pem(pem).ok().or_else(|| PrivateKey::from_pkcs8_pem(pem).ok()))
        .ok_or_else(|| call.fail("needs an RSA private key of at most 8192 bits, in PEM form, with no password"))?;
    let clear = key.decrypt(Pkcs1v15Encrypt, &base64_argument(call)?);
    call.utf8(clear.map_err(|_| call.fail("cannot decrypt this with that key"))?)
}

fn uuidv5(call: &Call<'_>) -> Result<Value> {
    let namespace = match call.text(0)?.as_str() {
        "dns" => Uuid::NAMESPACE_DNS,
        "url" => Uuid::NAMESPACE_URL,
        "oid" => Uuid::NAMESPACE_OID,
        "x500" => Uuid::NAMESPACE_X500,
        other => other.parse().map_err(|_| call.fail("takes dns, url, oid, x500 or a UUID as its namespace"))?,
    };
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[namespace.as_bytes(), call.text(1)?.as_bytes()].concat());
    let bytes = std::array::from_fn(|index| hash.as_ref()[index]);
    Ok(Value::string(Builder::from_sha1_bytes(bytes).into_uuid().to_string()))
}
