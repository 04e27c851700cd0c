//! Compares two values by walking their schema.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Annotation, Change, DiffKind, FieldDiff, ObjectDiff, pairs};
use crate::job::Nanos;
use crate::job::schema::{Field, Shape};

/// Fields that a diff shows even when unchanged, so that a reader can tell which unlabelled block was edited.
const IDENTIFYING_FIELDS: [&str; 4] = ["Name", "PortLabel", "DestPath", "LTarget"];

/// The differences inside one block. A side that does not exist is `Null`.
pub(super) struct Changes {
    pub(super) fields: Vec<FieldDiff>,
    pub(super) objects: Vec<ObjectDiff>,
    pub(super) change: Change,
    /// What a difference here does to running allocations, unless the field is marked `in_place`.
    effect: Change,
}

impl Changes {
    /// Only a block that exists both before and after the edit has allocations to replace.
    pub(super) fn new(on_both_sides: bool) -> Self {
        Self::with_effect(if on_both_sides { Change::Replace } else { Change::InPlace })
    }

    fn with_effect(effect: Change) -> Self {
        Self { fields: Vec::new(), objects: Vec::new(), change: Change::None, effect }
    }

    pub(super) fn into_object(self, name: &str, in_old: bool, in_new: bool) -> ObjectDiff {
        let kind = DiffKind::of(in_old, in_new, self.change > Change::None);
        ObjectDiff { kind, name: name.to_owned(), fields: self.fields, objects: self.objects }
    }

    /// Compares the fields of a block, except its label.
    pub(super) fn block<'a>(&mut self, fields: impl IntoIterator<Item = &'a Field>, old: &Value, new: &Value) {
        for field in fields.into_iter().filter(|field| !field.label) {
            self.field(field, &old[field.json], &new[field.json]);
        }
    }

    pub(super) fn field(&mut self, field: &Field, old: &Value, new: &Value) {
        if old == new {
            return;
        }
        let effect = if field.in_place { Change::InPlace } else { self.effect };
        let name = field.json;
        match field.shape {
            Shape::Block(_) => self.nested_block(name, field.shape, old, new, effect),
            Shape::List(Shape::Block(_)) | Shape::Map(Shape::Block(_)) => {
                for (old, new) in pairs::of_blocks(field.shape, old, new, effect == Change::Replace) {
                    self.nested_block(&singular(name), field.shape, old, new, effect);
                }
            }
            Shape::List(_) => self.nested(name, old, new, effect, |inner| inner.list(name, old, new)),
            Shape::Map(Shape::Any) => self.nested(name, old, new, effect, |inner| inner.leaves("", old, new, effect)),
            Shape::Duration => self.leaf(name, duration(old), duration(new), effect),
            _ => self.leaves(name, old, new, effect),
        }
    }

    fn nested_block(&mut self, name: &str, shape: Shape, old: &Value, new: &Value, effect: Change) {
        self.nested(name, old, new, effect, |inner| {
            inner.block(shape.fields(), old, new);
            if let Some(label) = shape.label()
                && inner.change > Change::None
            {
                inner.fields.insert(0, field_diff(label.json, text(&old[label.json]), text(&new[label.json])));
            } else {
                let kept = IDENTIFYING_FIELDS.into_iter().filter(|key| !old[key].is_null() && old[key] == new[key]);
                inner.fields.splice(..0, kept.map(|key| field_diff(key, text(&old[key]), text(&new[key]))));
            }
            // Adding or removing a block is a change even if the block is empty.
            if old.is_null() != new.is_null() {
                inner.change = inner.change.max(effect);
            }
        });
    }

    fn nested(&mut self, name: &str, old: &Value, new: &Value, effect: Change, compare: impl FnOnce(&mut Self)) {
        let mut inner = Self::with_effect(effect);
        compare(&mut inner);
        if inner.change > Change::None {
            self.change = self.change.max(inner.change);
            self.objects.push(inner.into_object(name, !old.is_null(), !new.is_null()));
        }
    }

    /// Lists the members that were added or removed or, if there are none, the positions that changed.
    fn list(&mut self, name: &str, old: &Value, new: &Value) {
        let [before, after] = [old, new].map(|list| pairs::items(list).filter_map(text).collect::<BTreeSet<_>>());
        if before == after {
            return self.leaves(name, old, new, self.effect);
        }
        for member in before.symmetric_difference(&after) {
            self.leaf(name, before.get(member).cloned(), after.get(member).cloned(), self.effect);
        }
    }

    /// Compares whatever the two values hold, under names such as `args[0]` and `Env[PORT]`.
    fn leaves(&mut self, name: &str, old: &Value, new: &Value, effect: Change) {
        let [before, after] = [old, new].map(|value| {
            let mut leaves = BTreeMap::new();
            flatten(name, value, &mut leaves);
            leaves
        });
        for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            self.leaf(name, before.get(name).cloned(), after.get(name).cloned(), effect);
        }
    }

    fn leaf(&mut self, name: &str, old: Option<String>, new: Option<String>, effect: Change) {
        if old != new {
            let annotations = if effect == Change::Replace { vec![Annotation::Replace] } else { Vec::new() };
            self.fields.push(FieldDiff { annotations, ..field_diff(name, old, new) });
            self.change = self.change.max(effect);
        }
    }
}

fn field_diff(name: &str, old: Option<String>, new: Option<String>) -> FieldDiff {
    let kind = DiffKind::of(old.is_some(), new.is_some(), old != new);
    let old = old.unwrap_or_default();
    let new = new.unwrap_or_default();
    FieldDiff { kind, name: name.to_owned(), old, new, annotations: Vec::new() }
}

fn flatten(name: &str, value: &Value, leaves: &mut BTreeMap<String, String>) {
    let inner = |key: &dyn std::fmt::Display| if name.is_empty() { key.to_string() } else { format!("{name}[{key}]") };
    match value {
        // Stop flattening under a long name, which would otherwise be repeated for each value.
        _ if name.len() > crate::job::path::LONG_BYTES => {
            leaves.extend(text(value).map(|text| (name.to_owned(), text)))
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                flatten(&inner(&index), item, leaves);
            }
        }
        Value::Object(entries) => {
            for (key, entry) in entries {
                flatten(&inner(key), entry, leaves);
            }
        }
        _ => leaves.extend(text(value).map(|text| (name.to_owned(), text))),
    }
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        _ => Some(value.to_string()),
    }
}

fn duration(value: &Value) -> Option<String> {
    value.as_u64().map(|nanos| Nanos::from(nanos).to_string())
}

fn singular(plural: &str) -> String {
    plural.strip_suffix("ies").map_or_else(|| plural.trim_end_matches('s').to_owned(), |stem| format!("{stem}y"))
}
