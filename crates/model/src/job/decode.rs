//! Reads JSON against a schema, as leniently as Nomad does, and names everything that does not fit.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::problem::Problems;
use super::schema::{Field, Schema, Shape, Spec, choose};
use super::{FieldPath, Nanos, Problem};

/// The most blocks of one kind in one place, such as groups in a job or ports in a network.
pub const MAX_REPEATS: usize = 1000;

/// The value of type `T` that `json` describes.
pub(super) fn typed<T: Spec + DeserializeOwned>(json: &Value, path: &FieldPath) -> Result<T, Vec<Problem>> {
    let mut problems = Problems::default();
    let normalized = normalize(json, T::SHAPE, path, &mut problems);
    if !problems.0.is_empty() {
        return Err(problems.0);
    }
    T::deserialize(&normalized.unwrap_or_default()).map_err(|error| vec![Problem::error(path.clone(), error)])
}

/// `json` with the schema's exact keys and types, and without unset fields. What does not fit is reported and left out.
pub(super) fn normalize(json: &Value, shape: Shape, path: &FieldPath, problems: &mut Problems) -> Option<Value> {
    let normalized = match (shape, json) {
        (Shape::Any, _) => Some(json.clone()),
        (Shape::Block(schema), Value::Object(object)) => Some(block(object, schema, path, problems).into()),
        // Inside a driver's `config` a block arrives as a list, even where there can be only one.
        (Shape::Block(_), Value::Array(items)) if matches!(items[..], [Value::Object(_)]) => {
            return normalize(&items[0], shape, &path.index(0), problems);
        }
        (Shape::List(Shape::Block(_)), Value::Array(items)) if items.len() > MAX_REPEATS => {
            problems
                .error(path.clone(), format_args!("{} such blocks are over the limit of {MAX_REPEATS}", items.len()));
            return None;
        }
        (Shape::List(&item), Value::Array(items)) => {
            let items = items.iter().enumerate();
            Some(items.filter_map(|(index, json)| normalize(json, item, &path.index(index), problems)).collect())
        }
        (Shape::Map(&item), _) => map(json, item, path, problems),
        (Shape::Choice(choices), Value::String(word)) => {
            let chosen = choose(word, choices).map_err(|error| {
                problems.error(path.clone(), error).suggest(word, choices.iter().copied());
            });
            return chosen.ok().map(|index| choices[index].into());
        }
        (Shape::Duration, Value::String(text)) => {
            let nanos = text.parse::<Nanos>().map_err(|error| {
                problems.error(path.clone(), error);
            });
            return nanos.ok().map(|nanos| u64::from(nanos).into());
        }
        _ => scalar(json, shape),
    };
    if normalized.is_none() {
        problems.error(path.clone(), format_args!("expected {}, found {}", expected(shape), found(json)));
    }
    normalized
}

fn scalar(json: &Value, shape: Shape) -> Option<Value> {
    match (shape, json) {
        (Shape::Text, Value::String(_)) | (Shape::Bool, Value::Bool(_)) => Some(json.clone()),
        (Shape::Text, Value::Number(_) | Value::Bool(_)) => {
            Some(as_integer(json).map_or_else(|| json.to_string(), |number| number.to_string()).into())
        }
        (Shape::Bool, Value::String(text)) => text.parse::<bool>().ok().map(Value::from),
        (Shape::Integer { min, max }, _) => {
            as_integer(json).filter(|number| (min..=max).contains(number)).map(Value::from)
        }
        (Shape::Duration, _) => as_integer(json).filter(|&nanos| nanos >= 0).map(Value::from),
        _ => None,
    }
}

/// A whole number, also as `3.0`, `3e9` or `"3"`, which some programs write.
fn as_integer(json: &Value) -> Option<i64> {
    let from_float = || json.as_f64().and_then(|float| float.to_string().parse().ok());
    json.as_i64().or_else(from_float).or_else(|| json.as_str()?.parse().ok())
}

/// Normalizes a map. Inside a driver's `config` a map arrives as a list of objects, one for each block.
fn map(json: &Value, item: Shape, path: &FieldPath, problems: &mut Problems) -> Option<Value> {
    let objects = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
    let mut normalized = Map::new();
    for object in objects {
        for (key, json) in object.as_object()?.iter().filter(|(_, json)| !json.is_null()) {
            normalized.extend(normalize(json, item, &path.field(key), problems).map(|value| (key.clone(), value)));
        }
    }
    Some(normalized.into())
}

fn block(
    object: &Map<String, Value>,
    schema: &Schema,
    path: &FieldPath,
    problems: &mut Problems,
) -> Map<String, Value> {
    let mut normalized = Map::new();
    let mut given = Vec::new();
    for (key, json) in object {
        let Some(field) = schema.fields.iter().find(|field| field.json.eq_ignore_ascii_case(key)) else {
            // A key that is null asks for nothing, and jobs saved from other versions of Nomad have many.
            if !json.is_null() && !schema.dropped.iter().any(|dropped| dropped.eq_ignore_ascii_case(key)) {
                unknown_key(key, schema, path, problems);
            }
            continue;
        };
        if is_unset(json, field) {
            continue;
        }
        let path = path.field(field.json);
        if given.contains(&field.json) {
            problems.error(path, format_args!("`{}` is given twice, in different letter case", field.json));
            continue;
        }
        given.push(field.json);
        normalized.extend(normalize(json, field.shape, &path, problems).map(|value| (field.json.to_owned(), value)));
    }
    for field in schema.fields.iter().filter(|field| field.required && !given.contains(&field.json)) {
        problems.error(path.field(field.json), format_args!("`{}` is missing", field.name()));
    }
    normalized
}

fn unknown_key(key: &str, schema: &Schema, path: &FieldPath, problems: &mut Problems) {
    let keys = || schema.fields.iter().map(|field| field.json);
    let problem = problems
        .error(path.field(key), format_args!("unknown key `{}`", key.escape_debug()))
        .help(format_args!("the keys here are: {}", keys().collect::<Vec<_>>().join(", ")));
    match schema.fields.iter().find(|field| field.hcl.iter().any(|name| name.eq_ignore_ascii_case(key))) {
        Some(field) => problem.help(format_args!("did you mean `{}`?", field.json)),
        None => problem.suggest(key, keys()),
    };
}

/// Whether `json` is Go's zero value for the field, which Nomad's clients send in place of leaving the field out.
fn is_unset(json: &Value, field: &Field) -> bool {
    match json {
        Value::Null => true,
        Value::String(text) => {
            text.is_empty() && matches!(field.shape, Shape::Text | Shape::Choice(_) | Shape::Duration)
        }
        Value::Array(items) => items.is_empty() && matches!(field.shape, Shape::List(_) | Shape::Block(_)),
        _ => field.zero_is_unset && as_integer(json) == Some(0),
    }
}

fn expected(shape: Shape) -> String {
    match shape {
        Shape::Integer { min, max } => return format!("a whole number from {min} to {max}"),
        Shape::Text | Shape::Choice(_) => "a string",
        Shape::Bool => "true or false",
        Shape::Duration => "a duration, as nanoseconds or a text such as \"30s\"",
        Shape::List(_) => "a list",
        Shape::Map(_) | Shape::Block(_) | Shape::Any => "an object",
    }
    .to_owned()
}

/// Describes a value for a message. A string is never quoted: it may be a secret, and the message may reach a log.
fn found(json: &Value) -> String {
    match json {
        Value::String(_) => "a string".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        _ => json.to_string(),
    }
}
