//! Functions on strings. Lengths and offsets count grapheme clusters.

use drover_regex::{Regex, SIZES};
use unicode_segmentation::UnicodeSegmentation;

use super::{Call, Function, MANY, builtin};
use crate::Value;
use crate::eval::budget::{NODE_BYTES, Result};

/// At worst a search costs the text's length times the expression's size. This much of that product is charged as a
/// byte.
const SEARCH_PER_BYTE: usize = 1 << 10;

pub(super) const ALL: &[Function] = &[
    builtin("chomp", 1..=1, |call| call.map_text(|text| text.trim_end_matches(['\r', '\n']).to_owned())),
    builtin("indent", 2..=2, indent),
    builtin("join", 2..=MANY, join),
    builtin("lower", 1..=1, |call| call.map_text(str::to_lowercase)),
    builtin("regex_replace", 3..=3, regex_replace),
    builtin("replace", 3..=3, |call| replace(call, &call.text(0)?, &call.text(1)?, &call.text(2)?)),
    builtin("split", 2..=2, split),
    builtin("strlen", 1..=1, |call| Ok(Value::integer(call.text(0)?.graphemes(true).count() as i128))),
    builtin("strrev", 1..=1, |call| call.map_text(|text| text.graphemes(true).rev().collect::<String>())),
    builtin("substr", 3..=3, substr),
    builtin("title", 1..=1, |call| call.map_text(title)),
    builtin("trim", 2..=2, trim),
    builtin("trimprefix", 2..=2, |call| strip(call, |text, affix| text.strip_prefix(affix))),
    builtin("trimspace", 1..=1, |call| call.map_text(|text| text.trim().to_owned())),
    builtin("trimsuffix", 2..=2, |call| strip(call, |text, affix| text.strip_suffix(affix))),
    builtin("upper", 1..=1, |call| call.map_text(str::to_uppercase)),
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
    let text = call.text(0)?;
    let pattern = call.text(1)?;
    let replacement = call.text(2)?;
    let (regex, size) = compile(call, &pattern)?;
    call.spend(text.len(), size / SEARCH_PER_BYTE)?;
    let references = replacement.matches('$').count();
    let mut result = String::new();
    let mut copied = 0;
    let mut matches = regex.captures_iter(&text);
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

/// Compiles a pattern. A bad one is charged as the largest, since `try` may recover from it again and again.
fn compile(call: &Call<'_>, pattern: &str) -> Result<(Regex, usize)> {
    call.spend(pattern.len(), 8 * NODE_BYTES)?;
    let compiled = drover_regex::compile(pattern, &SIZES);
    call.spend(compiled.as_ref().map_or(SIZES[SIZES.len() - 1], |&(_, size)| size), 1)?;
    compiled.map_err(|error| call.fail(format_args!("has a bad pattern: {error}")))
}

fn split(call: &Call<'_>) -> Result<Value> {
    let separator = call.text(0)?;
    let text = call.text(1)?;
    call.spend(text.matches(&separator).count(), NODE_BYTES)?;
    Ok(if separator.is_empty() { call.strings(text.chars()) } else { call.strings(text.split(&separator)) })
}

fn substr(call: &Call<'_>) -> Result<Value> {
    let text = call.text(0)?;
    let offset: isize = call.integer(1)?;
    let length: isize = call.integer(2)?;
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
