//! Helpers for the wording of reasons.

use std::fmt::{self, Display};
use std::time::Duration;

use crate::job::Nanos;

/// A number with commas between its thousands.
pub(super) struct Count(pub(super) u32);

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 / 1000 {
            0 => write!(f, "{}", self.0),
            thousands => write!(f, "{},{:03}", Count(thousands), self.0 % 1000),
        }
    }
}

pub(super) fn counted(count: u32, one: &str, many: &str) -> String {
    format!("{} {}", Count(count), if count == 1 { one } else { many })
}

/// `a`, `a and b`, `a, b and c`.
pub(super) fn listed(items: impl IntoIterator<Item = impl Display>, last_joint: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} {last_joint} {last}", others.join(", ")),
        _ => items.concat(),
    }
}

/// `text` with its line breaks and other control characters spelt out, so that a name in it cannot start a line.
pub(super) fn one_line(text: impl Display) -> String {
    let mut line = String::new();
    for c in text.to_string().chars() {
        if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// A wait, rounded up to whole seconds.
pub(super) fn wait(duration: Duration) -> Nanos {
    Nanos::from_secs(duration.as_secs() + u64::from(duration.subsec_nanos() > 0))
}

/// Indented rows with their columns aligned. A column that is empty throughout is left out.
pub(super) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).filter(|&(_, width)| width > 0);
        cells.map(|(cell, width)| format!("  {cell:width$}")).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).map(one_line).collect::<Vec<_>>().join("\n")
}
