//! `format` and `formatlist`.

use unicode_segmentation::UnicodeSegmentation;

use super::encoding::to_json;
use super::{Call, Function, MANY, builtin};
use crate::eval::budget::{NODE_BYTES, Result};
use crate::{Node, Value};

/// The most digits after the point that a verb may ask for.
const PRECISION_MAX: usize = 1000;

pub(super) const ALL: &[Function] = &[
    builtin("format", 1..=MANY, |call| format(call, &call.text(0)?, &call.arguments[1..])),
    builtin("formatlist", 1..=MANY, formatlist),
];

/// One `%...` of a format.
struct Verb<'a> {
    flags: &'a str,
    width: usize,
    precision: Option<usize>,
    /// Counted from 1.
    position: Option<usize>,
    letter: char,
}

fn formatlist(call: &Call<'_>) -> Result<Value> {
    let pattern = call.text(0)?;
    let arguments = &call.arguments[1..];
    let mut lengths = arguments.iter().filter_map(|argument| argument.list().ok()).map(<[Node]>::len);
    let count = lengths.next().unwrap_or(1);
    if lengths.any(|length| length != count) {
        return Err(call.fail("has lists of different lengths"));
    }
    let row = |index: usize| {
        call.spend(arguments.len(), NODE_BYTES)?;
        let row: Vec<_> =
            arguments.iter().map(|&argument| argument.list().map_or(argument, |list| &list[index])).collect();
        Ok(format(call, &pattern, &row)?.at(call.span))
    };
    (0..count).map(row).collect::<Result<_>>().map(Value::List)
}

fn format(call: &Call<'_>, mut pattern: &str, arguments: &[&Node]) -> Result<Value> {
    call.spend(pattern.len(), 1)?;
    let mut result = String::new();
    let mut last = 0;
    let mut furthest = 0;
    while let Some((before, after)) = pattern.split_once('%') {
        result.push_str(before);
        pattern = after;
        let verb =
            Verb::read(&mut pattern).ok_or_else(|| call.fail("has a `%` with no verb; write `%%` for the sign"))?;
        if verb.letter == '%' {
            result.push('%');
            continue;
        }
        last = verb.position.unwrap_or(last + 1);
        furthest = furthest.max(last);
        let argument = last.checked_sub(1).and_then(|index| arguments.get(index));
        let argument = argument.ok_or_else(|| call.fail(format_args!("has no value for `%{}`", verb.letter)))?;
        call.budget.spend_on_making(argument, call.span)?;
        call.spend(verb.width.max(verb.precision.unwrap_or(0)), 1)?;
        result.push_str(&verb.pad(verb.write(call, argument)?));
    }
    if furthest < arguments.len() {
        return Err(call.fail(format_args!("has {} values, but its format uses {furthest}", arguments.len())));
    }
    Ok(Value::string(result + pattern))
}

fn take_while<'a>(text: &mut &'a str, wanted: &str) -> &'a str {
    let (taken, rest) = text.split_at(text.find(|c| !wanted.contains(c)).unwrap_or(text.len()));
    *text = rest;
    taken
}

fn take_number(text: &mut &str) -> Option<usize> {
    take_while(text, "0123456789").parse().ok()
}

fn take(text: &mut &str, wanted: char) -> bool {
    let Some(rest) = text.strip_prefix(wanted) else { return false };
    *text = rest;
    true
}

impl<'a> Verb<'a> {
    fn read(text: &mut &'a str) -> Option<Self> {
        let flags = take_while(text, "0#-+ ");
        let width = take_number(text).unwrap_or(0);
        let precision = take(text, '.').then(|| take_number(text).unwrap_or(0));
        let position = if take(text, '[') { Some(take_number(text).filter(|_| take(text, ']'))?) } else { None };
        let letter = text.chars().next().filter(|&letter| take(text, letter))?;
        Some(Self { flags, width, precision, position, letter })
    }

    fn write(&self, call: &Call<'_>, node: &Node) -> Result<String> {
        let clipped =
            || -> Result<String> { Ok(node.text()?.0.graphemes(true).take(self.precision.unwrap_or(MANY)).collect()) };
        Ok(match self.letter {
            'v' if self.flags.contains('#') => to_json(node),
            'v' => node.text().map_or_else(|_| to_json(node), |text| text.0),
            't' => node.boolean()?.to_string(),
            's' => clipped()?,
            'q' => to_json(&Value::string(clipped()?).at(node.span)),
            'b' | 'd' | 'o' | 'x' | 'X' => self.integer(node.integer()?),
            'e' | 'E' | 'f' | 'g' | 'G' if self.precision > Some(PRECISION_MAX) => {
                return Err(call.fail(format_args!("takes a precision of at most {PRECISION_MAX}")));
            }
            'e' | 'f' | 'g' => self.float(node.number()?.as_f64()),
            'E' | 'G' => self.float(node.number()?.as_f64()).to_uppercase(),
            other => return Err(call.fail(format_args!("has no verb `%{other}`"))),
        })
    }

    fn integer(&self, number: i128) -> String {
        let magnitude = number.unsigned_abs();
        let (prefix, digits) = match self.letter {
            'b' => ("0b", format!("{magnitude:b}")),
            'o' => ("0", format!("{magnitude:o}")),
            'x' => ("0x", format!("{magnitude:x}")),
            'X' => ("0X", format!("{magnitude:X}")),
            _ => ("", magnitude.to_string()),
        };
        let prefix = if self.flags.contains('#') { prefix } else { "" };
        let zeros = "0".repeat(self.precision.unwrap_or(0).saturating_sub(digits.len()));
        self.signed(number < 0, &format!("{prefix}{zeros}{digits}"))
    }

    fn float(&self, number: f64) -> String {
        let magnitude = number.abs();
        let precision = self.precision.unwrap_or(6);
        let digits = match self.letter {
            'f' => format!("{magnitude:.precision$}"),
            'e' | 'E' => two_digit_exponent(&format!("{magnitude:.precision$e}")),
            _ => {
                let round = |digits: usize| format!("{magnitude:.*e}", digits.saturating_sub(1)).parse().ok();
                let rounded: f64 = self.precision.and_then(round).unwrap_or(magnitude);
                let plain = rounded == 0.0 || (1e-4..10f64.powi(precision as i32)).contains(&rounded);
                if plain { rounded.to_string() } else { two_digit_exponent(&format!("{rounded:e}")) }
            }
        };
        self.signed(number < 0.0, &digits)
    }

    /// Puts the sign on, and any zeros that go between it and the digits.
    fn signed(&self, negative: bool, digits: &str) -> String {
        let sign =
            if negative { "-" } else { ["+", " "].into_iter().find(|sign| self.flags.contains(sign)).unwrap_or("") };
        let width = if self.flags.contains('0') && !self.flags.contains('-') { self.width } else { 0 };
        format!("{sign}{}{digits}", "0".repeat(width.saturating_sub(sign.len() + digits.len())))
    }

    fn pad(&self, text: String) -> String {
        let fill = if self.flags.contains('0') && !self.flags.contains('-') { "0" } else { " " };
        let padding = fill.repeat(self.width.saturating_sub(text.graphemes(true).count()));
        if self.flags.contains('-') { text + &padding } else { padding + &text }
    }
}

/// `1.5e4` as `1.5e+04`.
fn two_digit_exponent(number: &str) -> String {
    let (mantissa, exponent) = number.split_once('e').unwrap_or((number, "0"));
    format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
}
