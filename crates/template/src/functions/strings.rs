//! Functions on strings.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::printf::quote;
use super::{ANY, Call, Function, Result, uses};
use crate::run::{fits, fits_items};
use crate::value::{Kind, Map, Value};

const DIGITS: &str = "0123456789";
const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub(super) const ALL: &[Function] = &[
    uses("toLower sprig_lower", 1..=1, |call| Ok(call.text(0)?.to_lowercase().into())),
    uses("toUpper sprig_upper", 1..=1, |call| Ok(call.text(0)?.to_uppercase().into())),
    uses("toTitle sprig_title", 1..=1, |call| Ok(title(&call.text(0)?).into())),
    uses("trimSpace sprig_trim", 1..=1, |call| Ok(call.text(0)?.trim().into())),
    uses("trim sprig_trimAll", 2..=2, |call| {
        let set: BTreeSet<_> = call.text(0)?.chars().collect();
        Ok(call.text(1)?.trim_matches(|c| set.contains(&c)).into())
    }),
    uses("trimPrefix sprig_trimPrefix", 2..=2, |call| {
        two(call, |it, text| text.strip_prefix(it).unwrap_or(text).into())
    }),
    uses("trimSuffix sprig_trimSuffix", 2..=2, |call| {
        two(call, |it, text| text.strip_suffix(it).unwrap_or(text).into())
    }),
    uses("sprig_hasPrefix", 2..=2, |call| two(call, |part, text| text.starts_with(part).into())),
    uses("sprig_hasSuffix", 2..=2, |call| two(call, |part, text| text.ends_with(part).into())),
    uses("sprig_contains", 2..=2, |call| two(call, |part, text| text.contains(part).into())),
    uses("sprig_nospace", 1..=1, |call| Ok(call.text(0)?.replace(char::is_whitespace, "").into())),
    uses("replaceAll sprig_replace", 3..=3, replace),
    uses("split", 2..=2, |call| {
        let [gap, text] = call.texts()?;
        Ok(Value::list(if text.trim().is_empty() { vec![] } else { split(call, text.trim(), &gap)? }))
    }),
    uses("sprig_splitList", 2..=2, |call| {
        let [gap, text] = call.texts()?;
        Ok(Value::list(split(call, &text, &gap)?))
    }),
    uses("sprig_split", 2..=2, |call| {
        let [gap, text] = call.texts()?;
        Ok(numbered(split(call, &text, &gap)?))
    }),
    uses("sprig_splitn", 3..=3, |call| {
        let (gap, count, text) = (call.text(0)?, call.count(1).unwrap_or(ANY), call.text(2)?);
        Ok(numbered(gather(call, text.splitn(count, &*gap))?))
    }),
    uses("splitToMap", 3..=3, |call| {
        let [gap, mark, text] = call.texts()?;
        Ok(strings(split(call, text.trim(), &gap)?.into_iter().filter_map(|pair| pair.split_once(&*mark))))
    }),
    uses("join sprig_join", 2..=2, join),
    uses("indent", 2..=2, |call| Ok(indent(call, false)?.into())),
    uses("sprig_indent", 2..=2, |call| Ok(indent(call, true)?.into())),
    uses("sprig_nindent", 2..=2, |call| Ok(format!("\n{}", indent(call, true)?).into())),
    uses("sprig_repeat", 2..=2, |call| {
        fits(call.count(0)?.saturating_mul(call.text(1)?.len()))?;
        Ok(call.text(1)?.repeat(call.count(0)?).into())
    }),
    uses("sprig_quote", 0..=ANY, |call| each(call, quote)),
    uses("sprig_squote", 0..=ANY, |call| each(call, |text| format!("'{text}'"))),
    uses("sprig_toString", 1..=1, |call| each(call, str::to_owned)),
    uses("sprig_substr", 3..=3, |call| part(&call.text(2)?, call.whole(0)?, call.count(1).ok())),
    uses("sprig_trunc", 2..=2, |call| match (call.whole(0)?, call.text(1)?) {
        (count @ ..0, text) => part(&text, text.len() as i128 + count, None),
        (_, text) => part(&text, 0, call.count(0).ok()),
    }),
    uses("sprig_snakecase", 1..=1, |call| Ok(words(&call.text(0)?).join("_").into())),
    uses("sprig_kebabcase", 1..=1, |call| Ok(words(&call.text(0)?).join("-").into())),
    uses("sprig_camelcase", 1..=1, |call| {
        Ok(words(&call.text(0)?).iter().map(|it| title(it)).collect::<String>().into())
    }),
    uses("sprig_base", 1..=1, |call| Ok(call.text(0)?.trim_end_matches('/').rsplit('/').next().unwrap_or(".").into())),
    uses("sprig_dir", 1..=1, |call| {
        Ok(call
            .text(0)?
            .rsplit_once('/')
            .map_or(".", |(folder, _)| if folder.is_empty() { "/" } else { folder })
            .into())
    }),
    uses("sprig_ext", 1..=1, |call| {
        let path = call.text(0)?;
        Ok(path.rfind(['.', '/']).map(|at| &path[at..]).filter(|end| end.starts_with('.')).unwrap_or("").into())
    }),
    uses("regexMatch sprig_regexMatch sprig_mustRegexMatch", 2..=2, |call| {
        let text = call.text(1)?;
        Ok(regex(call, &text)?.is_match(&text).into())
    }),
    uses("sprig_regexFind", 2..=2, |call| {
        let text = call.text(1)?;
        Ok(regex(call, &text)?.find(&text).map_or("", |it| it.as_str()).into())
    }),
    uses("sprig_regexFindAll", 3..=3, |call| {
        let (text, count) = (call.text(1)?, call.count(2).unwrap_or(ANY));
        let regex = regex(call, &text)?;
        Ok(Value::list(gather(call, regex.find_iter(&text).take(count).map(|it| it.as_str()))?))
    }),
    uses("sprig_regexSplit", 3..=3, |call| {
        let (text, count) = (call.text(1)?, call.count(2).unwrap_or(ANY));
        let regex = regex(call, &text)?;
        Ok(Value::list(gather(call, regex.splitn(&text, count))?))
    }),
    uses("sprig_regexQuoteMeta", 1..=1, |call| {
        let quoted = |c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c]);
        Ok(call.text(0)?.chars().flat_map(quoted).collect::<String>().into())
    }),
    uses("regexReplaceAll", 3..=3, |call| regex_replace(call, &call.text(2)?, &call.text(1)?)),
    uses("sprig_regexReplaceAll", 3..=3, |call| regex_replace(call, &call.text(1)?, &call.text(2)?)),
    uses("sprig_regexReplaceAllLiteral", 3..=3, |call| {
        regex_replace(call, &call.text(1)?, &call.text(2)?.replace('$', "$$"))
    }),
    uses("sprig_randAlphaNum", 1..=1, |call| Ok(random(call, &[LETTERS, DIGITS].concat(), call.count(0)?)?.into())),
    uses("sprig_randAlpha", 1..=1, |call| Ok(random(call, LETTERS, call.count(0)?)?.into())),
    uses("sprig_randNumeric", 1..=1, |call| Ok(random(call, DIGITS, call.count(0)?)?.into())),
    uses("sprig_uuidv4", 0..=0, |call| {
        let (x, variant) = (random(call, "0123456789abcdef", 30)?, random(call, "89ab", 1)?);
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

/// Stops at the limits, since a few bytes of text can make an item that takes many.
fn gather<'a>(call: &mut Call<'_, '_>, parts: impl Iterator<Item = &'a str>) -> Result<Vec<&'a str>> {
    let paid = |(count, part)| fits_items(count).and_then(|()| call.run.spend(1)).map(|()| part);
    (1..).zip(parts).map(paid).collect()
}

fn split<'a>(call: &mut Call<'_, '_>, text: &'a str, gap: &str) -> Result<Vec<&'a str>> {
    gather(call, text.split(gap).filter(|part| !(gap.is_empty() && part.is_empty())))
}

fn title(text: &str) -> String {
    let capital = |word: &str| {
        let mut rest = word.chars();
        rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).collect::<String>()
    };
    text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').map(capital).collect()
}

/// In lower case. A capital starts a word unless it is in a run of them, as in `HTTPServer`.
fn words(text: &str) -> Vec<String> {
    let (chars, mut spaced): (Vec<_>, _) = (text.chars().collect(), String::new());
    for (position, c) in chars.iter().enumerate() {
        let is_lower = |position: usize| chars.get(position).is_some_and(|c| c.is_lowercase());
        if c.is_uppercase() && (is_lower(position.wrapping_sub(1)) || is_lower(position + 1)) {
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
    fits(text.matches(&*old).count().saturating_mul(new.len()))?;
    Ok(text.replace(&*old, &new).into())
}

fn join(call: &mut Call<'_, '_>) -> Result {
    let (gap, items) = (call.text(0)?, call.list(1)?);
    fits(items.len().saturating_mul(gap.len()))?;
    Ok(items.iter().map(Value::to_string).collect::<Vec<_>>().join(&gap).into())
}

fn indent(call: &Call<'_, '_>, empty_lines_too: bool) -> Result<String> {
    let (width, text) = (call.count(0)?, call.text(1)?);
    fits(text.split('\n').count().saturating_mul(width))?;
    let indented = |line: &str| " ".repeat(if empty_lines_too || !line.is_empty() { width } else { 0 }) + line;
    Ok(text.split('\n').map(indented).collect::<Vec<_>>().join("\n"))
}

fn regex(call: &mut Call<'_, '_>, text: &str) -> Result<Rc<drover_regex::Regex>> {
    let pattern = call.text(0)?;
    call.run.regex(pattern, text)
}

fn regex_replace(call: &mut Call<'_, '_>, text: &str, replacement: &str) -> Result {
    let (mut replaced, mut done, references) = (String::new(), 0, replacement.matches('$').count());
    for found in regex(call, text)?.captures_iter(text) {
        let whole = found.get_match();
        fits(replaced.len().saturating_add(references.saturating_mul(whole.len())))?;
        call.run.spend(1 + references)?;
        replaced += &text[done..whole.start()];
        found.expand(replacement, &mut replaced);
        done = whole.end();
    }
    Ok((replaced + &text[done..]).into())
}

fn random(call: &mut Call<'_, '_>, alphabet: &str, length: usize) -> Result<String> {
    call.run.spend(length)?;
    let mut draw = || alphabet.as_bytes()[(call.run.world.random() % alphabet.len() as u64) as usize];
    Ok((0..length).map(|_| char::from(draw())).collect())
}
