//! Formats numbers, amounts and times for people.

use std::fmt::{self, Display};
use std::time::Duration;

use drover_model::{Mhz, Mib, Timestamp};
use maud::{Markup, html};

/// A number with commas between its thousands.
pub(crate) struct Count<N>(pub N);

impl<N: Display> Display for Count<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.0.to_string();
        for (at, digit) in digits.char_indices() {
            let comma = if at > 0 && (digits.len() - at).is_multiple_of(3) { "," } else { "" };
            write!(f, "{comma}{digit}")?;
        }
        Ok(())
    }
}

/// A count with its noun, as in `1 node` or `1,000 nodes`.
pub(crate) fn counted(count: impl Display, one: &str, many: &str) -> String {
    let count = Count(count).to_string();
    format!("{count} {}", if count == "1" { one } else { many })
}

pub(crate) fn cpu(Mhz(amount): Mhz) -> String {
    scaled(amount, 1000.0, ["MHz", "GHz", "THz"])
}

pub(crate) fn memory(Mib(amount): Mib) -> String {
    scaled(amount, 1024.0, ["MiB", "GiB", "TiB"])
}

fn scaled(amount: u64, step: f64, units: [&str; 3]) -> String {
    let power = (1..units.len()).filter(|&power| amount as f64 >= step.powi(power as i32)).count();
    let figure = format!("{:.1}", amount as f64 / step.powi(power as i32));
    format!("{} {}", figure.trim_end_matches(".0"), units[power])
}

/// A duration in the one unit that suits it.
pub(crate) fn span(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..5400 => format!("{} min", (seconds + 30) / 60),
        seconds @ ..172_800 => format!("{} h", (seconds + 1800) / 3600),
        seconds => format!("{} days", (seconds + 43_200) / 86_400),
    }
}

/// A relative time, with the exact time as its tooltip.
pub(crate) fn when(at: Timestamp, now: Timestamp) -> Markup {
    let exact = to_the_second(at);
    html! {
        time datetime=(exact) title=(exact) {
            @match (now.since(at).as_secs(), at.since(now).as_secs()) {
                (..60, ..2) => "just now",
                (_, ..2) => { (span(now.since(at))) " ago" },
                _ => { "in " (span(at.since(now))) },
            }
        }
    }
}

/// Like [`when`], with the time of day too, for things that happen seconds apart.
pub(crate) fn when_exactly(at: Timestamp, now: Timestamp) -> Markup {
    html! { (when(at, now)) " · " span.figure { (to_the_second(at).strftime("%T UTC")) } }
}

fn to_the_second(at: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_second(at.seconds()).unwrap_or_default()
}

/// A sentence in which text between backticks is shown as code.
pub(crate) fn prose(text: impl Display) -> Markup {
    let text = text.to_string();
    html! {
        @if text.matches('`').count() % 2 == 1 { (text) } @else {
            @for (position, part) in text.split('`').enumerate() {
                @if position % 2 == 0 { (part) } @else { code { (part) } }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_short() {
        assert_eq!(
            [0, 999, 1000, 1_234_567].map(|amount| Count(amount).to_string()),
            ["0", "999", "1,000", "1,234,567"]
        );
        assert_eq!(
            [1023, 1024, 1536, 10 << 20].map(|amount| memory(Mib(amount))),
            ["1023 MiB", "1 GiB", "1.5 GiB", "10 TiB"]
        );
        assert_eq!([0, 100, 2500].map(|amount| cpu(Mhz(amount))), ["0 MHz", "100 MHz", "2.5 GHz"]);
    }

    #[test]
    fn prose_is_text_inside_code_and_out() {
        assert_eq!(prose("<i> `<b>`").into_string(), "&lt;i&gt; <code>&lt;b&gt;</code>");
        assert_eq!(prose("a ` b").into_string(), "a ` b");
    }
}
