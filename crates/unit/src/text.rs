//! A unit's text, and the options that it holds.

use std::collections::BTreeMap;

use drover_model::job::UnitOption;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use crate::UnitError;
use crate::error::BadLine;
use crate::placement::{is_condition, is_fleet_section};

/// The largest unit file.
pub const UNIT_BYTES_MAX: usize = 256 << 10;
/// fleet's limit, which was also systemd's at the time.
const LINE_BYTES_MAX: usize = 2048;
const TYPOGRAPHIC_QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];

/// An option, and the line on which it starts.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub option: UnitOption,
    pub line: u32,
}

pub(crate) fn parse(text: &str) -> Result<Vec<Entry>, UnitError> {
    if text.len() > UNIT_BYTES_MAX {
        return Err(UnitError::overall(format_args!("the unit is over the limit of {} KiB", UNIT_BYTES_MAX >> 10)));
    }
    let lines = || (1..).zip(text.trim_start_matches('\u{feff}').lines());
    lines().try_for_each(|(number, line)| check(line).map_err(|error| UnitError::at(number, error)))?;
    let mut lines = lines();
    let mut section = None;
    let mut entries = Vec::new();
    while let Some((number, line)) = lines.next() {
        let line = line.trim();
        if is_comment(line) {
            skip_comment(section.unwrap_or_default(), line, &mut lines)?;
        } else if let Some(header) = line.strip_prefix('[') {
            let name = header.strip_suffix(']').filter(|name| !name.contains(']'));
            section = Some(name.ok_or_else(|| UnitError::at(number, "a section's line must end at its `]`"))?.trim());
        } else if let Some(section) = section.filter(|_| !line.is_empty()) {
            let (name, value) = line.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or_else(|| {
                UnitError::at(number, "expected Name=value; a line that goes on must end in a backslash")
            })?;
            let value = continued(value.trim_start(), &mut lines);
            let option = UnitOption { section: section.into(), name: name.trim_end().into(), value };
            check_quotes(&option).map_err(|error| UnitError::at(number, error))?;
            entries.push(Entry { option, line: number });
        } else if holds_condition("", line) {
            return Err(UnitError::at(number, "this condition comes before any section: put it under [X-Fleet]"));
        }
    }
    if entries.is_empty() {
        return Err(UnitError::overall("the unit has no options; it needs a section, such as [Service], with some"));
    }
    Ok(entries)
}

fn check(line: &str) -> Result<(), BadLine> {
    if line.len() > LINE_BYTES_MAX {
        return Err(BadLine::TooLong { limit: LINE_BYTES_MAX });
    }
    match line.trim_end().chars().find(|&c| c == '\0' || c == '\r') {
        Some(character) => Err(BadLine::ControlCharacter(character)),
        None => Ok(()),
    }
}

/// Refuses a typographic quote where a plain one would group words, since it would split what was meant as one.
fn check_quotes(UnitOption { section, name, value }: &UnitOption) -> Result<(), BadLine> {
    if !(is_fleet_section(section) || name.starts_with("Exec") || name == "Environment") {
        return Ok(());
    }
    let mut open = None;
    let mut before = ' ';
    for c in joined(value).chars() {
        if "\"'".contains(c) && before != '\\' && open.is_none_or(|quote| quote == c) {
            open = open.xor(Some(c));
        } else if TYPOGRAPHIC_QUOTES.contains(&c) && open.is_none() && " \t=(,".contains(before) {
            return Err(BadLine::TypographicQuote(c));
        }
        before = c;
    }
    Ok(())
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

fn holds_condition(section: &str, line: &str) -> bool {
    line.split_once('=').is_some_and(|(name, _)| is_condition(section, name.trim()))
}

/// Skips a comment, which continues on the next line if it ends in a backslash.
fn skip_comment<'a>(
    section: &str,
    mut line: &'a str,
    lines: &mut impl Iterator<Item = (u32, &'a str)>,
) -> Result<(), UnitError> {
    while line.trim_end().ends_with('\\')
        && let Some((number, next)) = lines.next()
    {
        if holds_condition(section, next) {
            return Err(UnitError::at(
                number,
                "the comment above ends in a backslash, which would hide this condition",
            ));
        }
        line = next;
    }
    Ok(())
}

/// Reads a value's continuation lines. It keeps each backslash, line break and indent, since fleet's hash covers them.
fn continued<'a>(first: &str, lines: &mut impl Iterator<Item = (u32, &'a str)>) -> String {
    let mut value = first.to_owned();
    while value.ends_with('\\') {
        value.push('\n');
        value.push_str(lines.next().map_or("", |(_, line)| line.trim_end()));
    }
    value
}

/// A value as one line, as systemd reads it.
pub(crate) fn joined(value: &str) -> String {
    let lines = value.lines().enumerate().filter(|&(index, line)| index == 0 || !is_comment(line));
    lines.map(|(_, line)| line.strip_suffix('\\').unwrap_or(line)).collect::<Vec<_>>().join(" ").trim().to_owned()
}

/// The options by section, with the sections in the order in which they first appear.
pub(crate) fn grouped(options: &[UnitOption]) -> Vec<&UnitOption> {
    let mut firsts = BTreeMap::new();
    for (position, option) in options.iter().enumerate() {
        firsts.entry(&option.section).or_insert(position);
    }
    let mut grouped: Vec<_> = options.iter().collect();
    grouped.sort_by_key(|option| firsts[&option.section]);
    grouped
}

/// The text that `cat` prints, that is hashed, and that systemd is given.
pub fn canonical_text(options: &[UnitOption]) -> String {
    let section = |options: &[&UnitOption]| {
        let lines = options.iter().map(|option| format!("{}={}\n", option.name, option.value));
        format!("[{}]\n{}", options[0].section, lines.collect::<String>())
    };
    grouped(options).chunk_by(|a, b| a.section == b.section).map(section).collect::<Vec<_>>().join("\n")
}

/// fleet's hash of a unit: the SHA-1 of its canonical text, in hexadecimal.
pub fn hash(options: &[UnitOption]) -> String {
    let sum = digest(&SHA1_FOR_LEGACY_USE_ONLY, canonical_text(options).as_bytes());
    hex::encode(sum)
}
