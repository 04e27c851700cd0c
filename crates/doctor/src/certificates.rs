//! Whether a certificate is in date.

use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::{Check, Finding};

pub(crate) const CERTIFICATES: Check = Check("certificates");
/// The cluster renews its own certificates with 15 days left.
const NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

/// The first certificate in PEM text, in DER.
pub fn first_in_pem(text: &[u8]) -> Option<Vec<u8>> {
    CertificateDer::from_pem_slice(text).ok().map(|certificate| certificate.to_vec())
}

/// When a certificate's validity begins and ends.
fn validity(der: &[u8]) -> Option<(Timestamp, Timestamp)> {
    let certificate = Certificate::from_der(der).ok()?;
    let validity = certificate.tbs_certificate().validity();
    // jiff's range ends a day before the last second of 9999, which certificates use for "never".
    let timestamp = |time: x509_cert::time::Time| time.to_system_time().try_into().unwrap_or(Timestamp::MAX);
    Some((timestamp(validity.not_before), timestamp(validity.not_after)))
}

/// Checks the dates of the certificate `der`, which is called `what`. `renewal` says how to get a new one.
pub fn check_certificate(what: &str, der: Option<&[u8]>, now: Timestamp, renewal: &str) -> Finding {
    let Some((from, until)) = der.and_then(validity) else {
        return CERTIFICATES.fault(format_args!("{what} cannot be read as a certificate"), renewal);
    };
    let first_day = from.strftime("%F");
    let last_day = until.strftime("%F");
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
    use super::*;
    use crate::Level;

    #[test]
    fn a_certificate_is_judged_by_its_dates() {
        let mut params = rcgen::CertificateParams::default();
        params.not_before = rcgen::date_time_ymd(2030, 1, 1);
        params.not_after = rcgen::date_time_ymd(2030, 3, 1);
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let certificate = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
        for (day, level, found) in [
            ("2029-12-31", Level::Fault, "it is not valid until 2030-01-01"),
            ("2030-02-01", Level::Ok, "it is valid until 2030-03-01"),
            ("2030-02-20", Level::Warning, "it expires on 2030-03-01"),
            ("2030-03-02", Level::Fault, "it expired on 2030-03-01"),
        ] {
            let now = format!("{day}T00:00Z").parse().unwrap();
            let finding = check_certificate("it", Some(certificate.der()), now, "");
            assert_eq!((finding.level, &*finding.found), (level, found));
        }
    }
}
