//! The language of `?filter=`, which picks the items of a list by their JSON.
//!
//! `parse` reads the text into an expression, and this file evaluates it.

mod parse;

use std::borrow::Cow;
use std::cell::LazyCell;

use drover_regex::Regex;
use serde_json::Value;

/// A parsed filter. It is made with [`str::parse`].
#[derive(Debug)]
pub struct Filter(Expression);

#[derive(Debug)]
enum Expression {
    Or(Vec<Expression>),
    And(Vec<Expression>),
    Not(Box<Expression>),
    Test(Selector, Test),
    /// `any SELECTOR as key, value { ... }`. A lone name stands for a list's values, and for a map's keys.
    Any {
        of: Selector,
        names: Vec<String>,
        test: Box<Expression>,
    },
}

/// The path to a field. It is never empty.
type Selector = Vec<String>;

#[derive(Debug)]
enum Test {
    Equals(String),
    Contains(String),
    Matches(Regex),
    Empty,
    Nil,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FilterError {
    #[error("expected {expected} at {found:?}")]
    Syntax { expected: &'static str, found: String },
    #[error("it is over the limit of {0} {1}")]
    TooLarge(usize, &'static str),
    #[error("its regular expression is bad: {0}")]
    Pattern(#[from] drover_regex::Error),
    #[error("these items have no field {0:?}")]
    NoField(String),
    #[error("{0} is {1}, which cannot be tested in that way")]
    Mismatch(String, &'static str),
}

/// The names that enclosing `any` and `all` expressions have bound.
type Bindings<'a> = Vec<(&'a str, Cow<'a, Value>)>;

impl Filter {
    /// Whether a list's entry passes. `full` makes the whole record, and is called only if `stub` lacks a field.
    pub fn matches(&self, stub: &Value, full: impl FnOnce() -> Value) -> Result<bool, FilterError> {
        self.0.holds(&Item { stub, full: LazyCell::new(full) }, &Vec::new())
    }
}

impl Expression {
    fn holds(&self, item: &Item<'_, impl FnOnce() -> Value>, bound: &Bindings<'_>) -> Result<bool, FilterError> {
        match self {
            Self::Or(parts) => any_is(true, parts.iter().map(|part| part.holds(item, bound))),
            Self::And(parts) => any_is(false, parts.iter().map(|part| part.holds(item, bound))).map(|failed| !failed),
            Self::Not(inner) => inner.holds(item, bound).map(|holds| !holds),
            Self::Test(selector, test) => {
                let value = item.select(selector, bound)?;
                test.holds(value).ok_or_else(|| mismatch(selector, value))
            }
            Self::Any { of, names, test } => {
                let members = item.select(of, bound)?;
                let pairs: Vec<(Value, _)> = match members {
                    Value::Null => Vec::new(),
                    Value::Array(items) => items.iter().enumerate().map(|(at, item)| (at.into(), item)).collect(),
                    Value::Object(entries) => entries.iter().map(|(key, entry)| (key.as_str().into(), entry)).collect(),
                    other => return Err(mismatch(of, other)),
                };
                let results = pairs.into_iter().map(|(key, value)| {
                    let values = [Cow::Owned(key), Cow::Borrowed(value)].into_iter();
                    let own = names
                        .iter()
                        .map(String::as_str)
                        .zip(values.skip(usize::from(names.len() == 1 && members.is_array())));
                    test.holds(item, &own.chain(bound.iter().cloned()).collect())
                });
                any_is(true, results)
            }
        }
    }
}

/// Whether any of `results` is `wanted`. Those after it are not worked out.
fn any_is(wanted: bool, mut results: impl Iterator<Item = Result<bool, FilterError>>) -> Result<bool, FilterError> {
    Ok(results.find(|result| *result != Ok(!wanted)).transpose()?.is_some())
}

fn mismatch(selector: &Selector, value: &Value) -> FilterError {
    let kind = match value {
        Value::Null | Value::String(_) => "a text",
        Value::Bool(_) => "true or false",
        Value::Number(_) => "a number",
        Value::Array(_) => "a list",
        Value::Object(_) => "a map",
    };
    FilterError::Mismatch(selector.join("."), kind)
}

struct Item<'a, F> {
    stub: &'a Value,
    full: LazyCell<Value, F>,
}

impl<F: FnOnce() -> Value> Item<'_, F> {
    /// A key that a map lacks is null; a field that the item lacks is a mistake.
    fn select<'a>(&'a self, selector: &Selector, bound: &'a Bindings<'_>) -> Result<&'a Value, FilterError> {
        let field = &selector[0];
        let rest = &selector[1..];
        let descend = |top: &'a Value| {
            rest.iter().fold(top, |value, step| match step.parse::<usize>() {
                Ok(position) if value.is_array() => &value[position],
                _ => &value[step],
            })
        };
        if let Some((_, value)) = bound.iter().find(|(name, _)| name == field) {
            return Ok(descend(value));
        }
        match self.stub.get(field).map(descend) {
            Some(value) if !value.is_null() => Ok(value),
            stub => self.full.get(field).map(descend).or(stub).ok_or_else(|| FilterError::NoField(field.clone())),
        }
    }
}

impl Test {
    /// `None` if the test does not apply to a value of this type.
    fn holds(&self, value: &Value) -> Option<bool> {
        Some(match (self, value) {
            (Self::Nil, _) => value.is_null(),
            (_, Value::Null) => matches!(self, Self::Empty),
            (Self::Equals(text), _) => equals(value, text)?,
            (Self::Contains(text), Value::String(whole)) => whole.contains(text),
            (Self::Contains(text), Value::Array(items)) => items.iter().any(|item| equals(item, text) == Some(true)),
            (Self::Contains(text), Value::Object(entries)) => entries.contains_key(text),
            (Self::Matches(pattern), Value::String(text)) => pattern.is_match(text),
            (Self::Empty, Value::String(text)) => text.is_empty(),
            (Self::Empty, Value::Array(items)) => items.is_empty(),
            (Self::Empty, Value::Object(entries)) => entries.is_empty(),
            _ => return None,
        })
    }
}

fn equals(value: &Value, text: &str) -> Option<bool> {
    match value {
        Value::String(own) => Some(own == text),
        Value::Bool(own) => Some(*own == text.parse::<bool>().ok()?),
        Value::Number(own) if own.is_f64() => Some(own.as_f64() == Some(text.parse().ok()?)),
        Value::Number(own) => Some(own.as_i128() == Some(text.parse().ok()?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn evaluate(text: &str) -> Result<bool, String> {
        let item = json!({
            "Name": "web", "Port": 80, "Stop": false, "Tags": ["a=b", "live"], "Meta": {"x-y": "1"}, "Gone": null,
        });
        let matches = |filter: Filter| filter.matches(&item, || json!({"Groups": [{"Count": 2}]}));
        text.parse().and_then(matches).map_err(|error| error.to_string())
    }

    #[test]
    fn every_form_and_its_opposite_is_understood() {
        for (holds, fails) in [
            (r#"Name == "web""#, "Name != web"),
            ("Port==80 and Stop == false", "Port == 81 or Stop == true"),
            (r#"Tags contains "a=b""#, "Tags not contains `live`"),
            ("\"we\" in Name\r\n", "live not in Tags"),
            (r#""x-y" in Meta and Meta["x-y"] == 1"#, "Meta.other == 1"),
            (r"Name matches `^\Qw\E\w{1,63}$`", r"Name matches `w{b}`"),
            (r"Name matches `^w\w+$`", r#"Name not matches "\u0077""#),
            ("Gone is empty and Gone is nil and Meta.other != 1", "Tags is empty or Gone is not nil"),
            ("Stop == true and Port == 1 or not Port == 1", "Stop == true and (Port == 1 or not Port == 1)"),
            ("any Tags as tag { tag == live }", "all Tags as _, tag { tag == live }"),
            ("any Meta as key { key == `x-y` }", "any Groups as group { group.Count == 3 }"),
            ("Groups.0.Count == 2", "Groups.1.Count == 2"),
        ] {
            assert_eq!((evaluate(holds), evaluate(fails)), (Ok(true), Ok(false)), "{holds} / {fails}");
        }
    }

    #[test]
    fn any_filter_is_refused_or_else_disagrees_with_its_negation() {
        const PIECES: [&str; 16] = [
            "Name",
            "Tags",
            "Meta[",
            "]",
            ".0",
            " == web",
            " is empty",
            " matches ",
            " in ",
            "any Tags as é {",
            "}",
            "(",
            ")",
            "\"",
            "é",
            " or ",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(1..7)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
            if let Ok(holds) = evaluate(&text) {
                assert_eq!(evaluate(&format!("not ({text})")), Ok(!holds), "{text}");
            }
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            ("Nmae == web", "no field \"Nmae\""),
            ("Name = web", "expected an operator"),
            ("Name == \"web", "expected a value"),
            ("Name == web Port", "at \"Port\""),
            ("Tags == live", "Tags is a list"),
            ("Port == many", "Port is a number"),
            ("Name matches `(`", "unclosed group"),
            (&"(".repeat(100), "levels"),
        ] {
            assert!(evaluate(text).is_err_and(|error| error.contains(expected)), "{text}: {:?}", evaluate(text));
        }
    }
}
