//! Reads a block against its schema.

use drover_hcl::{Attribute, Block, Diagnostic, Name, Span};
use drover_model::job::FieldPath;
use drover_model::job::schema::{Field, Shape, Spec};
use drover_model::job::{Group, Job, Task};
use serde_json::{Map, Value as Json};

use super::{shorthand, value};
use crate::draft::{Draft, span_of};

pub(super) struct Reader<'a> {
    draft: &'a mut Draft,
}

/// A block in the making.
struct Target<'a> {
    shape: Shape,
    path: &'a FieldPath,
    kind: &'a str,
    run_time: bool,
    object: Map<String, Json>,
    /// Where each field that can be given only once was given.
    given: Vec<(&'static str, Span)>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(draft: &'a mut Draft) -> Self {
        Self { draft }
    }

    pub(super) fn block(&mut self, mut block: Block, shape: Shape, path: &FieldPath, run_time: bool) -> Json {
        self.draft.place(path, header(&block));
        let mut object = shorthand::expand(&mut block, path, self.draft);
        object.extend(self.label(&block, shape, path));
        let mut target = Target { shape, path, kind: &block.kind.text, run_time, object, given: Vec::new() };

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
        let (kind, field) = (&block.kind.text, shape.label());
        if let Some(extra) = block.labels.get(usize::from(field.is_some())) {
            let most = if field.is_some() { "one label" } else { "no label" };
            self.draft.note([Diagnostic::error(extra.span, format!("`{kind}` takes {most}"))]);
        }
        let field = field?;
        let attribute = block.body.attributes.iter().find(|attribute| attribute.name.text == field.name());
        let Some(label) = block.labels.first() else {
            if attribute.is_none() {
                let mistake = Diagnostic::error(block.kind.span, format!("`{kind}` needs a label"));
                self.draft.fail(&path.field(field.json), mistake.help(format!("write `{kind} \"name\" {{`")));
            }
            return None;
        };
        if let Some(attribute) = attribute.filter(|_| kind != "job") {
            let message = format!("the label of a `{kind}` is its `{}`", field.name());
            self.draft.note([Diagnostic::error(attribute.name.span, message).help("remove this line")]);
        }
        Some((field.json.to_owned(), label.text.clone().into()))
    }

    fn field(&mut self, name: &Name, target: &Target<'_>) -> Option<&'static Field> {
        let field = target.shape.fields().iter().find(|field| field.hcl.contains(&&*name.text));
        if field.is_none() {
            self.draft.fail(&target.path.field(&name.text), unknown(name, target));
        }
        field
    }

    fn attribute(&mut self, attribute: &Attribute, field: &Field, target: &mut Target<'_>) {
        let path = target.path.field(field.json);
        self.draft.place(&path, span_of(attribute));
        let json = value::read(attribute, field.shape, &path, target.run_time || field.run_time, self.draft);
        target.object.extend(json.map(|json| (field.json.to_owned(), json)));
    }

    fn as_blocks(&mut self, attribute: &Attribute, field: &Field, path: &FieldPath) -> Vec<Block> {
        let path = path.field(field.json);
        if attribute.value.value == drover_hcl::Value::Invalid {
            self.draft.mark_faulty(&path);
        }
        let blocks = attribute.to_blocks(usize::from(field.shape.label().is_some()));
        blocks.map_err(|mistake| self.draft.fail(&path, mistake)).unwrap_or_default()
    }

    fn nested(&mut self, block: Block, field: &'static Field, target: &mut Target<'_>) {
        let field = shorthand::route(&block, field, target.shape);
        let (path, run_time) = (target.path.field(field.json), target.run_time || field.run_time);
        let (kind, span) = (block.kind.text.clone(), header(&block));
        self.draft.place(&path, span);
        let slot = target.object.entry(field.json).or_insert(Json::Null);
        match field.shape {
            Shape::Block(_) => match target.given.iter().find(|(json, _)| *json == field.json) {
                Some((_, first)) => {
                    let mistake = Diagnostic::error(span, format!("`{}` can hold only one `{kind}`", target.kind));
                    self.draft.note([mistake.also(*first, "the first is here")]);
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
                    self.draft.note([Diagnostic::error(span, format!("there is already a `{kind}` named {label:?}"))]);
                }
                slot[&label] = self.block(block, shape, &path.field(&label), run_time);
            }
            Shape::Map(&shape) => value::read_entries(&block, shape, &path, run_time, slot, self.draft),
            _ => {
                let mistake = Diagnostic::error(span, format!("`{kind}` is a setting, not a block"));
                self.draft.fail(&path, mistake.help(format!("write `{kind} = ...`")));
            }
        }
    }
}

fn takes_blocks(shape: Shape) -> bool {
    shape.schema().is_some() || matches!(shape, Shape::Map(_))
}

/// A block's kind and labels.
pub(super) fn header(block: &Block) -> Span {
    let (kind, last) = (block.kind.span, block.labels.last().map(|label| label.span));
    last.filter(|last| last.file == kind.file && last.start >= kind.end).map_or(kind, |last| kind.to(last))
}

fn unknown(name: &Name, target: &Target<'_>) -> Diagnostic {
    let fields = target.shape.fields().iter().filter(|field| !field.label);
    let mut known: Vec<_> = fields.filter_map(|field| field.hcl.first().copied()).collect();
    known.extend(shorthand::names(target.kind));
    known.sort_unstable();
    let mistake = Diagnostic::error(name.span, format!("`{}` has no setting or block `{}`", target.kind, name.text));
    match homes(&name.text, target.shape, target.kind) {
        homes if homes.is_empty() => mistake.help(format!("it takes: {}", known.join(", "))).suggest(&name.text, known),
        homes => mistake.help(format!("it belongs in {}", homes.join(" or "))),
    }
}

/// The blocks nearby in which `name` would be right: the job, a group or a task, or else a block within this one.
fn homes(name: &str, here: Shape, kind: &str) -> Vec<String> {
    let takes = |shape: Shape| shape.fields().iter().any(|field| !field.label && field.hcl.contains(&name));
    let levels = [("job", Job::SHAPE), ("group", Group::SHAPE), ("task", Task::SHAPE)];
    if !levels.iter().any(|(level, _)| *level == kind) {
        return Vec::new();
    }
    let inner = here.fields().iter().filter(|field| !field.hcl.is_empty()).map(|field| (field.name(), field.shape));
    let among = |blocks: Vec<(&str, Shape)>| -> Vec<String> {
        blocks.into_iter().filter(|(_, shape)| takes(*shape)).map(|(block, _)| format!("`{block}`")).collect()
    };
    Some(among(levels.to_vec())).filter(|homes| !homes.is_empty()).unwrap_or_else(|| among(inner.collect()))
}
