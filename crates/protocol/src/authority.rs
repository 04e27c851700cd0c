//! The certificate authority that a cluster makes for itself.
//!
//! Agents trust the authority's key, not its certificate, so the certificate can be renewed without notifying anyone.
//! When the key is rotated, the old one signs the new, and agents move their trust along that chain.

use std::time::Duration;

use bytes::Bytes;
use drover_model::trust::{Cluster, Digest};
use drover_model::{ClusterId, Timestamp};
use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose};
use rustls::RootCertStore;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use serde::{Deserialize, Serialize};

use crate::secret::digest;
use crate::{ClusterKey, PublicKey, WrongClusterKey};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
pub const AUTHORITY_LIFE: Duration = DAY.saturating_mul(3650);
pub const CERTIFICATE_LIFE: Duration = DAY.saturating_mul(30);
/// Certificates are dated back by this much, for machines whose clocks are behind.
const CLOCK_SKEW_MAX: Duration = DAY;

/// How many earlier keys still lead to the current one. Verifiers limit the length of a chain.
pub const EARLIER_KEYS_MAX: usize = 4;

/// How a P-256 signature begins in DER when both of its numbers take 33 bytes.
const FULL_SIGNATURE: [u8; 4] = [0x30, 70, 0x02, 33];

/// What an agent's certificate says that it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Server,
    Node,
}

impl Role {
    /// `.invalid` names no host (RFC 2606), and [`Authority::issue_https`] signs no name under it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Server => "server.drover.invalid",
            Self::Node => "node.drover.invalid",
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error("cannot open the cluster's certificate authority: {0}")]
    Key(#[from] WrongClusterKey),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("no HTTPS certificate is issued for the name {0:?}")]
    ReservedName(String),
}

/// A certificate and that of its authority, as DER.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Issued {
    pub certificate: Bytes,
    pub authority: Bytes,
    /// Half way through the certificate's life.
    pub renew_at: Timestamp,
    /// As in [`Cluster::cross_signed`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cross_signed: Vec<Bytes>,
}

impl Issued {
    /// The certificate chain that the holder presents in a handshake.
    pub(crate) fn chain(&self) -> Vec<CertificateDer<'static>> {
        let issuers =
            if self.cross_signed.is_empty() { std::slice::from_ref(&self.authority) } else { &self.cross_signed };
        std::iter::once(&self.certificate).chain(issuers).map(|der| CertificateDer::from(der.to_vec())).collect()
    }

    /// Whether this node's certificate is from the authority of `earlier`, under the same key or a later one.
    pub(crate) fn succeeds(&self, earlier: &Self, now: Timestamp) -> bool {
        fingerprint(&earlier.authority).is_some_and(|trusted| {
            fingerprint(&self.authority) == Some(trusted) || verify(&self.chain(), Role::Node, trusted, now).is_ok()
        })
    }
}

/// The cluster's certificate authority, with its key decrypted.
pub struct Authority {
    issuer: rcgen::Issuer<'static, KeyPair>,
    certificate: Bytes,
    cross_signed: Vec<Bytes>,
}

impl Authority {
    /// The record of a new cluster, with an authority of its own.
    pub fn found(id: ClusterId, version: u32, key: &ClusterKey, now: Timestamp) -> Result<Cluster, AuthorityError> {
        record(id, version, &KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?, key, now)
    }

    /// The same authority with a new certificate, wrapped by the current cluster key.
    pub fn renew(cluster: &Cluster, key: &ClusterKey, now: Timestamp) -> Result<Cluster, AuthorityError> {
        let renewed = record(cluster.id, cluster.version, &open_key(cluster, key)?, key, now)?;
        Ok(Cluster {
            incarnation: cluster.incarnation,
            epoch: cluster.epoch,
            cross_signed: cluster.cross_signed.clone(),
            ..renewed
        })
    }

    /// The same cluster with a new key for its authority. The old key signs it, and is not kept.
    pub fn rotate(cluster: &Cluster, key: &ClusterKey, now: Timestamp) -> Result<Cluster, AuthorityError> {
        let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut params = valid_for(authority_params(cluster.id), now, AUTHORITY_LIFE);
        // Both keys have one name, so this is how a verifier tells which has signed.
        params.use_authority_key_identifier_extension = true;
        let successor = params.signed_by(&pair, &Self::open(cluster, key)?.issuer)?;
        let mut cross_signed = vec![Bytes::copy_from_slice(successor.der())];
        if cluster.cross_signed.is_empty() {
            cross_signed.push(cluster.certificate.clone());
        }
        cross_signed.extend(cluster.cross_signed.iter().take(EARLIER_KEYS_MAX).cloned());
        let rotated = record(cluster.id, cluster.version, &pair, key, now)?;
        Ok(Cluster { incarnation: cluster.incarnation, epoch: cluster.epoch, cross_signed, ..rotated })
    }

    pub fn open(cluster: &Cluster, key: &ClusterKey) -> Result<Self, AuthorityError> {
        let issuer = rcgen::Issuer::new(authority_params(cluster.id), open_key(cluster, key)?);
        Ok(Self { issuer, certificate: cluster.certificate.clone(), cross_signed: cluster.cross_signed.clone() })
    }

    pub fn issue(&self, role: Role, key: &PublicKey, now: Timestamp) -> Result<Issued, AuthorityError> {
        self.sign(vec![role.name().to_owned()], key, now)
    }

    /// A certificate for serving HTTPS under these host names and addresses.
    pub fn issue_https(&self, names: &[String], key: &PublicKey, now: Timestamp) -> Result<Issued, AuthorityError> {
        let reserved = |name: &&String| name.contains('*') || name.to_ascii_lowercase().contains(".invalid");
        match names.iter().find(reserved) {
            Some(name) => Err(AuthorityError::ReservedName(name.clone())),
            None => self.sign(names.to_vec(), key, now),
        }
    }

    fn sign(&self, names: Vec<String>, key: &PublicKey, now: Timestamp) -> Result<Issued, AuthorityError> {
        let mut params = valid_for(CertificateParams::new(names)?, now, CERTIFICATE_LIFE);
        params.distinguished_name.push(DnType::CommonName, "drover agent");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let certificate = Bytes::copy_from_slice(params.signed_by(key, &self.issuer)?.der());
        Ok(Issued {
            certificate,
            authority: self.certificate.clone(),
            renew_at: now + CERTIFICATE_LIFE / 2,
            cross_signed: self.cross_signed.clone(),
        })
    }
}

fn open_key(cluster: &Cluster, key: &ClusterKey) -> Result<KeyPair, AuthorityError> {
    Ok(KeyPair::try_from(key.open(&cluster.authority_key)?)?)
}

fn record(
    id: ClusterId,
    version: u32,
    pair: &KeyPair,
    key: &ClusterKey,
    now: Timestamp,
) -> Result<Cluster, AuthorityError> {
    // One signature in four has the full length. Retrying until it does makes the log's size, and so the timing of
    // snapshots, deterministic, which the simulation needs to replay a seed.
    let certificate = loop {
        let certificate = valid_for(authority_params(id), now, AUTHORITY_LIFE).self_signed(pair)?;
        if certificate.der().last_chunk::<72>().is_some_and(|signature| signature.starts_with(&FULL_SIGNATURE)) {
            break certificate;
        }
    };
    Ok(Cluster {
        id,
        incarnation: id,
        epoch: now,
        version,
        certificate: Bytes::copy_from_slice(certificate.der()),
        certificate_expires: now + AUTHORITY_LIFE,
        authority_key: key.seal(&pair.serialize_der()),
        cross_signed: Vec::new(),
    })
}

fn authority_params(cluster: ClusterId) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("drover cluster {cluster}"));
    // Go's verifier counts a cross-signed successor against any limit on the length of a path.
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    params
}

fn valid_for(mut params: CertificateParams, now: Timestamp, life: Duration) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + now.since(Timestamp(0));
    params.not_before = now - CLOCK_SKEW_MAX;
    params.not_after = now + life;
    // The default serial number depends only on the key, and clients refuse two certificates with the same one.
    params.serial_number = Some([&[1], &crate::secret::random::<16>()[..]].concat().into());
    params
}

fn roots(authority: &[u8]) -> Option<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from(authority)).ok()?;
    Some(roots)
}

/// An authority's fingerprint: the hash of the public key in its certificate.
pub fn fingerprint(authority: &[u8]) -> Option<Digest> {
    Some(digest(&roots(authority)?.roots.first()?.subject_public_key_info))
}

/// Why a server's certificate is not trusted.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Untrusted {
    #[error("it has no certificate from a cluster yet")]
    NoCluster,
    #[error("it belongs to another cluster")]
    OtherCluster,
    #[error(
        "it belongs to a cluster that has since been recovered or restored elsewhere: stop it, and empty its folder"
    )]
    Superseded,
    #[error("its certificate is not valid: {0}")]
    Invalid(#[from] rustls::Error),
}

/// Checks that `chain` is a current certificate for `role` from the authority with the fingerprint `trusted`, or
/// from a later key that it has signed.
pub(crate) fn verify(
    chain: &[CertificateDer<'_>],
    role: Role,
    trusted: Digest,
    now: Timestamp,
) -> Result<(), Untrusted> {
    let [certificate, issuers @ ..] = chain else { return Err(Untrusted::NoCluster) };
    if issuers.is_empty() {
        return Err(Untrusted::NoCluster);
    }
    let anchor = issuers.iter().position(|issuer| fingerprint(issuer) == Some(trusted));
    let anchor = anchor.ok_or(Untrusted::OtherCluster)?;
    let roots = roots(&issuers[anchor]).ok_or(Untrusted::OtherCluster)?;
    let certificate = ParsedCertificate::try_from(certificate)?;
    let now = UnixTime::since_unix_epoch(now.since(Timestamp(0)));
    verify_server_cert_signed_by_trust_anchor(
        &certificate,
        &roots,
        &issuers[..anchor],
        now,
        crate::tls::algorithms().all,
    )?;
    Ok(verify_server_name(&certificate, &ServerName::try_from(role.name()).expect("a role is a DNS name"))?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity;

    const NOW: Timestamp = Timestamp(1_800_000_000_000_000_000);

    fn cluster() -> (Cluster, ClusterKey) {
        let key = ClusterKey::generate().parse().unwrap();
        (Authority::found(ClusterId::from_bits(1), 1, &key, NOW).unwrap(), key)
    }

    fn check(issued: &Issued, role: Role, cluster: &Cluster, now: Timestamp) -> Result<(), Untrusted> {
        verify(&issued.chain(), role, fingerprint(&cluster.certificate).unwrap(), now)
    }

    #[test]
    fn a_certificate_holds_for_its_role_its_cluster_and_its_time() {
        let (ours, key) = cluster();
        let (theirs, _) = cluster();
        let node = Identity::from_seed(&[1; 32]);
        let issued = Authority::open(&ours, &key).unwrap().issue(Role::Node, node.public_key(), NOW).unwrap();
        assert_eq!(check(&issued, Role::Node, &ours, NOW), Ok(()));
        assert!(matches!(check(&issued, Role::Server, &ours, NOW), Err(Untrusted::Invalid(_))));
        assert!(matches!(check(&issued, Role::Node, &ours, NOW + CERTIFICATE_LIFE + DAY), Err(Untrusted::Invalid(_))));
        assert_eq!(check(&issued, Role::Node, &theirs, NOW), Err(Untrusted::OtherCluster));
        let forged = Issued { authority: theirs.certificate.clone(), ..issued };
        assert!(matches!(check(&forged, Role::Node, &theirs, NOW), Err(Untrusted::Invalid(_))));
    }

    #[test]
    fn renewing_the_authority_changes_nobodys_trust() {
        let (old, key) = cluster();
        let later = NOW + AUTHORITY_LIFE / 2;
        let renewed = Authority::renew(&old, &key, later).unwrap();
        let server = Identity::from_seed(&[2; 32]);
        let issued = Authority::open(&renewed, &key).unwrap().issue(Role::Server, server.public_key(), later).unwrap();
        assert!(renewed.certificate_expires > old.certificate_expires);
        assert_eq!(check(&issued, Role::Server, &old, later), Ok(()));
    }

    #[test]
    fn trust_moves_from_earlier_keys_to_a_later_one_and_never_back() {
        let (first, key) = cluster();
        let rotations = std::iter::successors(Some(first), |last| Some(Authority::rotate(last, &key, NOW).unwrap()));
        let clusters: Vec<_> = rotations.take(EARLIER_KEYS_MAX + 2).collect();
        let server = Identity::from_seed(&[3; 32]);
        let issue = |cluster| Authority::open(cluster, &key).unwrap().issue(Role::Server, server.public_key(), NOW);
        let [forgotten, known @ .., latest] = &clusters[..] else { unreachable!() };
        let issued = issue(latest).unwrap();
        assert_eq!(check(&issued, Role::Server, forgotten, NOW), Err(Untrusted::OtherCluster));
        for earlier in known {
            assert_eq!(check(&issued, Role::Server, earlier, NOW), Ok(()));
            let mut stale = issue(earlier).unwrap();
            assert_eq!(check(&stale, Role::Server, latest, NOW), Err(Untrusted::OtherCluster));
            stale.cross_signed.clone_from(&latest.cross_signed);
            assert!(matches!(check(&stale, Role::Server, latest, NOW), Err(Untrusted::Invalid(_))));
        }
    }

    #[test]
    fn an_https_certificate_cannot_name_a_role() {
        let (cluster, key) = cluster();
        let authority = Authority::open(&cluster, &key).unwrap();
        for name in ["Server.Drover.INVALID", "*.drover.invalid"] {
            let issued = authority.issue_https(&[name.to_owned()], Identity::for_https().public_key(), NOW);
            assert!(matches!(issued, Err(AuthorityError::ReservedName(_))), "{name}");
        }
    }
}
