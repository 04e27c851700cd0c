//! Aligned columns.

use std::fmt::Display;

use anstyle::Style;
use anyhow::Result;
use unicode_width::UnicodeWidthStr;

use crate::sanitize::escape;
use crate::{BAD, BOLD, DIM, GOOD, Output, PLAIN, WARN};

/// The columns and facts whose words are coloured by what they mean.
const COLOURED: [&str; 3] = ["Status", "State", "Eligibility"];

/// Rows under a header.
pub struct Table<const N: usize> {
    header: [&'static str; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    pub fn new(header: [&'static str; N]) -> Self {
        Self { header, rows: Vec::new() }
    }

    pub fn row(&mut self, cells: [&dyn Display; N]) {
        self.rows.push(cells.map(|cell| escape(&cell.to_string(), &[])));
    }

    /// Prints the table without the columns that are empty in every row, or `if_empty` if there are no rows.
    pub fn print(&self, out: Output, if_empty: &str) -> Result<()> {
        if self.rows.is_empty() { out.line(if_empty) } else { out.write_line(&self.render(out)) }
    }

    fn render(&self, out: Output) -> String {
        let used: Vec<usize> = (0..N).filter(|&column| self.rows.iter().any(|row| !row[column].is_empty())).collect();
        let header = used.iter().map(|&column| (BOLD, self.header[column])).collect();
        let rows = self.rows.iter().map(|row| {
            let cell = |column: usize| if row[column].is_empty() { "-" } else { row[column].as_str() };
            used.iter().map(|&column| (style(self.header[column], cell(column)), cell(column))).collect()
        });
        align(out, &std::iter::once(header).chain(rows).collect::<Vec<_>>())
    }
}

/// How [`Facts`] are printed.
#[derive(Clone, Copy, PartialEq)]
pub enum FactsLayout {
    Columns,
    /// `Name = value`, since scripts for Nomad cut those lines at the sign.
    Nomad,
}

/// Names with a value each. A fact with no value is left out.
#[derive(Default)]
pub struct Facts(Vec<[String; 2]>);

impl Facts {
    /// The entries of a map, with an empty value shown as `""`.
    pub fn of<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        let quoted_if_empty = |value: &'a str| if value.is_empty() { "\"\"" } else { value };
        pairs.into_iter().fold(Self::default(), |facts, (name, value)| facts.with(name, quoted_if_empty(value)))
    }

    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let value = escape(&value.to_string(), &[]);
        if !value.is_empty() {
            self.0.push([escape(name, &[]), value]);
        }
        self
    }

    pub fn print(&self, out: Output) -> Result<()> {
        let sign = if out.layout == FactsLayout::Nomad { "= " } else { "" };
        let facts: Vec<_> =
            self.0.iter().map(|[name, value]| (name, style(name, value), sign.to_owned() + value)).collect();
        let rows: Vec<_> = facts.iter().map(|(name, style, value)| vec![(DIM, &***name), (*style, &**value)]).collect();
        if rows.is_empty() { out.line("None.") } else { out.write_line(&align(out, &rows)) }
    }
}

fn style(column: &str, text: &str) -> Style {
    match text.split([' ', ',', ':']).next().filter(|_| COLOURED.contains(&column)) {
        Some("running" | "ready" | "complete" | "succeeded" | "successful") => GOOD,
        Some("pending" | "paused" | "blocked" | "unknown" | "ineligible" | "interrupted" | "skipped") => WARN,
        Some("failed" | "lost" | "down" | "timed") => BAD,
        _ => PLAIN,
    }
}

fn align(out: Output, rows: &[Vec<(Style, &str)>]) -> String {
    let columns = rows.first().map_or(0, Vec::len);
    let widths: Vec<_> =
        (0..columns).map(|column| rows.iter().map(|row| row[column].1.width()).max().unwrap_or(0)).collect();
    let line = |row: &Vec<(Style, &str)>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(&(style, text), width)| out.paint(style, text) + &" ".repeat(width - text.width()));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_is_in_them() {
        let mut table = Table::new(["Name", "Unused", "Note"]);
        table.row([&"日本語", &"", &""]);
        table.row([&"a\nb", &"", &7]);
        let out = Output::stdout(crate::ColourMode::Never, FactsLayout::Columns);
        assert_eq!(table.render(out), "Name    Note\n日本語  -\na\\nb    7");
    }
}
