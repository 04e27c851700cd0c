//! Go's `printf`. Where Go would print `%!` and a complaint into the text, this returns an error.

use std::fmt::Write;

use super::{Call, Result};
use crate::state::check_bytes;
use crate::value::{Value, go_exponent};

struct Directive<'a> {
    flags: &'a str,
    width: usize,
    precision: Option<usize>,
}

pub(super) fn printf(call: &mut Call<'_, '_>) -> Result {
    let format = call.text(0)?;
    let values = &call.arguments[1..];
    let mut rest = &*format;
    let mut text = String::new();
    let mut next = 0;
    let mut is_reordered = false;
    while let Some((plain, after)) = rest.split_once('%') {
        text += plain;
        rest = after;
        let flags = take(&mut rest, |c| "+-# 0".contains(c));
        let mut number = |rest: &mut &str| {
            if !skip(rest, '*') {
                return take(rest, |c| c.is_ascii_digit()).parse::<u16>().ok();
            }
            next += 1;
            values.get(next - 1)?.integer()?.try_into().ok()
        };
        let width = number(&mut rest).unwrap_or(0).into();
        let precision = skip(&mut rest, '.').then(|| number(&mut rest).unwrap_or(0).into());
        if skip(&mut rest, '[') {
            let position =
                take(&mut rest, |c| c.is_ascii_digit()).parse::<usize>().ok().filter(|_| skip(&mut rest, ']'));
            next = position.and_then(|position| position.checked_sub(1)).ok_or("its format has a bad `[n]`")?;
            is_reordered = true;
        }
        let verb = rest.chars().next().ok_or("its format ends in `%`")?;
        skip(&mut rest, verb);
        if verb == '%' {
            text.push('%');
            continue;
        }
        let value = values.get(next).ok_or("its format needs more values than it is given")?;
        next += 1;
        text += &Directive { flags, width, precision }.format(verb, value)?;
        check_bytes(text.len())?;
    }
    if next < values.len() && !is_reordered {
        return Err("it is given more values than its format uses".into());
    }
    Ok((text + rest).into())
}

fn take<'a>(rest: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

fn skip(rest: &mut &str, mark: char) -> bool {
    let Some(after) = rest.strip_prefix(mark) else { return false };
    *rest = after;
    true
}

impl Directive<'_> {
    fn format(&self, verb: char, value: &Value) -> Result<String> {
        let wrong_type = || format!("`%{verb}` cannot print {}", value.type_name());
        let integer = || value.integer().ok_or_else(wrong_type);
        let cut = |text: String| text.chars().take(self.precision.unwrap_or(usize::MAX)).collect::<String>();
        let places = self.precision.unwrap_or(6);
        let text = match (verb.to_ascii_lowercase(), value.float()) {
            ('d' | 'x' | 'o' | 'b', Some(_)) => self.integer(verb, integer()?),
            ('f', Some(number)) => format!("{number:.places$}"),
            ('e', Some(number)) => go_exponent(&format!("{number:.places$e}")),
            ('g', Some(number)) if self.precision.is_some() => {
                Value::Float(format!("{number:.*e}", places.max(1) - 1).parse().unwrap_or(number)).to_string()
            }
            ('g' | 'v', Some(_)) => value.to_string(),
            ('c', Some(_)) => integer()?.try_into().ok().and_then(char::from_u32).ok_or_else(wrong_type)?.into(),
            ('x', None) => hex::encode(value.bytes().ok_or_else(wrong_type)?),
            // A number from JSON is let through, since Go holds those of Vault's secrets as strings.
            ('s' | 'q', _) if matches!(value, Value::Nil | Value::Bool(_) | Value::Int(_)) => return Err(wrong_type()),
            ('s' | 'v', _) => cut(value.to_string()),
            ('q', _) if let Value::List(items, _) = value => {
                Value::list(items.iter().map(|item| quote(&item.to_string()))).to_string()
            }
            ('q', _) => quote(&cut(value.to_string())),
            ('t', _) if verb == 't' && matches!(value, Value::Bool(_)) => value.to_string(),
            _ => return Err(wrong_type()),
        };
        Ok(self.pad(if "XEG".contains(verb) { text.to_uppercase() } else { text }, value.float().is_some()))
    }

    fn integer(&self, verb: char, number: i128) -> String {
        let size = number.unsigned_abs();
        let least = self.precision.unwrap_or(0);
        let (prefix, digits) = match verb {
            'd' => ("", format!("{size:0least$}")),
            'o' => ("0", format!("{size:0least$o}")),
            'b' => ("0b", format!("{size:0least$b}")),
            _ => ("0x", format!("{size:0least$x}")),
        };
        [if number < 0 { "-" } else { "" }, if self.flags.contains('#') { prefix } else { "" }, &digits].concat()
    }

    fn pad(&self, text: String, is_number: bool) -> String {
        let has = |flag: &str| self.flags.contains(flag);
        let (sign, text) = match text.strip_prefix('-') {
            _ if !is_number => ("", &*text),
            Some(digits) => ("-", digits),
            None => (["+", " "].into_iter().find(|flag| has(flag)).unwrap_or_default(), &*text),
        };
        let gap = self.width.saturating_sub(sign.len() + text.chars().count());
        match (has("-"), has("0")) {
            (true, _) => [sign, text, &" ".repeat(gap)].concat(),
            (_, true) => [sign, &"0".repeat(gap), text].concat(),
            _ => [&" ".repeat(gap), sign, text].concat(),
        }
    }
}

/// Quotes a text as a Go string, which YAML reads too.
pub(super) fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        match "\x07\x08\x0c\n\r\t\x0b\\\"".find(c) {
            Some(position) => write!(quoted, "\\{}", &"abfnrtv\\\""[position..=position]),
            None if c.is_ascii_control() => write!(quoted, "\\x{:02x}", u32::from(c)),
            None if c.is_control() || "\u{2028}\u{2029}\u{feff}".contains(c) => {
                write!(quoted, "\\u{:04x}", u32::from(c))
            }
            None => write!(quoted, "{c}"),
        }
        .ok();
    }
    quoted + "\""
}
