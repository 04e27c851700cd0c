//! A hash of what a group runs, to compare with once its job is no longer stored.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::schema::{Shape, Spec};
use super::{Group, Job};

/// A hash of the fields of a job and one of its groups whose change replaces allocations. In-place edits keep it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkDigest(u64, u64);

impl Job {
    /// The digest of each group, in the job's order.
    pub fn work_digests(&self) -> impl Iterator<Item = (&Group, WorkDigest)> {
        let own = Self::SHAPE.fields().iter().filter(|field| !field.in_place && field.json != "TaskGroups");
        let own = own.map(|field| (field.json.to_owned(), without_in_place(self.field_json(field.json), field.shape)));
        let own = Value::Object(own.filter(|(_, value)| !value.is_null()).collect()).to_string();
        self.groups.iter().map(move |group| {
            let hash = crate::id::hash(&[&own, &without_in_place(json!(group), Group::SHAPE).to_string()]);
            (group, WorkDigest((hash >> 64) as u64, hash as u64))
        })
    }
}

fn without_in_place(value: Value, shape: Shape) -> Value {
    match (value, shape) {
        (Value::Object(mut object), Shape::Block(schema)) => {
            let fields = schema.fields.iter().filter(|field| !field.in_place);
            let kept = fields
                .filter_map(|field| Some((field.json, without_in_place(object.remove(field.json)?, field.shape))));
            kept.collect()
        }
        (Value::Object(object), Shape::Map(&item)) => {
            object.into_iter().map(|(key, value)| (key, without_in_place(value, item))).collect()
        }
        (Value::Array(items), Shape::List(&item)) => {
            items.into_iter().map(|value| without_in_place(value, item)).collect()
        }
        (value, _) => value,
    }
}
