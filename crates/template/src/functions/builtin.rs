//! Go's own functions, and those that read the task's environment.

use std::cmp::Ordering;
use std::fmt::Write;

use drover_model::input::MissingInput;

use super::printf::printf;
use super::{ANY, Body, Call, Function, Result, peeks, tests, uses};
use crate::secrecy::stand_in;
use crate::value::Value;

pub(super) const ALL: &[Function] = &[
    Function { names: "and", arguments: 1..=ANY, body: Body::StopsAt(false) },
    Function { names: "or", arguments: 1..=ANY, body: Body::StopsAt(true) },
    Function { names: "executeTemplate", arguments: 1..=2, body: Body::Include },
    peeks("not", 1..=1, |call| Ok((!call.arguments[0].is_true()).into())),
    tests("eq", 2..=ANY, |call| Ok(is_equal(call)?.into())),
    tests("ne", 2..=2, |call| Ok((!is_equal(call)?).into())),
    uses("lt", 2..=2, |call| compare(call, Ordering::is_lt)),
    uses("le", 2..=2, |call| compare(call, Ordering::is_le)),
    uses("gt", 2..=2, |call| compare(call, Ordering::is_gt)),
    uses("ge", 2..=2, |call| compare(call, Ordering::is_ge)),
    peeks("len", 1..=1, len),
    peeks("index", 1..=ANY, index),
    uses("slice sprig_slice", 1..=3, slice),
    uses("print", 0..=ANY, |call| Ok(print(call).into())),
    uses("println", 0..=ANY, |call| Ok((spaced(call) + "\n").into())),
    uses("sprig_cat", 0..=ANY, |call| Ok(spaced(call).into())),
    uses("printf", 1..=ANY, printf),
    uses("html", 0..=ANY, |call| Ok(escape(call, html))),
    uses("js", 0..=ANY, |call| Ok(escape(call, js))),
    uses("urlquery", 0..=ANY, |call| Ok(escape(call, urlquery))),
    uses("env sprig_env", 1..=1, |call| Ok(env(call)?.unwrap_or_default().into())),
    uses("envOrDefault", 2..=2, |call| Ok(env(call)?.map_or_else(|| call.arguments[1].clone(), Value::from))),
    uses("mustEnv", 1..=1, |call| match env(call)?.filter(|value| !value.is_empty()) {
        Some(value) => Ok(value.into()),
        None => Err(format!("the variable {:?} is not set, or is empty", call.shown(0)?)),
    }),
    peeks("scratch", 0..=0, |_| Ok(Value::Scratch)),
    uses("sprig_fail", 1..=1, |call| Err(call.shown(0)?)),
];

fn env(call: &mut Call<'_, '_>) -> Result<Option<String>> {
    let name = call.text(0)?;
    call.run.has_met_secret |= call.run.world.is_secret(&name);
    Ok(call.run.world.env(&name))
}

/// To compare a string with a number is a mistake, not a difference.
fn is_equal(call: &Call<'_, '_>) -> Result<bool> {
    let (first, others) = (&call.arguments[0], &call.arguments[1..]);
    let is_nil = |value: &Value| matches!(value.plain(), Value::Nil);
    match others.iter().find(|other| other.sort() != first.sort() && !is_nil(first) && !is_nil(other)) {
        Some(other) => Err(format!("{} cannot be compared with {}", first.sort(), other.sort())),
        None => Ok(others.contains(first)),
    }
}

fn compare(call: &Call<'_, '_>, holds: fn(Ordering) -> bool) -> Result {
    let (one, other) = (&call.arguments[0], &call.arguments[1]);
    let order = one.order(other).ok_or_else(|| format!("{} cannot be compared with {}", one.sort(), other.sort()))?;
    Ok(holds(order).into())
}

fn len(call: &mut Call<'_, '_>) -> Result {
    match &call.arguments[0] {
        Value::Absent(missing) => call.run.miss((**missing).clone()),
        value => Ok(Value::Int(value.len().ok_or_else(|| call.wrong(0, "a string, list or map"))? as i128)),
    }
}

fn index(call: &mut Call<'_, '_>) -> Result {
    let mut value = call.arguments[0].clone();
    for position in 1..call.arguments.len() {
        if let Value::Absent(missing) = &call.arguments[position] {
            return call.run.miss((**missing).clone());
        }
        value = match &value {
            Value::Absent(_) => break,
            Value::Map(map) if let Some(entry) = map.entries().get(&call.text(position)?) => entry.clone(),
            Value::Map(map) if let Some(absent) = map.absent(&call.shown(position)?, call.line) => absent,
            Value::List(items, _) => match items.get(call.count(position)?) {
                Some(item) => item.clone(),
                // A list of instances that is too short may grow.
                None => {
                    let nth = call.count(position)?;
                    let name = if call.secrets[position] { stand_in(call.line) } else { nth.to_string() };
                    return call.run.miss(MissingInput::Item { name, of: None, line: call.line });
                }
            },
            other => {
                let bytes = other.bytes().ok_or_else(|| format!("{} has no such item", other.sort()))?;
                Value::Int((*bytes.get(call.count(position)?).ok_or("the string is not that long")?).into())
            }
        };
    }
    Ok(value)
}

fn slice(call: &mut Call<'_, '_>) -> Result {
    let whole = &call.arguments[0];
    let bound = |position, usual| if position < call.arguments.len() { call.count(position) } else { Ok(usual) };
    let range = bound(1, 0)?..bound(2, whole.len().unwrap_or_default())?;
    let part = match whole.bytes() {
        Some(bytes) => bytes.get(range).map(|part| part.to_vec().into()),
        None => call.list(0)?.get(range).map(|part| Value::list(part.to_vec())),
    };
    part.ok_or_else(|| "its bounds are out of range".into())
}

/// Puts a space between two values only if neither is a string.
fn print(call: &Call<'_, '_>) -> String {
    let (mut text, mut follows_string) = (String::new(), true);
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
