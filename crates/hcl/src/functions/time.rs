//! Functions on RFC 3339 timestamps.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, Zoned};

use super::{Call, Function, builtin};
use crate::Value;
use crate::eval::budget::Result;

const RFC_3339: &str = "YYYY-MM-DD'T'hh:mm:ssZ";

pub(super) const ALL: &[Function] = &[
    builtin("formatdate", 2..=2, |call| formatdate(call, &call.text(0)?, &timestamp(call, 1)?)),
    builtin("timeadd", 2..=2, timeadd),
];

fn timestamp(call: &Call<'_>, index: usize) -> Result<Zoned> {
    let text = call.text(index)?;
    let read = || {
        let offset = jiff::fmt::temporal::Pieces::parse(&text).ok()?.to_numeric_offset()?;
        Some(text.parse::<Timestamp>().ok()?.to_zoned(TimeZone::fixed(offset)))
    };
    read().ok_or_else(|| call.fail("needs a time such as \"2024-05-17T09:30:00Z\""))
}

fn timeadd(call: &Call<'_>) -> Result<Value> {
    let text = call.text(1)?;
    let duration = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
    let duration = duration.map_err(|_| call.fail("needs a duration such as \"1h30m\""))?;
    let later =
        timestamp(call, 0)?.checked_add(duration).map_err(|_| call.fail("gives a time that is out of range"))?;
    formatdate(call, RFC_3339, &later)
}

fn formatdate(call: &Call<'_>, mut pattern: &str, time: &Zoned) -> Result<Value> {
    let mut result = String::new();
    let mut quoted = false;
    while let Some(first) = pattern.chars().next() {
        let mut length = first.len_utf8();
        if pattern.starts_with("''") {
            result.push('\'');
            length = 2;
        } else if first == '\'' {
            quoted = !quoted;
        } else if quoted || !first.is_ascii_alphabetic() {
            result.push(first);
        } else {
            length = pattern.len() - pattern.trim_start_matches(first).len();
            let unknown =
                || call.fail(format_args!("has no field `{}`; put plain letters in 'quotes'", &pattern[..length]));
            let directive = directive(&pattern[..length], time.offset().is_zero()).ok_or_else(unknown)?;
            result += &jiff::fmt::strtime::format(directive, time)
                .map_err(|error| call.fail(format_args!("failed: {error}")))?;
        }
        pattern = &pattern[length..];
    }
    if quoted { Err(call.fail("has a `'` that is never closed")) } else { Ok(Value::string(result)) }
}

/// A field's counterpart in `strftime`.
fn directive(field: &str, utc: bool) -> Option<&'static str> {
    Some(match field {
        "YYYY" => "%Y",
        "YY" => "%y",
        "MMMM" => "%B",
        "MMM" => "%b",
        "MM" => "%m",
        "M" => "%-m",
        "DD" => "%d",
        "D" => "%-d",
        "EEEE" => "%A",
        "EEE" => "%a",
        "hh" => "%H",
        "h" => "%-H",
        "HH" => "%I",
        "H" => "%-I",
        "AA" => "%p",
        "aa" => "%P",
        "mm" => "%M",
        "m" => "%-M",
        "ss" => "%S",
        "s" => "%-S",
        "Z" if utc => "Z",
        "ZZZ" if utc => "UTC",
        "Z" | "ZZZZZ" => "%:z",
        "ZZZ" | "ZZZZ" => "%z",
        _ => return None,
    })
}
