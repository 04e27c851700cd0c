//! Job files in the API's JSON. The model decodes them; this finds the line of each part.

use drover_hcl::{Attribute, Diagnostic, Foreign, Node, Parsed, Text, Value};
use drover_model::Job;
use drover_model::job::FieldPath;
use drover_model::job::schema::{Shape, Spec};
use serde_json::Value as Json;

use crate::Options;
use crate::draft::{Draft, span_of};

pub(crate) fn is_wrapper(key: &str) -> bool {
    key.eq_ignore_ascii_case("Job")
}

pub(crate) fn read(parsed: Parsed, file_name: &str, options: &Options<'_>, draft: &mut Draft) -> Option<Json> {
    draft.note(parsed.diagnostics);
    let foreign = Foreign::of_keys(|key| parsed.body.attributes.iter().any(|attribute| attribute.name.text == key));
    draft.note(foreign.map(|foreign| foreign.mistake(file_name)));
    if draft.has_errors() {
        return None;
    }
    if !options.vars.is_empty() || !options.var_files.is_empty() {
        draft.note([Diagnostic::general("a job in JSON has no variables").help("leave out `-var` and `-var-file`")]);
    }
    let root = FieldPath::root();
    let (mut attributes, mut span) = (&parsed.body.attributes[..], parsed.body.span);
    if let Some(wrapper) = attributes.iter().find(|attribute| is_wrapper(&attribute.name.text)) {
        draft.note(attributes.iter().filter(|other| other.name != wrapper.name).filter_map(beside_the_job));
        attributes = wrapper.value.object().map_err(|mistake| draft.fail(&root, mistake)).ok()?;
        span = wrapper.name.span;
    }
    draft.place(&root, span);
    place_fields(attributes, Job::SHAPE, &root, draft);
    Some(attributes.iter().map(|it| (it.name.text.clone(), it.value.to_json(Text::for_run_time))).collect())
}

/// A saved request may hold settings such as `EnforceIndex`, which a command takes from its flags instead.
fn beside_the_job(attribute: &Attribute) -> Option<Diagnostic> {
    let value = attribute.value.to_json(Text::for_run_time);
    let is_unset = value.is_null() || value == false || value == 0 || value == "";
    let message = format!("`{}` is outside the job, where a file can set nothing", attribute.name.text);
    (!is_unset).then(|| Diagnostic::error(attribute.name.span, message).help("remove it, or move it into `Job`"))
}

fn place_fields(attributes: &[Attribute], shape: Shape, path: &FieldPath, draft: &mut Draft) {
    for attribute in attributes {
        let (name, span) = (&attribute.name.text, span_of(attribute));
        let Some(field) = shape.fields().iter().find(|field| field.json.eq_ignore_ascii_case(name)) else {
            draft.place_value(&path.field(name), &attribute.value, attribute.name.span);
            continue;
        };
        if attribute.value.is_absent() {
            continue;
        }
        let path = path.field(field.json);
        draft.place(&path, span);
        match field.shape.schema() {
            Some(_) => place_blocks(&attribute.value, field.shape, &path, draft),
            None => draft.place_value(&path, &attribute.value, span),
        }
    }
}

fn place_blocks(node: &Node, shape: Shape, path: &FieldPath, draft: &mut Draft) {
    let mut place_one = |path: FieldPath, node: &Node, shape| {
        draft.place(&path, node.span);
        place_blocks(node, shape, &path, draft);
    };
    match (shape, &node.value) {
        (Shape::List(&shape), Value::List(items)) => {
            items.iter().enumerate().for_each(|(index, item)| place_one(path.index(index), item, shape));
        }
        (Shape::Map(&shape), Value::Object(entries)) => {
            entries.iter().for_each(|entry| place_one(path.field(&entry.name.text), &entry.value, shape));
        }
        (Shape::Block(_), Value::Object(attributes)) => place_fields(attributes, shape, path, draft),
        _ => {}
    }
}
