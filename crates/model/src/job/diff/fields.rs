//! Compares two values by walking their schema.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Annotation, Change, DiffKind, FieldDiff, ObjectDiff, pairs};
use crate::job::Nanos;
use crate::job::schema::{Field, Shape};

/// What tells an edited block without a label from its siblings.
const LANDMARKS: [&str; 4] = ["Name", "PortLabel", "DestPath", "LTarget"];

/// The differences inside one block. A side that does not exist is `Null`.
pub(super) struct Changes {
    pub(super) fields: Vec<FieldDiff>,
    pub(super) objects: Vec<ObjectDiff>,
    pub(super) change: Change,
    /// What a difference here means, unless its own field says that it applies in place.
    cost: Change,
}

impl Changes {
    /// Only what exists before and after has copies to replace.
    pub(super) fn new(on_both_sides: bool) -> Self {
        Self::costing(if on_both_sides { Change::Replace } else { Change::InPlace })
    }

    fn costing(cost: Change) -> Self {
        Self { fields: Vec::new(), objects: Vec::new(), change: Change::None, cost }
    }

    pub(super) fn into_object(self, name: &str, in_old: bool, in_new: bool) -> ObjectDiff {
        let kind = DiffKind::of(in_old, in_new, self.change > Change::None);
        ObjectDiff { kind, name: name.to_owned(), fields: self.fields, objects: self.objects }
    }

    /// Compares the fields of a block that is already known by its label.
    pub(super) fn block<'a>(&mut self, fields: impl IntoIterator<Item = &'a Field>, old: &Value, new: &Value) {
        for field in fields.into_iter().filter(|field| !field.label) {
            self.field(field, &old[field.json], &new[field.json]);
        }
    }

    pub(super) fn field(&mut self, field: &Field, old: &Value, new: &Value) {
        if old == new {
            return;
        }
        let cost = if field.in_place { Change::InPlace } else { self.cost };
        let name = field.json;
        match field.shape {
            Shape::Block(_) => self.nested_block(name, field.shape, old, new, cost),
            Shape::List(Shape::Block(_)) | Shape::Map(Shape::Block(_)) => {
                for (old, new) in pairs::of_blocks(field.shape, old, new, cost == Change::Replace) {
                    self.nested_block(&singular(name), field.shape, old, new, cost);
                }
            }
            Shape::List(_) => self.nested(name, old, new, cost, |inner| inner.list(name, old, new)),
            Shape::Map(Shape::Any) => self.nested(name, old, new, cost, |inner| inner.leaves("", old, new, cost)),
            Shape::Duration => self.leaf(name, duration(old), duration(new), cost),
            _ => self.leaves(name, old, new, cost),
        }
    }

    fn nested_block(&mut self, name: &str, shape: Shape, old: &Value, new: &Value, cost: Change) {
        self.nested(name, old, new, cost, |inner| {
            inner.block(shape.fields(), old, new);
            if let Some(label) = shape.label()
                && inner.change > Change::None
            {
                inner.fields.insert(0, field_diff(label.json, text(&old[label.json]), text(&new[label.json])));
            } else {
                let kept = LANDMARKS.into_iter().filter(|key| !old[key].is_null() && old[key] == new[key]);
                inner.fields.splice(..0, kept.map(|key| field_diff(key, text(&old[key]), text(&new[key]))));
            }
            // A block with nothing in it still means something by being there.
            if old.is_null() != new.is_null() {
                inner.change = inner.change.max(cost);
            }
        });
    }

    fn nested(&mut self, name: &str, old: &Value, new: &Value, cost: Change, compare: impl FnOnce(&mut Self)) {
        let mut inner = Self::costing(cost);
        compare(&mut inner);
        if inner.change > Change::None {
            self.change = self.change.max(inner.change);
            self.objects.push(inner.into_object(name, !old.is_null(), !new.is_null()));
        }
    }

    /// Shows which members came and went or, if none did, which moved.
    fn list(&mut self, name: &str, old: &Value, new: &Value) {
        let [before, after] = [old, new].map(|list| pairs::items(list).filter_map(text).collect::<BTreeSet<_>>());
        if before == after {
            return self.leaves(name, old, new, self.cost);
        }
        for member in before.symmetric_difference(&after) {
            self.leaf(name, before.get(member).cloned(), after.get(member).cloned(), self.cost);
        }
    }

    /// Compares whatever the two values hold, under names such as `args[0]` and `Env[PORT]`.
    fn leaves(&mut self, name: &str, old: &Value, new: &Value, cost: Change) {
        let [before, after] = [old, new].map(|value| {
            let mut leaves = BTreeMap::new();
            flatten(name, value, &mut leaves);
            leaves
        });
        for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            self.leaf(name, before.get(name).cloned(), after.get(name).cloned(), cost);
        }
    }

    fn leaf(&mut self, name: &str, old: Option<String>, new: Option<String>, cost: Change) {
        if old != new {
            let annotations = if cost == Change::Replace { vec![Annotation::Replace] } else { Vec::new() };
            self.fields.push(FieldDiff { annotations, ..field_diff(name, old, new) });
            self.change = self.change.max(cost);
        }
    }
}

fn field_diff(name: &str, old: Option<String>, new: Option<String>) -> FieldDiff {
    let kind = DiffKind::of(old.is_some(), new.is_some(), old != new);
    let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
    FieldDiff { kind, name: name.to_owned(), old, new, annotations: Vec::new() }
}

fn flatten(name: &str, value: &Value, leaves: &mut BTreeMap<String, String>) {
    let inner = |key: &dyn std::fmt::Display| if name.is_empty() { key.to_string() } else { format!("{name}[{key}]") };
    match value {
        // A long name is not repeated for each value under it.
        _ if name.len() > crate::job::path::LONG_BYTES => {
            leaves.extend(text(value).map(|text| (name.to_owned(), text)))
        }
        Value::Array(items) => items.iter().enumerate().for_each(|(index, item)| flatten(&inner(&index), item, leaves)),
        Value::Object(entries) => entries.iter().for_each(|(key, entry)| flatten(&inner(key), entry, leaves)),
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
