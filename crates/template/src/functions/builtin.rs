//! Go's own functions, and those that read the task's environment.

use std::cmp::Ordering;
use std::fmt::Write;

use drover_model::input::MissingInput;
use drover_model::job::interpolate::must_be_set;

use super::printf::printf;
use super::{ANY, Body, Call, Function, Result, lenient, shallow, strict};
use crate::secrecy::placeholder;
use crate::value::Value;

pub(super) const ALL: &[Function] = &[
    Function { names: "and", arguments: 1..=ANY, body: Body::StopsAt(false) },
    Function { names: "or", arguments: 1..=ANY, body: Body::StopsAt(true) },
    Function { names: "executeTemplate", arguments: 1..=2, body: Body::Include },
    shallow("not", 1..=1, |call| Ok((!call.arguments[0].is_true()).into())),
    lenient("eq", 2..=ANY, |call| Ok(is_equal(call)?.into())),
    lenient("ne", 2..=2, |call| Ok((!is_equal(call)?).into())),
    strict("lt", 2..=2, |call| compare(call, Ordering::is_lt)),
    strict("le", 2..=2, |call| compare(call, Ordering::is_le)),
    strict("gt", 2..=2, |call| compare(call, Ordering::is_gt)),
    strict("ge", 2..=2, |call| compare(call, Ordering::is_ge)),
    shallow("len", 1..=1, len),
    shallow("index", 1..=ANY, index),
    strict("slice sprig_slice", 1..=3, slice),
    strict("print", 0..=ANY, |call| Ok(print(call).into())),
    strict("println", 0..=ANY, |call| Ok((spaced(call) + "\n").into())),
    strict("sprig_cat", 0..=ANY, |call| Ok(spaced(call).into())),
    strict("printf", 1..=ANY, printf),
    strict("html", 0..=ANY, |call| Ok(escape(call, html))),
    strict("js", 0..=ANY, |call| Ok(escape(call, js))),
    strict("urlquery", 0..=ANY, |call| Ok(escape(call, urlquery))),
    strict("env sprig_env", 1..=1, env_or_nothing),
    strict("envOrDefault", 2..=2, |call| Ok(env(call)?.map_or_else(|| call.arguments[1].clone(), Value::from))),
    strict("mustEnv", 1..=1, |call| match env(call)?.filter(|value| !value.is_empty()) {
        Some(value) => Ok(value.into()),
        None => Err(format!("the variable {:?} is not set, or is empty", call.shown(0)?)),
    }),
    shallow("scratch", 0..=0, |_| Ok(Value::Scratch)),
    strict("sprig_fail", 1..=1, |call| Err(call.shown(0)?)),
];

fn env(call: &mut Call<'_, '_>) -> Result<Option<String>> {
    let name = call.text(0)?;
    call.state.has_met_secret |= call.state.context.is_secret(&name);
    Ok(call.state.context.env(&name))
}

/// A template may test an unset port or fact about the node, or give it a default. Printing it is an error.
fn env_or_nothing(call: &mut Call<'_, '_>) -> Result {
    let value = env(call)?;
    if value.is_none() && must_be_set(&call.text(0)?) {
        call.state.unset = Some(call.shown(0)?.into());
    }
    Ok(value.unwrap_or_default().into())
}

/// As in Go, comparing a string with a number is an error, and not false.
fn is_equal(call: &Call<'_, '_>) -> Result<bool> {
    let first = &call.arguments[0];
    let others = &call.arguments[1..];
    let is_nil = |value: &Value| matches!(value.plain(), Value::Nil);
    match others.iter().find(|other| other.type_name() != first.type_name() && !is_nil(first) && !is_nil(other)) {
        Some(other) => Err(format!("{} cannot be compared with {}", first.type_name(), other.type_name())),
        None => Ok(others.contains(first)),
    }
}

fn compare(call: &Call<'_, '_>, holds: fn(Ordering) -> bool) -> Result {
    let one = &call.arguments[0];
    let other = &call.arguments[1];
    let order =
        one.order(other).ok_or_else(|| format!("{} cannot be compared with {}", one.type_name(), other.type_name()))?;
    Ok(holds(order).into())
}

fn len(call: &mut Call<'_, '_>) -> Result {
    match &call.arguments[0] {
        Value::Absent(missing) => call.state.record_missing((**missing).clone()),
        value => Ok(Value::Int(value.len().ok_or_else(|| call.wrong_type(0, "a string, list or map"))? as i128)),
    }
}

fn index(call: &mut Call<'_, '_>) -> Result {
    let mut value = call.arguments[0].clone();
    for position in 1..call.arguments.len() {
        if let Value::Absent(missing) = &call.arguments[position] {
            return call.state.record_missing((**missing).clone());
        }
        value = match &value {
            Value::Absent(_) => break,
            Value::Map(map) if let Some(entry) = map.entries().get(&call.text(position)?) => entry.clone(),
            Value::Map(map) if let Some(absent) = map.absent(&call.shown(position)?, call.line) => absent,
            Value::List(items, _) => match items.get(call.count(position)?) {
                Some(item) => item.clone(),
                // An index past the end is a missing input and not an error, since a list of instances may grow.
                None => {
                    let nth = call.count(position)?;
                    let name = if call.secrets[position] { placeholder(call.line) } else { nth.to_string() };
                    return call.state.record_missing(MissingInput::Item { name, of: None, line: call.line });
                }
            },
            other => {
                let bytes = other.bytes().ok_or_else(|| format!("{} has no such item", other.type_name()))?;
                Value::Int((*bytes.get(call.count(position)?).ok_or("the string is not that long")?).into())
            }
        };
    }
    Ok(value)
}

fn slice(call: &mut Call<'_, '_>) -> Result {
    let collection = &call.arguments[0];
    let bound = |position, default| if position < call.arguments.len() { call.count(position) } else { Ok(default) };
    let range = bound(1, 0)?..bound(2, collection.len().unwrap_or_default())?;
    let part = match collection.bytes() {
        Some(bytes) => bytes.get(range).map(|part| part.to_vec().into()),
        None => call.list(0)?.get(range).map(|part| Value::list(part.to_vec())),
    };
    part.ok_or_else(|| "its bounds are out of range".into())
}

/// Puts a space between two values only if neither is a string.
fn print(call: &Call<'_, '_>) -> String {
    let mut text = String::new();
    let mut follows_string = true;
    for value in &call.arguments {
        let is_string = value.bytes().is_some();
        write!(text, "{}{value}", if is_string || follows_string { "" } else { " " }).ok();
        follows_string = is_string;
    }
    text
}

fn spaced(call: &Call<'_, '_>) -> String {
    call.arguments.iter().map(Value::to_string).collect::<Vec<_>>().join(" ")
}

fn escape(call: &Call<'_, '_>, escaped: fn(char) -> Option<String>) -> Value {
    print(call).chars().map(|c| escaped(c).unwrap_or_else(|| c.into())).collect::<String>().into()
}

fn html(c: char) -> Option<String> {
    Some(["&amp;", "&lt;", "&gt;", "&#34;", "&#39;", "\u{fffd}"]["&<>\"'\0".find(c)?].into())
}

fn js(c: char) -> Option<String> {
    match c {
        '\\' | '\'' | '"' => Some(format!("\\{c}")),
        _ => (c.is_control() || "<>&=\u{2028}\u{2029}".contains(c)).then(|| format!("\\u{:04X}", u32::from(c))),
    }
}

fn urlquery(c: char) -> Option<String> {
    match c {
        ' ' => Some("+".into()),
        _ if c.is_ascii_alphanumeric() || "-_.~".contains(c) => None,
        _ => Some(c.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect()),
    }
}
