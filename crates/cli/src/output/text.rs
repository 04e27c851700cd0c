//! Small pieces of text: disarmed strings, ids, times and counts.

use std::fmt::Display;

use clap::Args;
use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Control characters, and those that break or reorder a line.
fn acts_on_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same JSON with those characters as escapes. Its writer has done that for all below a space, but for the line
/// breaks of its own layout; and the others can stand only inside a string.
pub(crate) fn harmless_json(json: &str) -> String {
    let mut result = String::with_capacity(json.len());
    for c in json.chars() {
        if c > ' ' && acts_on_terminal(c) {
            result += &format!("\\u{:04x}", u32::from(c));
        } else {
            result.push(c);
        }
    }
    result
}

/// The text with each character that would act on a terminal spelt out, but for those in `kept`.
pub(crate) fn harmless(text: &str, kept: &[char]) -> String {
    let mut result = String::with_capacity(text.len());
    for c in text.chars() {
        if acts_on_terminal(c) && !kept.contains(&c) { result.extend(c.escape_default()) } else { result.push(c) }
    }
    result
}

/// As [`harmless`], but sequences that only set a colour are kept, or dropped without `colour`.
pub(crate) fn harmless_but_coloured(text: &str, colour: bool) -> String {
    const START: &str = "\x1b[";
    let mut pieces = text.split(START);
    let mut result = harmless(pieces.next().unwrap_or_default(), &['\n', '\t']);
    let mut coloured = false;
    for piece in pieces {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix('m');
        match rest {
            Some(rest) if colour => result.extend([START, &piece[..piece.len() - rest.len()]]),
            Some(_) => {}
            None => result += &harmless(START, &[]),
        }
        coloured |= colour && rest.is_some();
        result += &harmless(rest.unwrap_or(piece), &['\n', '\t']);
    }
    if coloured { result + "\x1b[0m" } else { result }
}

pub fn short(id: &str) -> &str {
    id.get(..8).unwrap_or(id)
}

/// A size in bytes.
pub fn rounded(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}

pub fn counted<N: Display + PartialEq + From<u8>>(count: N, one: &str, many: &str) -> String {
    format!("{count} {}", if count == N::from(1) { one } else { many })
}

#[derive(Args, Clone, Copy, Default)]
pub struct Detail {
    /// Show whole ids, exact times and more
    #[arg(long)]
    pub verbose: bool,
}

impl Detail {
    pub fn id(self, id: &str) -> &str {
        if self.verbose { id } else { short(id) }
    }

    /// A moment in nanoseconds since 1970.
    pub fn time(self, nanos: i64) -> String {
        match Timestamp::from_nanosecond(nanos.into()) {
            Ok(time) if self.verbose => time.to_zoned(TimeZone::system()).strftime("%FT%T%:z").to_string(),
            Ok(time) => ago(Timestamp::now().duration_since(time).as_secs()),
            Err(_) => String::new(),
        }
    }
}

fn ago(seconds: i64) -> String {
    u64::try_from(seconds).ok().filter(|&it| it > 0).map_or("just now".to_owned(), |it| format!("{} ago", span(it)))
}

/// In its two largest units.
pub fn span(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(harmless("é\x1b]0;x\x07\r\n\u{9b}\u{202e}", &['\n']), "é\\u{1b}]0;x\\u{7}\\r\n\\u{9b}\\u{202e}");
    }

    #[test]
    fn json_keeps_its_meaning_without_them() {
        let value = serde_json::json!({"\u{7f}": "é\u{9b}2J\u{202e}\x1b\\"});
        let text = harmless_json(&value.to_string());
        assert_eq!(text, r#"{"\u007f":"é\u009b2J\u202e\u001b\\"}"#);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), value);
    }

    #[test]
    fn a_task_may_colour_its_own_line_and_do_nothing_else() {
        let line = "\x1b[1;31mred\x1b[2J";
        assert_eq!(harmless_but_coloured(line, true), "\x1b[1;31mred\\u{1b}[2J\x1b[0m");
        assert_eq!(harmless_but_coloured(line, false), "red\\u{1b}[2J");
    }

    #[test]
    fn an_age_has_two_units_at_most() {
        assert_eq!([-5, 59, 61, 7260, 90_000].map(ago), ["just now", "59s ago", "1m1s ago", "2h1m ago", "1d1h ago"]);
    }
}
