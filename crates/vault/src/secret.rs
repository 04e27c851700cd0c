//! What a response of Vault's says of its own lifetime.

use std::time::Duration;

use drover_model::Timestamp;
use serde_json::Value;

use crate::lease::grace_period;

/// For a secret with no lease and no `ttl` item.
const REREAD_EVERY: Duration = Duration::from_secs(5 * 60);
const REREAD_MIN: Duration = Duration::from_secs(1);
const NEVER: Duration = Duration::from_secs(u32::MAX as u64);
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A view of the body of a response. It stays JSON, since templates may read any part of it.
#[derive(Clone, Copy)]
pub struct Secret<'a>(pub &'a Value);

impl<'a> Secret<'a> {
    /// Whether it has a lease, or is a token, which has one of its own.
    pub fn is_leased(self) -> bool {
        self.lease_id().is_some() || self.token().is_some()
    }

    /// Whether reading it again would give another.
    pub fn is_dynamic(self) -> bool {
        self.is_leased() || self.certificate_expiry().is_some() || self.secret_id_ttl().is_some()
    }

    /// How long a process may go on with a secret that has just been replaced: half of what is left of it then.
    /// `None` for one that does not run out.
    pub fn grace_period(self, now: Timestamp) -> Option<Duration> {
        if self.is_leased() {
            Some(grace_period(self.lease_duration().max(self.token_duration())))
        } else if let Some(expiry) = self.certificate_expiry() {
            Some(Timestamp(expiry.saturating_mul(NANOS_PER_SECOND)).since(now) / 2)
        } else if let Some(ttl) = self.secret_id_ttl() {
            (!ttl.is_zero()).then(|| grace_period(ttl))
        } else {
            // A rotated password has stopped working already.
            self.is_rotated().then_some(Duration::ZERO)
        }
    }

    /// How soon a secret with no lease is read again. Vault has no blocking queries.
    pub fn reread_after(self, now: Timestamp) -> Duration {
        let interval = if let Some(expiry) = self.certificate_expiry() {
            seconds(&expiry.saturating_sub(now.0 / NANOS_PER_SECOND).into()) * 7 / 8
        } else if let Some(ttl) = self.secret_id_ttl() {
            if ttl.is_zero() { NEVER } else { ttl * 7 / 8 }
        } else if self.is_rotated() {
            seconds(&self.0["data"]["ttl"]) + REREAD_MIN
        } else if self.lease_duration().is_zero() {
            REREAD_EVERY
        } else {
            self.lease_duration().min(REREAD_EVERY)
        };
        interval.max(REREAD_MIN)
    }

    pub(crate) fn lease_id(self) -> Option<&'a str> {
        self.0["lease_id"].as_str().filter(|id| !id.is_empty())
    }

    pub(crate) fn lease_duration(self) -> Duration {
        seconds(&self.0["lease_duration"])
    }

    pub(crate) fn is_lease_renewable(self) -> bool {
        self.0["renewable"] == true
    }

    pub(crate) fn token(self) -> Option<&'a str> {
        self.0["auth"]["client_token"].as_str()
    }

    pub(crate) fn token_duration(self) -> Duration {
        seconds(&self.0["auth"]["lease_duration"])
    }

    pub(crate) fn is_token_renewable(self) -> bool {
        self.0["auth"]["renewable"] == true
    }

    /// In seconds since 1970, if the secret is a certificate.
    fn certificate_expiry(self) -> Option<i64> {
        let data = &self.0["data"];
        data["expiration"].as_i64().filter(|_| data["certificate"].is_string())
    }

    /// The life of an AppRole's secret id, which is zero for one that never expires. One that somebody has saved in a
    /// KV store is told apart by that store's `lease_duration`.
    pub(crate) fn secret_id_ttl(self) -> Option<Duration> {
        let data = &self.0["data"];
        let is_issued = data["secret_id"].is_string() && data["secret_id_ttl"].is_number();
        (is_issued && self.lease_duration().is_zero()).then(|| seconds(&data["secret_id_ttl"]))
    }

    /// Whether it is the password of a static role, which Vault changes on a schedule.
    fn is_rotated(self) -> bool {
        let data = &self.0["data"];
        data["rotation_period"].is_number() || data["rotation_schedule"].is_string()
    }
}

/// A number of seconds in a response, cut to a length that can be added to any time.
pub(crate) fn seconds(json: &Value) -> Duration {
    Duration::from_secs(json.as_u64().unwrap_or(0).min(u32::MAX.into()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_secret_is_read_again_in_its_own_time() {
        for (body, expected) in [
            (json!({"data": {}}), 300),
            (json!({"lease_duration": 20}), 20),
            (json!({"lease_duration": u64::MAX}), 300),
            (json!({"data": {"certificate": "", "expiration": 180}}), 70),
            (json!({"data": {"certificate": "", "expiration": 1}}), 1),
            (json!({"data": {"rotation_period": 60, "ttl": 9}}), 10),
            (json!({"data": {"secret_id": "", "secret_id_ttl": 86400}}), 75600),
            (json!({"data": {"secret_id": "", "secret_id_ttl": 0}}), NEVER.as_secs()),
            (json!({"data": {"secret_id": "", "secret_id_ttl": 8}, "lease_duration": 3600}), 300),
        ] {
            assert_eq!(Secret(&body).reread_after(Timestamp(100 * NANOS_PER_SECOND)).as_secs(), expected, "{body}");
        }
    }
}
