//! Reads a block against its schema.

use drover_hcl::{Attribute, Block, Diagnostic, Name, Span};
use drover_model::job::FieldPath;
use drover_model::job::schema::{Field, Shape, Spec};
use drover_model::job::{Group, Job, Task};
use serde_json::{Map, Value as Json};

use super::{shorthand, value};
use crate::report::{Report, span_of};

pub(super) struct Reader<'a> {
    report: &'a mut Report,
}

/// A block whose fields are being read into JSON.
struct PartialBlock<'a> {
    shape: Shape,
    path: &'a FieldPath,
    kind: &'a str,
    run_time: bool,
    object: Map<String, Json>,
    /// Where each block that can appear only once has appeared.
    given: Vec<(&'static str, Span)>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(report: &'a mut Report) -> Self {
        Self { report }
    }

    pub(super) fn block(&mut self, mut block: Block, shape: Shape, path: &FieldPath, run_time: bool) -> Json {
        self.report.record_span(path, header(&block));
        let mut object = shorthand::expand(&mut block, path, self.report);
        object.extend(self.label(&block, shape, path));
        let mut target = PartialBlock { shape, path, kind: &block.kind.text, run_time, object, given: Vec::new() };

        for attribute in &block.body.attributes {
            match self.field(&attribute.name, &target) {
                Some(field) if takes_blocks(field.shape) => {
                    for block in self.as_blocks(attribute, field, path) {
                        self.nested(block, field, &mut target);
                    }
                }
                Some(field) => self.attribute(attribute, field, &mut target),
                None => {}
            }
        }
        for block in block.body.blocks {
            if let Some(field) = self.field(&block.kind, &target) {
                self.nested(block, field, &mut target);
            }
        }
        shorthand::complete(target.kind, &mut target.object);
        target.object.into()
    }

    /// The field that the block's label fills, unless an attribute of that name does.
    fn label(&mut self, block: &Block, shape: Shape, path: &FieldPath) -> Option<(String, Json)> {
        let kind = &block.kind.text;
        let field = shape.label();
        if let Some(extra) = block.labels.get(usize::from(field.is_some())) {
            let most = if field.is_some() { "one label" } else { "no label" };
            self.report.extend([Diagnostic::error(extra.span, format!("`{kind}` takes {most}"))]);
        }
        let field = field?;
        let attribute = block.body.attributes.iter().find(|attribute| attribute.name.text == field.name());
        let Some(label) = block.labels.first() else {
            if attribute.is_none() {
                let error = Diagnostic::error(block.kind.span, format!("`{kind}` needs a label"));
                self.report.fail(&path.field(field.json), error.help(format!("write `{kind} \"name\" {{`")));
            }
            return None;
        };
        if let Some(attribute) = attribute.filter(|_| kind != "job") {
            let message = format!("the label of a `{kind}` is its `{}`", field.name());
            self.report.extend([Diagnostic::error(attribute.name.span, message).help("remove this line")]);
        }
        Some((field.json.to_owned(), label.text.clone().into()))
    }

    fn field(&mut self, name: &Name, target: &PartialBlock<'_>) -> Option<&'static Field> {
        let field = target.shape.fields().iter().find(|field| field.hcl.contains(&&*name.text));
        if field.is_none() {
            self.report.fail(&target.path.field(&name.text), unknown(name, target));
        }
        field
    }

    fn attribute(&mut self, attribute: &Attribute, field: &Field, target: &mut PartialBlock<'_>) {
        let path = target.path.field(field.json);
        self.report.record_span(&path, span_of(attribute));
        let json = value::read(attribute, field.shape, &path, target.run_time || field.run_time, self.report);
        target.object.extend(json.map(|json| (field.json.to_owned(), json)));
    }

    fn as_blocks(&mut self, attribute: &Attribute, field: &Field, path: &FieldPath) -> Vec<Block> {
        let path = path.field(field.json);
        if attribute.value.value == drover_hcl::Value::Invalid {
            self.report.mark_faulty(&path);
        }
        let blocks = attribute.to_blocks(usize::from(field.shape.label().is_some()));
        blocks.unwrap_or_else(|error| {
            self.report.fail(&path, error);
            Vec::new()
        })
    }

    fn nested(&mut self, block: Block, field: &'static Field, target: &mut PartialBlock<'_>) {
        let field = shorthand::route(&block, field, target.shape);
        let path = target.path.field(field.json);
        let run_time = target.run_time || field.run_time;
        let kind = block.kind.text.clone();
        let span = header(&block);
        self.report.record_span(&path, span);
        let slot = target.object.entry(field.json).or_insert(Json::Null);
        match field.shape {
            Shape::Block(_) => match target.given.iter().find(|(json, _)| *json == field.json) {
                Some((_, first)) => {
                    let error = Diagnostic::error(span, format!("`{}` can hold only one `{kind}`", target.kind));
                    self.report.extend([error.also(*first, "the first is here")]);
                }
                None => {
                    target.given.push((field.json, span));
                    *slot = self.block(block, field.shape, &path, run_time);
                }
            },
            Shape::List(&shape @ Shape::Block(_)) => {
                let position = slot.as_array().map_or(0, Vec::len);
                value::push(slot, self.block(block, shape, &path.index(position), run_time));
            }
            Shape::Map(&shape @ Shape::Block(_)) => {
                let label = block.labels.first().map_or(String::new(), |label| label.text.clone());
                if slot.get(&label).is_some() {
                    self.report
                        .extend([Diagnostic::error(span, format!("there is already a `{kind}` named {label:?}"))]);
                }
                slot[&label] = self.block(block, shape, &path.field(&label), run_time);
            }
            Shape::Map(&shape) => value::read_entries(&block, shape, &path, run_time, slot, self.report),
            _ => {
                let error = Diagnostic::error(span, format!("`{kind}` is a setting, not a block"));
                self.report.fail(&path, error.help(format!("write `{kind} = ...`")));
            }
        }
    }
}

fn takes_blocks(shape: Shape) -> bool {
    shape.schema().is_some() || matches!(shape, Shape::Map(_))
}

/// The span of a block's kind and labels.
pub(super) fn header(block: &Block) -> Span {
    let kind = block.kind.span;
    let last = block.labels.last().map(|label| label.span);
    last.filter(|last| last.file == kind.file && last.start >= kind.end).map_or(kind, |last| kind.to(last))
}

fn unknown(name: &Name, target: &PartialBlock<'_>) -> Diagnostic {
    let fields = target.shape.fields().iter().filter(|field| !field.label);
    let mut known: Vec<_> = fields.filter_map(|field| field.hcl.first().copied()).collect();
    known.extend(shorthand::names(target.kind));
    known.sort_unstable();
    let error = Diagnostic::error(name.span, format!("`{}` has no setting or block `{}`", target.kind, name.text));
    let others = blocks_that_take(&name.text, target.shape, target.kind);
    if others.is_empty() {
        error.help(format!("it takes: {}", known.join(", "))).suggest(&name.text, known)
    } else {
        error.help(format!("it belongs in {}", others.join(" or ")))
    }
}

/// The nearby blocks that have a setting `name`: the job, a group or a task, or else a block within this one.
fn blocks_that_take(name: &str, here: Shape, kind: &str) -> Vec<String> {
    let takes = |shape: Shape| shape.fields().iter().any(|field| !field.label && field.hcl.contains(&name));
    let levels = [("job", Job::SHAPE), ("group", Group::SHAPE), ("task", Task::SHAPE)];
    if !levels.iter().any(|(level, _)| *level == kind) {
        return Vec::new();
    }
    let inner = here.fields().iter().filter(|field| !field.hcl.is_empty()).map(|field| (field.name(), field.shape));
    let among = |blocks: Vec<(&str, Shape)>| -> Vec<String> {
        blocks.into_iter().filter(|(_, shape)| takes(*shape)).map(|(block, _)| format!("`{block}`")).collect()
    };
    let found = among(levels.to_vec());
    if found.is_empty() { among(inner.collect()) } else { found }
}
