//! Functions on strings. Lengths and offsets count characters as a reader sees them.

use drover_regex::{Regex, SIZES};
use unicode_segmentation::UnicodeSegmentation;

use super::{Call, Function, MANY, makes};
use crate::Value;
use crate::eval::budget::{NODE_BYTES, Result};

/// At worst a search takes as long as the text times the expression's size. So much of that product counts as a byte.
const SEARCH_PER_BYTE: usize = 1 << 10;

pub(super) const ALL: &[Function] = &[
    makes("chomp", 1..=1, |call| call.map_text(|text| text.trim_end_matches(['\r', '\n']).to_owned())),
    makes("indent", 2..=2, indent),
    makes("join", 2..=MANY, join),
    makes("lower", 1..=1, |call| call.map_text(str::to_lowercase)),
    makes("regex_replace", 3..=3, regex_replace),
    makes("replace", 3..=3, |call| replace(call, &call.text(0)?, &call.text(1)?, &call.text(2)?)),
    makes("split", 2..=2, split),
    makes("strlen", 1..=1, |call| Ok(Value::whole(call.text(0)?.graphemes(true).count() as i128))),
    makes("strrev", 1..=1, |call| call.map_text(|text| text.graphemes(true).rev().collect::<String>())),
    makes("substr", 3..=3, substr),
    makes("title", 1..=1, |call| call.map_text(title)),
    makes("trim", 2..=2, trim),
    makes("trimprefix", 2..=2, |call| strip(call, |text, affix| text.strip_prefix(affix))),
    makes("trimspace", 1..=1, |call| call.map_text(|text| text.trim().to_owned())),
    makes("trimsuffix", 2..=2, |call| strip(call, |text, affix| text.strip_suffix(affix))),
    makes("upper", 1..=1, |call| call.map_text(str::to_uppercase)),
];

fn indent(call: &Call<'_>) -> Result<Value> {
    let width = call.integer(0)?;
    call.spend(width, 1)?;
    replace(call, &call.text(1)?, "\n", &format!("\n{}", " ".repeat(width)))
}

fn join(call: &Call<'_>) -> Result<Value> {
    let separator = call.text(0)?;
    let mut pieces = Vec::new();
    for index in 1..call.arguments.len() {
        for item in call.list(index)? {
            pieces.push(item.text()?.0);
        }
    }
    call.spend(pieces.len(), separator.len())?;
    Ok(Value::string(pieces.join(&separator)))
}

fn replace(call: &Call<'_>, text: &str, from: &str, to: &str) -> Result<Value> {
    call.spend(text.matches(from).count(), to.len())?;
    Ok(Value::string(text.replace(from, to)))
}

fn regex_replace(call: &Call<'_>) -> Result<Value> {
    let (text, pattern, replacement) = (call.text(0)?, call.text(1)?, call.text(2)?);
    let (regex, size) = compile(call, &pattern)?;
    call.spend(text.len(), size / SEARCH_PER_BYTE)?;
    let references = replacement.matches('$').count();
    let (mut result, mut copied, mut matches) = (String::new(), 0, regex.captures_iter(&text));
    while let Some(captures) = call.budget.search(call.span, || matches.next())? {
        let found = captures.get_match();
        call.spend(replacement.len() + 1, 1)?;
        call.spend(references, found.len())?;
        result.push_str(&text[copied..found.start()]);
        captures.expand(&replacement, &mut result);
        copied = found.end();
    }
    Ok(Value::string(result + &text[copied..]))
}

/// A bad pattern counts as the largest, since `try` may get past it again and again.
fn compile(call: &Call<'_>, pattern: &str) -> Result<(Regex, usize)> {
    call.spend(pattern.len(), 8 * NODE_BYTES)?;
    let compiled = drover_regex::compile(pattern, &SIZES);
    call.spend(compiled.as_ref().map_or(SIZES[SIZES.len() - 1], |&(_, size)| size), 1)?;
    compiled.map_err(|error| call.fail(format_args!("has a bad pattern: {error}")))
}

fn split(call: &Call<'_>) -> Result<Value> {
    let (separator, text) = (call.text(0)?, call.text(1)?);
    call.spend(text.matches(&separator).count(), NODE_BYTES)?;
    Ok(if separator.is_empty() { call.strings(text.chars()) } else { call.strings(text.split(&separator)) })
}

fn substr(call: &Call<'_>) -> Result<Value> {
    let (text, offset, length): (_, isize, isize) = (call.text(0)?, call.integer(1)?, call.integer(2)?);
    let skip = usize::try_from(offset).unwrap_or_else(|_| text.graphemes(true).count().saturating_add_signed(offset));
    let take = usize::try_from(length).unwrap_or(usize::MAX);
    Ok(Value::string(text.graphemes(true).skip(skip).take(take).collect::<String>()))
}

fn title(text: &str) -> String {
    let mut result = String::new();
    let mut in_word = false;
    for c in text.chars() {
        if in_word {
            result.push(c)
        } else {
            result.extend(c.to_uppercase())
        }
        in_word = if c.is_ascii() { c.is_alphanumeric() || c == '_' } else { !c.is_whitespace() };
    }
    result
}

fn trim(call: &Call<'_>) -> Result<Value> {
    let unwanted: std::collections::HashSet<char> = call.text(1)?.chars().collect();
    call.map_text(|text| text.trim_matches(|c| unwanted.contains(&c)).to_owned())
}

fn strip(call: &Call<'_>, without: for<'a> fn(&'a str, &str) -> Option<&'a str>) -> Result<Value> {
    let affix = call.text(1)?;
    call.map_text(|text| without(text, &affix).unwrap_or(text).to_owned())
}
