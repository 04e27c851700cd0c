//! Whether a certificate is in date.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, RootCertStore};

use super::{Check, Finding};

const CERTIFICATES: Check = Check("certificates");
/// The cluster renews its own with 15 days left.
const NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

/// rustls gives a certificate's dates only when it refuses it for them, so it is asked about the ends of time.
fn term(certificate: &CertificateDer<'_>) -> Option<(Timestamp, Timestamp)> {
    let parsed = ParsedCertificate::try_from(certificate).ok()?;
    let limit = |seconds| {
        let at = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
        match verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], at, &[]) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidYetContext { not_before: limit, .. }
                | CertificateError::ExpiredContext { not_after: limit, .. },
            )) => Timestamp::from_second(limit.as_secs().try_into().ok()?).ok(),
            _ => None,
        }
    };
    Some((limit(0).unwrap_or(Timestamp::UNIX_EPOCH), limit(u64::MAX).unwrap_or(Timestamp::MAX)))
}

pub fn judge(what: &str, certificate: Option<CertificateDer<'_>>, now: Timestamp, renewal: &str) -> Finding {
    let Some((from, until)) = certificate.as_ref().and_then(term) else {
        return CERTIFICATES.fault(format_args!("{what} cannot be read as a certificate"), renewal);
    };
    let (first_day, last_day) = (from.strftime("%F"), until.strftime("%F"));
    match now.duration_until(until) {
        left if left.is_negative() => CERTIFICATES.fault(format_args!("{what} expired on {last_day}"), renewal),
        _ if now < from => CERTIFICATES.fault(
            format_args!("{what} is not valid until {first_day}"),
            "Check the clock here, and where it was made.",
        ),
        left if left < NOTICE => CERTIFICATES.warning(format_args!("{what} expires on {last_day}"), renewal),
        _ => CERTIFICATES.ok(format_args!("{what} is valid until {last_day}")),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn a_certificate_is_judged_by_its_dates() {
        let mut terms = rcgen::CertificateParams::default();
        (terms.not_before, terms.not_after) = (rcgen::date_time_ymd(2030, 1, 1), rcgen::date_time_ymd(2030, 3, 1));
        terms.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let certificate = terms.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
        for (day, level, found) in [
            ("2029-12-31", Level::Fault, "it is not valid until 2030-01-01"),
            ("2030-02-01", Level::Ok, "it is valid until 2030-03-01"),
            ("2030-02-20", Level::Warning, "it expires on 2030-03-01"),
            ("2030-03-02", Level::Fault, "it expired on 2030-03-01"),
        ] {
            let now = format!("{day}T00:00Z").parse().unwrap();
            let finding = judge("it", Some(certificate.der().clone()), now, "");
            assert_eq!((finding.level, &*finding.found), (level, found));
        }
    }
}
