//! Durations as jobs write them: `"1h30m"` in HCL, nanoseconds in JSON.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const SECOND: u64 = 1_000_000_000;
/// Ordered from the longest unit down. Both Unicode micro signs are accepted, as in Go.
const UNITS: [(&str, u64); 8] = [
    ("h", 3600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1000),
    ("\u{b5}s", 1000),
    ("\u{3bc}s", 1000),
    ("ns", 1),
];

/// A [`Duration`] that is serialized as nanoseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(from = "u64", into = "u64")]
pub struct Nanos(pub Duration);

/// A text that is not a duration.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration: write numbers with the units h, m, s or ms, as in \"1h30m\", up to 292 years")]
pub struct BadDuration(String);

impl Nanos {
    pub const ZERO: Self = Self(Duration::ZERO);

    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl std::ops::Deref for Nanos {
    type Target = Duration;

    fn deref(&self) -> &Duration {
        &self.0
    }
}

impl From<u64> for Nanos {
    fn from(nanos: u64) -> Self {
        Self(Duration::from_nanos(nanos))
    }
}

impl From<Nanos> for u64 {
    fn from(nanos: Nanos) -> u64 {
        u64::try_from(nanos.as_nanos()).unwrap_or(u64::MAX)
    }
}

impl FromStr for Nanos {
    type Err = BadDuration;

    fn from_str(text: &str) -> Result<Self, BadDuration> {
        parse(text.trim()).map(Self::from).ok_or_else(|| BadDuration(text.to_owned()))
    }
}

fn parse(text: &str) -> Option<u64> {
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let mut total = 0u64;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, after) = after.split_at(after.find(in_number).unwrap_or(after.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        total = total.checked_add(scaled(number, *scale)?)?;
        rest = after;
        if rest.is_empty() {
            return i64::try_from(total).is_ok().then_some(total);
        }
    }
}

/// A decimal number times `scale`, without the rounding of floats.
fn scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    u64::try_from(digits.checked_mul(scale.into())? / divisor).ok()
}

impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = u64::from(*self);
        if rest == 0 {
            return f.write_str("0s");
        }
        for (unit, scale) in UNITS {
            if rest >= scale {
                write!(f, "{}{unit}", rest / scale)?;
                rest %= scale;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_exactly_and_shown_briefly() {
        for (text, nanos, shown) in [
            ("0", 0, "0s"),
            ("90m", 5400 * SECOND, "1h30m"),
            ("1.1s", 1_100_000_000, "1s100ms"),
            (".5h2\u{b5}s", 1800 * SECOND + 2000, "30m2us"),
        ] {
            let read: Nanos = text.parse().unwrap();
            assert_eq!((u64::from(read), read.to_string().as_str()), (nanos, shown));
        }
    }

    #[test]
    fn what_is_not_a_duration_is_refused() {
        for text in ["", "5", "s", "1d", "-1s", "1.2.3s", "1h 5m", "5s3", "9999999h"] {
            assert!(text.parse::<Nanos>().is_err(), "{text}");
        }
    }
}
