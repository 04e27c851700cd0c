//! Reads the values of attributes, and the blocks whose keys are the user's own: `env`, `meta` and `config`.

use drover_hcl::{Attribute, Block, Body, Diagnostic, Node, Text, Value};
use drover_model::job::FieldPath;
use drover_model::job::schema::Shape;
use serde_json::{Value as Json, json};

use super::block::header;
use crate::report::{Report, span_of};

/// How a field's texts are written in JSON: the escape `$${` is kept only where the node will unescape it.
fn spelling(run_time: bool) -> fn(&Text) -> String {
    if run_time { Text::for_run_time } else { Text::plain }
}

/// An attribute's value after HCL's type conversions. The model checks later whether it fits its shape.
pub(super) fn read(
    attribute: &Attribute,
    shape: Shape,
    path: &FieldPath,
    run_time: bool,
    report: &mut Report,
) -> Option<Json> {
    let node = &attribute.value;
    report.record_value_spans(path, node, span_of(attribute));
    if let (Shape::Duration, Value::Number(number)) = (shape, &node.value)
        && number.as_i128() != Some(0)
    {
        let warning = Diagnostic::warning(span_of(attribute), "a duration without a unit is in nanoseconds");
        report.extend([warning.help(format!("for seconds, write \"{number}s\""))]);
    }
    (!node.is_absent()).then(|| convert(node, shape, spelling(run_time)))
}

fn convert(node: &Node, shape: Shape, spell: fn(&Text) -> String) -> Json {
    let converted = match (shape, &node.value) {
        (Shape::Text, _) => node.text().ok().map(|text| spell(&text).into()),
        (Shape::Bool, _) => node.boolean().ok().map(Json::from),
        (Shape::List(&shape), Value::List(items)) => {
            Some(items.iter().map(|item| convert(item, shape, spell)).collect())
        }
        // Nomad writes `key = { ... }` among a driver's settings as it does the block `key { ... }`.
        (Shape::Any, Value::Object(_)) => Some(json!([node.to_json(spell)])),
        _ => None,
    };
    converted.unwrap_or_else(|| node.to_json(spell))
}

/// Adds what `block` holds to the map in `slot`, which earlier blocks of its kind may have started.
pub(super) fn read_entries(
    block: &Block,
    shape: Shape,
    path: &FieldPath,
    run_time: bool,
    slot: &mut Json,
    report: &mut Report,
) {
    let kind = &block.kind.text;
    report.extend(block.labels.first().map(|label| Diagnostic::error(label.span, format!("`{kind}` takes no label"))));
    if !matches!(shape, Shape::Any) {
        report.extend(block.body.blocks.iter().map(|inner| {
            Diagnostic::error(header(inner), format!("`{kind}` cannot hold a block")).help("write `name = \"value\"`")
        }));
    }
    read_body(&block.body, shape, path, run_time, slot, report);
}

fn read_body(body: &Body, shape: Shape, path: &FieldPath, run_time: bool, slot: &mut Json, report: &mut Report) {
    let set_twice = |key: &str, span| Diagnostic::error(span, format!("`{key}` is set twice"));
    // Look only for keys from earlier blocks: the parser has reported those that one body repeats.
    let repeated = body.attributes.iter().filter(|attribute| slot.get(&attribute.name.text).is_some());
    report.extend(repeated.map(|attribute| set_twice(&attribute.name.text, attribute.name.span)));
    if slot.is_null() {
        *slot = json!({});
    }
    for attribute in &body.attributes {
        if let Some(json) = read(attribute, shape, &path.field(&attribute.name.text), run_time, report) {
            slot[&attribute.name.text] = json;
        }
    }
    for block in body.blocks.iter().filter(|_| matches!(shape, Shape::Any)) {
        let key = &block.kind.text;
        let mut inner = Json::Null;
        report.record_span(&path.field(key), header(block));
        let position = slot[key].as_array().map_or(0, Vec::len);
        read_body(&block.body, shape, &path.field(key).index(position), run_time, &mut inner, report);
        match &mut slot[key] {
            blocks @ (Json::Null | Json::Array(_)) => {
                push(blocks, block.labels.iter().rfold(inner, |inner, label| json!({ &label.text: [inner] })));
            }
            _ => report.extend([set_twice(key, block.kind.span)]),
        }
    }
}

/// Appends to the list in `slot`, which starts as `Null`.
pub(super) fn push(slot: &mut Json, item: Json) {
    match slot {
        Json::Array(items) => items.push(item),
        _ => *slot = Json::Array(vec![item]),
    }
}
