//! Job files in the API's JSON. The model decodes them; this finds the line of each part.

use drover_hcl::{Attribute, Diagnostic, ForeignFormat, Node, Parsed, Text, Value};
use drover_model::Job;
use drover_model::job::FieldPath;
use drover_model::job::schema::{Shape, Spec};
use serde_json::Value as Json;

use crate::Options;
use crate::report::{Report, span_of};

pub(crate) fn is_wrapper(key: &str) -> bool {
    key.eq_ignore_ascii_case("Job")
}

pub(crate) fn read(parsed: Parsed, file_name: &str, options: &Options<'_>, report: &mut Report) -> Option<Json> {
    report.extend(parsed.diagnostics);
    let foreign =
        ForeignFormat::of_keys(|key| parsed.body.attributes.iter().any(|attribute| attribute.name.text == key));
    report.extend(foreign.map(|foreign| foreign.error(file_name)));
    if report.has_errors() {
        return None;
    }
    if !options.vars.is_empty() || !options.var_files.is_empty() {
        report.extend([Diagnostic::general("a job in JSON has no variables").help("leave out `-var` and `-var-file`")]);
    }
    let root = FieldPath::root();
    let mut attributes = &parsed.body.attributes[..];
    let mut span = parsed.body.span;
    if let Some(wrapper) = attributes.iter().find(|attribute| is_wrapper(&attribute.name.text)) {
        report.extend(attributes.iter().filter(|other| other.name != wrapper.name).filter_map(check_wrapper_key));
        attributes = wrapper.value.object().map_err(|error| report.fail(&root, error)).ok()?;
        span = wrapper.name.span;
    }
    report.record_span(&root, span);
    record_fields(attributes, Job::SHAPE, &root, report);
    Some(
        attributes
            .iter()
            .map(|attribute| (attribute.name.text.clone(), attribute.value.to_json(Text::for_run_time)))
            .collect(),
    )
}

/// Refuses a key beside `Job` that is set. A saved request may hold `EnforceIndex`, which a command takes as a flag.
fn check_wrapper_key(attribute: &Attribute) -> Option<Diagnostic> {
    let value = attribute.value.to_json(Text::for_run_time);
    let is_unset = value.is_null() || value == false || value == 0 || value == "";
    let message = format!("`{}` is outside the job, where a file can set nothing", attribute.name.text);
    (!is_unset).then(|| Diagnostic::error(attribute.name.span, message).help("remove it, or move it into `Job`"))
}

fn record_fields(attributes: &[Attribute], shape: Shape, path: &FieldPath, report: &mut Report) {
    for attribute in attributes {
        let name = &attribute.name.text;
        let span = span_of(attribute);
        let Some(field) = shape.fields().iter().find(|field| field.json.eq_ignore_ascii_case(name)) else {
            report.record_value_spans(&path.field(name), &attribute.value, attribute.name.span);
            continue;
        };
        if attribute.value.is_absent() {
            continue;
        }
        let path = path.field(field.json);
        report.record_span(&path, span);
        match field.shape.schema() {
            Some(_) => record_blocks(&attribute.value, field.shape, &path, report),
            None => report.record_value_spans(&path, &attribute.value, span),
        }
    }
}

fn record_blocks(node: &Node, shape: Shape, path: &FieldPath, report: &mut Report) {
    let mut record_one = |path: FieldPath, node: &Node, shape| {
        report.record_span(&path, node.span);
        record_blocks(node, shape, &path, report);
    };
    match (shape, &node.value) {
        (Shape::List(&shape), Value::List(items)) => {
            for (index, item) in items.iter().enumerate() {
                record_one(path.index(index), item, shape);
            }
        }
        (Shape::Map(&shape), Value::Object(entries)) => {
            for entry in entries.iter() {
                record_one(path.field(&entry.name.text), &entry.value, shape);
            }
        }
        (Shape::Block(_), Value::Object(attributes)) => record_fields(attributes, shape, path, report),
        _ => {}
    }
}
