//! Base64, URL, CSV and JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Call, Function, builtin};
use crate::eval::budget::{NODE_BYTES, Result};
use crate::{Attribute, Node, Sources, Span, Value, syntax};

/// The space is left out because it becomes `+`.
const RESERVED_IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b' ');

pub(super) const ALL: &[Function] = &[
    builtin("base64decode", 1..=1, |call| call.utf8(base64_argument(call)?)),
    builtin("base64encode", 1..=1, |call| call.map_text(|text| BASE64_STANDARD.encode(text))),
    builtin("csvdecode", 1..=1, csvdecode),
    builtin("jsondecode", 1..=1, jsondecode),
    builtin("jsonencode", 1..=1, |call| Ok(Value::string(to_json(call.arguments[0])))),
    builtin("urlencode", 1..=1, |call| {
        call.map_text(|text| utf8_percent_encode(text, RESERVED_IN_QUERY).to_string().replace(' ', "+"))
    }),
];

/// The bytes of the first argument, which may be wrapped over several lines.
pub(super) fn base64_argument(call: &Call<'_>) -> Result<Vec<u8>> {
    BASE64_STANDARD
        .decode(call.text(0)?.replace(['\r', '\n'], ""))
        .map_err(|_| call.fail("has text that is not base64"))
}

fn csvdecode(call: &Call<'_>) -> Result<Value> {
    let text = call.text(0)?;
    let malformed = |error| call.fail(format_args!("cannot read this: {error}"));
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let header = reader.headers().map_err(malformed)?.clone();
    let row = |record: csv::Result<csv::StringRecord>| {
        call.spend(header.len() * 2 * NODE_BYTES + header.as_slice().len(), 1)?;
        let record = record.map_err(malformed)?;
        let cells =
            header.iter().zip(&record).map(|(name, cell)| Attribute::new(name, Value::string(cell).at(call.span)));
        match Value::object(cells.collect()) {
            Value::Object(cells) if cells.len() < header.len() => Err(call.fail("has two columns with one name")),
            row => Ok(row.at(call.span)),
        }
    };
    reader.records().map(row).collect::<Result<_>>().map(Value::List)
}

fn jsondecode(call: &Call<'_>) -> Result<Value> {
    let text = call.text(0)?;
    call.spend(text.matches([',', '[', '{']).count(), NODE_BYTES)?;
    let mut sources = Sources::default();
    let file = sources.add("its argument", text);
    let mut node = syntax::json::parse(&sources, file).map_err(|diagnostic| {
        let line = diagnostic.span.map_or(1, |span| sources.line(span));
        call.fail(format_args!("cannot read line {line}: {diagnostic}"))
    })?;
    move_spans(&mut node, call.span);
    Ok(node.value)
}

fn move_spans(node: &mut Node, span: Span) {
    node.span = span;
    match &mut node.value {
        Value::List(items) => {
            for item in items {
                move_spans(item, span);
            }
        }
        Value::Object(attributes) => {
            for Attribute { name, value } in attributes {
                name.span = span;
                move_spans(value, span);
            }
        }
        _ => {}
    }
}

/// Compact JSON with sorted keys, exact numbers, and the characters that mean something in HTML escaped.
pub(super) fn to_json(node: &Node) -> String {
    match &node.value {
        Value::Null | Value::Invalid => "null".to_owned(),
        Value::Bool(flag) => flag.to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => json_string(&text.0),
        Value::List(items) => format!("[{}]", items.iter().map(to_json).collect::<Vec<_>>().join(",")),
        Value::Object(attributes) => {
            let member = |Attribute { name, value }: &_| format!("{}:{}", json_string(&name.text), to_json(value));
            format!("{{{}}}", attributes.iter().map(member).collect::<Vec<_>>().join(","))
        }
    }
}

fn json_string(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(quoted, escape)
}
