//! Base64, digests, and values to and from JSON, YAML and TOML.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use md5::{Digest, Md5};
use ring::{digest, hmac};
use serde_json::Value as Json;
use yaml_rust2::Yaml;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::{Call, Function, Result, layout, strict};
use crate::state::{check_bytes, check_items};
use crate::value::{Entries, Kind, Value};

pub(super) const ALL: &[Function] = &[
    strict("base64Encode sprig_b64enc", 1..=1, |call| Ok(BASE64_STANDARD.encode(call.bytes(0)?).into())),
    strict("base64URLEncode", 1..=1, |call| Ok(BASE64_URL_SAFE.encode(call.bytes(0)?).into())),
    strict("base64Decode sprig_b64dec", 1..=1, |call| decode(&BASE64_STANDARD, &call.text(0)?)),
    strict("base64URLDecode", 1..=1, |call| decode(&BASE64_URL_SAFE, &call.text(0)?)),
    strict("md5sum", 1..=1, |call| Ok(hex::encode(Md5::digest(call.bytes(0)?)).into())),
    strict("sprig_sha1sum", 1..=1, |call| sum(call, &digest::SHA1_FOR_LEGACY_USE_ONLY)),
    strict("sha256Hex sprig_sha256sum", 1..=1, |call| sum(call, &digest::SHA256)),
    strict("sprig_sha512sum", 1..=1, |call| sum(call, &digest::SHA512)),
    strict("hmacSHA256Hex", 2..=2, |call| {
        Ok(hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, call.bytes(1)?), call.bytes(0)?)).into())
    }),
    strict("toJSON sprig_toJson", 1..=1, |call| Ok(html_safe(format!("{}", json(call)?)))),
    strict("toJSONPretty sprig_toPrettyJson", 1..=1, |call| Ok(html_safe(format!("{:#}", json(call)?)))),
    strict("toUnescapedJSON sprig_toRawJson", 1..=1, |call| Ok(format!("{}", json(call)?).into())),
    strict("toUnescapedJSONPretty", 1..=1, |call| Ok(format!("{:#}", json(call)?).into())),
    strict("toYAML", 1..=1, |call| Ok(layout::yaml(&json(call)?).into())),
    strict("toTOML", 1..=1, |call| {
        Ok(layout::toml(json(call)?.as_object().ok_or_else(|| call.wrong_type(0, "a map"))?).into())
    }),
    strict("parseJSON sprig_fromJson", 1..=1, parse_json),
    strict("parseYAML", 1..=1, parse_yaml),
];

pub(super) fn decode(engine: &GeneralPurpose, text: &str) -> Result {
    Ok(engine.decode(text.replace(['\r', '\n'], "")).map_err(|_| "the string is not base64")?.into())
}

fn sum(call: &Call<'_, '_>, algorithm: &'static digest::Algorithm) -> Result {
    Ok(hex::encode(digest::digest(algorithm, call.bytes(0)?)).into())
}

/// Escapes the characters that mean something in HTML, as Go's JSON encoder does.
fn html_safe(json: String) -> Value {
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
    "<>&\u{2028}\u{2029}".chars().fold(json, escape).into()
}

fn json(call: &Call<'_, '_>) -> Result<Json> {
    to_json(&call.arguments[0], 0, &mut JsonSize::default())
}

/// What a value has expanded to so far. Parts are shared, so either figure may be far more than the value's memory.
#[derive(Default)]
struct JsonSize {
    items: usize,
    indentation: usize,
}

fn to_json(value: &Value, depth: usize, spent: &mut JsonSize) -> Result<Json> {
    spent.items += 1;
    spent.indentation += depth;
    check_items(spent.items)?;
    check_bytes(spent.indentation)?;
    let mut to_json = |part: &Value| to_json(part, depth + 1, spent);
    Ok(match value {
        Value::Bool(flag) => Json::Bool(*flag),
        _ if let Some(integer) = value.integer().and_then(serde_json::Number::from_i128) => integer.into(),
        _ if let Some(float) = value.float() => float.into(),
        Value::Bytes(_) => return Err("a string is not UTF-8".into()),
        Value::Text(text) => (**text).into(),
        Value::Time(time) => time.to_string().into(),
        Value::List(items, _) => Json::Array(items.iter().map(to_json).collect::<Result<_>>()?),
        Value::Map(map) if matches!(map.kind, Kind::Labelled("Value")) => to_json(value.plain())?,
        Value::Map(map) => Json::Object(
            map.entries().iter().map(|(key, entry)| Ok((key.to_string(), to_json(entry)?))).collect::<Result<_>>()?,
        ),
        _ => Json::Null,
    })
}

/// About how many items a JSON text has, at all depths.
fn items_in(json: &str) -> usize {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let begins_item = |&byte: &u8| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !is_quoted && b",[{".contains(&byte)
    };
    json.bytes().filter(begins_item).count()
}

fn parse_json(call: &mut Call<'_, '_>) -> Result {
    let text = call.text(0)?;
    call.state.charge_items(items_in(&text))?;
    let json = serde_json::from_str(if text.trim().is_empty() { "{}" } else { &text });
    let json = json.map_err(|error| {
        format!("the string is not JSON, at its line {} and column {}", error.line(), error.column())
    })?;
    Ok(Value::from_json(&json, None))
}

/// Works on the parser's events, so that an alias shares its value and cannot blow the document up.
fn parse_yaml(call: &mut Call<'_, '_>) -> Result {
    let text = call.text(0)?;
    let mut parser = Parser::new_from_str(&text);
    let mut anchors = BTreeMap::new();
    let mut open: Vec<(usize, Vec<Value>)> = Vec::new();
    loop {
        let next = parser
            .next_token()
            .map_err(|error| format!("the string is not YAML, at its line {}", error.marker().line()));
        let (anchor, value) = match next?.0 {
            Event::StreamEnd => return Ok(Value::items(Entries::new())),
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, Vec::new()));
                continue;
            }
            Event::SequenceEnd => open.pop().map(|(anchor, items)| (anchor, Value::list(items))).unwrap_or_default(),
            Event::MappingEnd => open.pop().map(|(anchor, items)| (anchor, mapping(&items))).unwrap_or_default(),
            Event::Alias(anchor) => (0, anchors.get(&anchor).cloned().ok_or("an alias is within its own anchor")?),
            Event::Scalar(text, TScalarStyle::Plain, anchor, None) => (anchor, scalar(text)),
            Event::Scalar(text, _, anchor, _) => (anchor, text.into()),
            _ => continue,
        };
        call.state.check_size(&value)?;
        call.state.charge_bytes(value.size().bytes)?;
        call.state.spend(1)?;
        anchors.insert(anchor, value.clone());
        match open.last_mut() {
            Some((_, items)) => {
                check_items(items.len())?;
                items.push(value);
            }
            None => return Ok(value),
        }
    }
}

fn scalar(text: String) -> Value {
    match Yaml::from_str(&text) {
        Yaml::Null => Value::Nil,
        Yaml::Boolean(flag) => flag.into(),
        Yaml::Integer(number) => Value::Int(number.into()),
        other => other.as_f64().map_or_else(|| text.into(), Value::Float),
    }
}

fn mapping(items: &[Value]) -> Value {
    let mut entries = Entries::new();
    for [key, value] in items.as_chunks().0 {
        let sources = if let Value::List(sources, _) = value { sources } else { std::slice::from_ref(value) };
        if *key != "<<".into() {
            entries.insert(key.to_string().into(), value.clone());
            continue;
        }
        for source in sources {
            let Value::Map(map) = source else { continue };
            for (key, value) in map.entries() {
                entries.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
    }
    Value::items(entries)
}
