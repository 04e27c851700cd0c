//! Times and durations as Go writes them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::job::Nanos;
use schemars::JsonSchema;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// How Go writes a time that is not set.
const ZERO_TIME: &str = "0001-01-01T00:00:00Z";

/// A time that is written in RFC 3339.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "String", inline, extend("format" = "date-time"))]
pub struct Time(pub Timestamp);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a time in RFC 3339 between the years 1678 and 2262")]
pub struct BadTime(String);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // jiff's range is far wider than 64 bits of nanoseconds, so the default is never used.
        jiff::Timestamp::from_nanosecond(self.0.0.into()).unwrap_or_default().fmt(f)
    }
}

impl FromStr for Time {
    type Err = BadTime;

    fn from_str(text: &str) -> Result<Self, BadTime> {
        let nanoseconds = text.parse().ok().and_then(|time: jiff::Timestamp| time.as_nanosecond().try_into().ok());
        nanoseconds.map(|nanoseconds| Self(Timestamp(nanoseconds))).ok_or_else(|| BadTime(text.to_owned()))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// Go's zero time is read as the Unix epoch.
impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        zero_if_none::deserialize(from).map(Option::unwrap_or_default)
    }
}

/// For an optional time that is Go's zero time when there is none.
pub(crate) mod zero_if_none {
    use super::{Deserialize, Deserializer, Error, Serialize, Serializer, Time, ZERO_TIME};

    pub(crate) fn serialize<S: Serializer>(time: &Option<Time>, to: S) -> Result<S::Ok, S::Error> {
        match time {
            Some(time) => time.serialize(to),
            None => to.serialize_str(ZERO_TIME),
        }
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Time>, D::Error> {
        match String::deserialize(from)?.as_str() {
            ZERO_TIME => Ok(None),
            text => text.parse().map(Some).map_err(Error::custom),
        }
    }
}

/// A duration that is written like `1h30m`, and is also read from nanoseconds. Zero stands for none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, JsonSchema)]
#[schemars(with = "String", inline, extend("type" = ["string", "integer"]))]
pub struct GoDuration(pub Duration);

impl GoDuration {
    /// `None` if the duration is zero.
    pub fn get(self) -> Option<Duration> {
        Some(self.0).filter(|duration| !duration.is_zero())
    }
}

impl Serialize for GoDuration {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&Nanos(self.0))
    }
}

impl<'de> Deserialize<'de> for GoDuration {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(DurationVisitor).map(Self)
    }
}

struct DurationVisitor;

const EXPECTED_DURATION: &str = "a duration such as \"15m\", or nanoseconds";

fn not_a_duration<E: Error>() -> E {
    E::custom(format_args!("expected {EXPECTED_DURATION}"))
}

impl Visitor<'_> for DurationVisitor {
    type Value = Duration;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(EXPECTED_DURATION)
    }

    fn visit_unit<E>(self) -> Result<Duration, E> {
        Ok(Duration::ZERO)
    }

    fn visit_u64<E>(self, nanoseconds: u64) -> Result<Duration, E> {
        Ok(Duration::from_nanos(nanoseconds))
    }

    fn visit_i64<E: Error>(self, nanoseconds: i64) -> Result<Duration, E> {
        self.visit_u64(nanoseconds.try_into().map_err(|_| not_a_duration::<E>())?)
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<Duration, E> {
        Err(not_a_duration())
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<Duration, E> {
        if flag { Err(not_a_duration()) } else { Ok(Duration::ZERO) }
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Duration, E> {
        if text.is_empty() {
            return Ok(Duration::ZERO);
        }
        text.parse().map(|Nanos(duration)| duration).map_err(E::custom)
    }
}
