//! systemd's spans of time, such as `90` and `1min 30s`.

use std::time::Duration;

const UNITS: [(&[&str], f64); 7] = [
    (&["us", "usec"], 1e-6),
    (&["ms", "msec"], 1e-3),
    (&["", "s", "sec", "second", "seconds"], 1.0),
    (&["m", "min", "minute", "minutes"], 60.0),
    (&["h", "hr", "hour", "hours"], 3600.0),
    (&["d", "day", "days"], 86_400.0),
    (&["w", "week", "weeks"], 604_800.0),
];

/// Parses a time span. `infinity` is [`Duration::MAX`].
pub(super) fn read(text: &str) -> Option<Duration> {
    if text == "infinity" {
        return Some(Duration::MAX);
    }
    let mut rest = text;
    let mut seconds = None;
    while !rest.is_empty() {
        let number: f64 = take(&mut rest, |c| c.is_ascii_digit() || c == '.').parse().ok()?;
        let unit = take(&mut rest, char::is_alphabetic);
        *seconds.get_or_insert(0.0) += number * UNITS.iter().find(|(names, _)| names.contains(&unit))?.1;
    }
    Duration::try_from_secs_f64(seconds?).ok()
}

fn take<'a>(rest: &mut &'a str, belongs: fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
    *rest = after.trim_start();
    taken
}
