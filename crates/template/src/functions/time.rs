//! The clock, and Go's layouts for times. All times are in UTC.

use jiff::Timestamp;

use super::{Call, Function, Result, strict};
use crate::value::Value;

/// The parts of Go's reference time, longer ones first, each with its `strftime` directive.
#[rustfmt::skip]
const PARTS: [(&str, &str); 37] = [
    ("January", "%B"), ("Jan", "%b"), ("Monday", "%A"), ("Mon", "%a"), ("MST", "UTC"), ("2006", "%Y"),
    ("Z07:00", "Z"), ("Z0700", "Z"), ("Z07", "Z"), ("-07:00", "+00:00"), ("-0700", "+0000"), ("-07", "+00"),
    (".000000000", ".%9f"), (".000000", ".%6f"), (".000", ".%3f"), (".00", ".%2f"),
    (".999999999", "%.f"), (".999999", "%.6f"), (".999", "%.3f"), ("__2", "%_j"), ("002", "%j"),
    ("01", "%m"), ("02", "%d"), ("03", "%I"), ("04", "%M"), ("05", "%S"), ("06", "%y"), ("15", "%H"),
    ("_2006", "_%Y"), ("_2", "%e"), ("1", "%-m"), ("2", "%-d"), ("3", "%-I"), ("4", "%-M"), ("5", "%-S"),
    ("PM", "%p"), ("pm", "%P"),
];

pub(super) const ALL: &[Function] = &[
    strict("timestamp", 0..=1, |call| match &*call.optional_text(0)? {
        "" => format(now(call), "2006-01-02T15:04:05Z07:00"),
        "unix" => Ok(now(call).as_second().to_string().into()),
        layout => format(now(call), layout),
    }),
    strict("sprig_now", 0..=0, |call| Ok(Value::Time(now(call)))),
    strict("sprig_date", 2..=2, |call| format(time(call, 1)?, &call.text(0)?)),
    strict("sprig_unixEpoch", 1..=1, |call| Ok(time(call, 0)?.as_second().to_string().into())),
];

fn now(call: &Call<'_, '_>) -> Timestamp {
    from_nanos(call.state.context.now().0)
}

pub(super) fn from_nanos(nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).unwrap_or_default()
}

fn time(call: &Call<'_, '_>, position: usize) -> Result<Timestamp> {
    match &call.arguments[position] {
        Value::Time(time) => Ok(*time),
        other => (other.integer().and_then(|seconds| Timestamp::from_second(seconds.try_into().ok()?).ok()))
            .ok_or_else(|| call.wrong_type(position, "a time")),
    }
}

fn format(time: Timestamp, mut layout: &str) -> Result {
    let mut text = String::new();
    while let Some(first) = layout.chars().next() {
        let part = PARTS.iter().find(|(part, _)| layout.starts_with(part));
        let written = part.map_or_else(|| first.to_string(), |(_, directive)| time.strftime(directive).to_string());
        let drops_zeros = part.is_some_and(|(part, _)| part.starts_with(".9"));
        text += if drops_zeros { written.trim_end_matches('0').trim_end_matches('.') } else { &written };
        layout = &layout[part.map_or(first.len_utf8(), |(part, _)| part.len())..];
    }
    Ok(text.into())
}

/// The method of a time that has this name.
pub(super) fn method(name: &str) -> Option<&'static Function> {
    const METHODS: &[Function] = &[
        strict("Time UTC", 1..=1, |call| Ok(call.arguments[0].clone())),
        strict("Format", 2..=2, |call| format(time(call, 0)?, &call.text(1)?)),
        strict("Unix", 1..=1, |call| Ok(Value::Int(time(call, 0)?.as_second().into()))),
        strict("UnixMilli", 1..=1, |call| Ok(Value::Int(time(call, 0)?.as_millisecond().into()))),
        strict("UnixNano", 1..=1, |call| Ok(Value::Int(time(call, 0)?.as_nanosecond()))),
    ];
    METHODS.iter().find(|method| method.is_called(name))
}
