//! Functions on strings.

use std::collections::BTreeSet;
use std::rc::Rc;

use unicode_segmentation::UnicodeSegmentation;

use super::printf::quote;
use super::{ANY, Call, Function, Result, strict};
use crate::state::{check_bytes, check_items};
use crate::value::{Kind, Map, Value};

const DIGITS: &str = "0123456789";
const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub(super) const ALL: &[Function] = &[
    strict("toLower sprig_lower", 1..=1, |call| Ok(call.text(0)?.to_lowercase().into())),
    strict("toUpper sprig_upper", 1..=1, |call| Ok(call.text(0)?.to_uppercase().into())),
    strict("toTitle", 1..=1, |call| Ok(title_by_unicode(&call.text(0)?).into())),
    strict("sprig_title", 1..=1, |call| Ok(title(&call.text(0)?).into())),
    strict("trimSpace sprig_trim", 1..=1, |call| Ok(call.text(0)?.trim().into())),
    strict("trim sprig_trimAll", 2..=2, |call| {
        let set: BTreeSet<_> = call.text(0)?.chars().collect();
        Ok(call.text(1)?.trim_matches(|c| set.contains(&c)).into())
    }),
    strict("trimPrefix sprig_trimPrefix", 2..=2, |call| {
        two(call, |affix, text| text.strip_prefix(affix).unwrap_or(text).into())
    }),
    strict("trimSuffix sprig_trimSuffix", 2..=2, |call| {
        two(call, |affix, text| text.strip_suffix(affix).unwrap_or(text).into())
    }),
    strict("sprig_hasPrefix", 2..=2, |call| two(call, |part, text| text.starts_with(part).into())),
    strict("sprig_hasSuffix", 2..=2, |call| two(call, |part, text| text.ends_with(part).into())),
    strict("sprig_contains", 2..=2, |call| two(call, |part, text| text.contains(part).into())),
    strict("sprig_nospace", 1..=1, |call| Ok(call.text(0)?.replace(char::is_whitespace, "").into())),
    strict("replaceAll sprig_replace", 3..=3, replace),
    strict("split", 2..=2, |call| {
        let [separator, text] = call.texts()?;
        Ok(Value::list(if text.trim().is_empty() { vec![] } else { split(call, text.trim(), &separator)? }))
    }),
    strict("sprig_splitList", 2..=2, |call| {
        let [separator, text] = call.texts()?;
        Ok(Value::list(split(call, &text, &separator)?))
    }),
    strict("sprig_split", 2..=2, |call| {
        let [separator, text] = call.texts()?;
        Ok(numbered(split(call, &text, &separator)?))
    }),
    strict("sprig_splitn", 3..=3, |call| {
        let separator = call.text(0)?;
        let count = call.count(1).unwrap_or(ANY);
        let text = call.text(2)?;
        Ok(numbered(gather(call, text.splitn(count, &*separator))?))
    }),
    strict("splitToMap", 3..=3, |call| {
        let [separator, mark, text] = call.texts()?;
        Ok(strings(split(call, text.trim(), &separator)?.into_iter().filter_map(|pair| pair.split_once(&*mark))))
    }),
    strict("join sprig_join", 2..=2, join),
    strict("indent", 2..=2, |call| Ok(indent(call, false)?.into())),
    strict("sprig_indent", 2..=2, |call| Ok(indent(call, true)?.into())),
    strict("sprig_nindent", 2..=2, |call| Ok(format!("\n{}", indent(call, true)?).into())),
    strict("sprig_repeat", 2..=2, |call| {
        check_bytes(call.count(0)?.saturating_mul(call.text(1)?.len()))?;
        Ok(call.text(1)?.repeat(call.count(0)?).into())
    }),
    strict("sprig_quote", 0..=ANY, |call| each(call, quote)),
    strict("sprig_squote", 0..=ANY, |call| each(call, |text| format!("'{text}'"))),
    strict("sprig_toString", 1..=1, |call| each(call, str::to_owned)),
    strict("sprig_substr", 3..=3, |call| part(&call.text(2)?, call.integer(0)?, call.count(1).ok())),
    strict("sprig_trunc", 2..=2, |call| match (call.integer(0)?, call.text(1)?) {
        (count @ ..0, text) => part(&text, text.len() as i128 + count, None),
        (_, text) => part(&text, 0, call.count(0).ok()),
    }),
    strict("sprig_snakecase", 1..=1, |call| Ok(words(&call.text(0)?).join("_").into())),
    strict("sprig_kebabcase", 1..=1, |call| Ok(words(&call.text(0)?).join("-").into())),
    strict("sprig_camelcase", 1..=1, |call| {
        Ok(words(&call.text(0)?).iter().map(|word| title(word)).collect::<String>().into())
    }),
    strict("sprig_base", 1..=1, |call| {
        Ok(call.text(0)?.trim_end_matches('/').rsplit('/').next().unwrap_or(".").into())
    }),
    strict("sprig_dir", 1..=1, |call| {
        Ok(call.text(0)?.rsplit_once('/').map_or(".", |(dir, _)| if dir.is_empty() { "/" } else { dir }).into())
    }),
    strict("sprig_ext", 1..=1, |call| {
        let path = call.text(0)?;
        Ok(path.rfind(['.', '/']).map(|at| &path[at..]).filter(|end| end.starts_with('.')).unwrap_or("").into())
    }),
    strict("regexMatch sprig_regexMatch sprig_mustRegexMatch", 2..=2, |call| {
        let text = call.text(1)?;
        Ok(regex(call, &text)?.is_match(&text).into())
    }),
    strict("sprig_regexFind", 2..=2, |call| {
        let text = call.text(1)?;
        Ok(regex(call, &text)?.find(&text).map_or("", |found| found.as_str()).into())
    }),
    strict("sprig_regexFindAll", 3..=3, |call| {
        let text = call.text(1)?;
        let count = call.count(2).unwrap_or(ANY);
        let regex = regex(call, &text)?;
        Ok(Value::list(gather(call, regex.find_iter(&text).take(count).map(|found| found.as_str()))?))
    }),
    strict("sprig_regexSplit", 3..=3, |call| {
        let text = call.text(1)?;
        let count = call.count(2).unwrap_or(ANY);
        let regex = regex(call, &text)?;
        Ok(Value::list(gather(call, regex.splitn(&text, count))?))
    }),
    strict("sprig_regexQuoteMeta", 1..=1, |call| {
        let quoted = |c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c]);
        Ok(call.text(0)?.chars().flat_map(quoted).collect::<String>().into())
    }),
    strict("regexReplaceAll", 3..=3, |call| regex_replace(call, &call.text(2)?, &call.text(1)?)),
    strict("sprig_regexReplaceAll", 3..=3, |call| regex_replace(call, &call.text(1)?, &call.text(2)?)),
    strict("sprig_regexReplaceAllLiteral", 3..=3, |call| {
        regex_replace(call, &call.text(1)?, &call.text(2)?.replace('$', "$$"))
    }),
    strict("sprig_randAlphaNum", 1..=1, |call| Ok(random(call, &[LETTERS, DIGITS].concat(), call.count(0)?)?.into())),
    strict("sprig_randAlpha", 1..=1, |call| Ok(random(call, LETTERS, call.count(0)?)?.into())),
    strict("sprig_randNumeric", 1..=1, |call| Ok(random(call, DIGITS, call.count(0)?)?.into())),
    strict("sprig_uuidv4", 0..=0, |call| {
        let x = random(call, "0123456789abcdef", 30)?;
        let variant = random(call, "89ab", 1)?;
        Ok(format!("{}-{}-4{}-{variant}{}-{}", &x[..8], &x[8..12], &x[12..15], &x[15..18], &x[18..]).into())
    }),
];

fn two(call: &Call<'_, '_>, work: fn(&str, &str) -> Value) -> Result {
    call.texts().map(|[one, other]| work(&one, &other))
}

fn each(call: &Call<'_, '_>, write: fn(&str) -> String) -> Result {
    let given = call.arguments.iter().filter(|value| **value != Value::Nil);
    Ok(given.map(|value| write(&value.to_string())).collect::<Vec<_>>().join(" ").into())
}

/// A map in which a key that is not there is the empty string.
pub(super) fn strings<'a, K: Into<Rc<str>>>(entries: impl Iterator<Item = (K, &'a str)>) -> Value {
    Map::new(Kind::Zeroed("".into()), entries.map(|(key, text)| (key, text.into()))).into()
}

fn numbered(parts: Vec<&str>) -> Value {
    strings((0..).map(|nth| format!("_{nth}")).zip(parts))
}

/// Collects parts up to the limits, since a few bytes of text can make an item that takes many.
fn gather<'a>(call: &mut Call<'_, '_>, parts: impl Iterator<Item = &'a str>) -> Result<Vec<&'a str>> {
    let charge = |(count, part)| check_items(count).and_then(|()| call.state.spend(1)).map(|()| part);
    (1..).zip(parts).map(charge).collect()
}

fn split<'a>(call: &mut Call<'_, '_>, text: &'a str, separator: &str) -> Result<Vec<&'a str>> {
    gather(call, text.split(separator).filter(|part| !(separator.is_empty() && part.is_empty())))
}

/// Capitalises the first letter of each word, where Unicode says what a word is: `it's` and `a.b` are one each.
fn title_by_unicode(text: &str) -> String {
    let capital = |word: &str| {
        let (before, word) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
        let mut rest = word.chars();
        before.chars().chain(rest.next().into_iter().flat_map(char::to_uppercase)).chain(rest).collect::<String>()
    };
    text.split_word_bounds().map(capital).collect()
}

/// Capitalises whatever follows a character that is no letter, digit or `_`.
fn title(text: &str) -> String {
    let capital = |word: &str| {
        let mut rest = word.chars();
        rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).collect::<String>()
    };
    text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').map(capital).collect()
}

/// Splits an identifier into lower-case words. A capital starts a word unless it is within a run, as in `HTTPServer`.
fn words(text: &str) -> Vec<String> {
    let chars: Vec<_> = text.chars().collect();
    let mut spaced = String::new();
    for (position, c) in chars.iter().enumerate() {
        let is_lower = |position: usize| chars.get(position).is_some_and(|c| c.is_lowercase());
        let touches_lower_case = is_lower(position.wrapping_sub(1)) || is_lower(position + 1);
        if c.is_uppercase() && touches_lower_case {
            spaced.push(' ');
        }
        spaced.extend(c.to_lowercase());
    }
    spaced.split([' ', '_', '-']).filter(|word| !word.is_empty()).map(String::from).collect()
}

fn part(text: &str, from: i128, to: Option<usize>) -> Result {
    let range = from.try_into().unwrap_or(0)..to.unwrap_or(ANY).min(text.len());
    Ok(text.as_bytes().get(range).ok_or("its bounds are out of range")?.to_vec().into())
}

fn replace(call: &mut Call<'_, '_>) -> Result {
    let [old, new, text] = call.texts()?;
    check_bytes(text.matches(&*old).count().saturating_mul(new.len()))?;
    Ok(text.replace(&*old, &new).into())
}

fn join(call: &mut Call<'_, '_>) -> Result {
    let separator = call.text(0)?;
    let items = call.list(1)?;
    check_bytes(items.len().saturating_mul(separator.len()))?;
    Ok(items.iter().map(Value::to_string).collect::<Vec<_>>().join(&separator).into())
}

fn indent(call: &Call<'_, '_>, empty_lines_too: bool) -> Result<String> {
    let width = call.count(0)?;
    let text = call.text(1)?;
    check_bytes(text.split('\n').count().saturating_mul(width))?;
    let indented = |line: &str| " ".repeat(if empty_lines_too || !line.is_empty() { width } else { 0 }) + line;
    Ok(text.split('\n').map(indented).collect::<Vec<_>>().join("\n"))
}

fn regex(call: &mut Call<'_, '_>, text: &str) -> Result<Rc<drover_regex::Regex>> {
    let pattern = call.text(0)?;
    call.state.regex(pattern, text)
}

fn regex_replace(call: &mut Call<'_, '_>, text: &str, replacement: &str) -> Result {
    let mut replaced = String::new();
    let mut done = 0;
    let references = replacement.matches('$').count();
    for found in regex(call, text)?.captures_iter(text) {
        let matched = found.get_match();
        check_bytes(replaced.len().saturating_add(references.saturating_mul(matched.len())))?;
        call.state.spend(1 + references)?;
        replaced += &text[done..matched.start()];
        found.expand(replacement, &mut replaced);
        done = matched.end();
    }
    Ok((replaced + &text[done..]).into())
}

fn random(call: &mut Call<'_, '_>, alphabet: &str, length: usize) -> Result<String> {
    call.state.spend(length)?;
    let mut draw = || alphabet.as_bytes()[(call.state.context.random() % alphabet.len() as u64) as usize];
    Ok((0..length).map(|_| char::from(draw())).collect())
}
