//! Forms as JSON Schema.

use std::collections::BTreeMap;

use drover_model::job::schema::Shape;
use serde_json::{Map, Value, json};

use crate::form::{Form, Member, Presence};

/// The objects met so far, by name, each with the names of its members.
#[derive(Default)]
pub(super) struct Schemas(BTreeMap<String, (Vec<&'static str>, Value)>);

impl Schemas {
    pub(super) fn finish(self) -> Value {
        self.0.into_iter().map(|(name, (_, schema))| (name, schema)).collect()
    }

    pub(super) fn of(&mut self, form: &Form) -> Value {
        match form {
            Form::Any => json!({}),
            Form::Plain(kind, None) => json!({ "type": kind }),
            Form::Plain(kind, Some(format)) => json!({ "type": kind, "format": format }),
            Form::Nullable(inner) => json!({ "anyOf": [self.of(inner), { "type": "null" }] }),
            Form::List(item) => json!({ "type": "array", "items": self.of(item) }),
            Form::Map(entry) => json!({ "type": "object", "additionalProperties": self.of(entry) }),
            Form::Object(name, members) => self.object(name, &members()),
            Form::Spec(shape) => self.of_shape(*shape),
        }
    }

    fn of_shape(&mut self, shape: Shape) -> Value {
        match shape {
            Shape::Any => json!({}),
            Shape::Text => json!({ "type": "string" }),
            Shape::Bool => json!({ "type": "boolean" }),
            Shape::Integer { min, max } => {
                json!({ "type": "integer", "format": "int64", "minimum": min, "maximum": max })
            }
            Shape::Duration => json!({ "type": "integer", "format": "int64", "description": "In nanoseconds." }),
            Shape::Choice(words) => json!({ "type": "string", "enum": words }),
            Shape::List(&item) => self.of(&Form::List(Form::Spec(item).into())),
            Shape::Map(&entry) => self.of(&Form::Map(Form::Spec(entry).into())),
            Shape::Block(schema) => {
                // In a job, null is the same as absent.
                let members = schema.fields.iter().map(|field| Member {
                    name: field.json,
                    presence: Presence::Sometimes,
                    form: Form::Nullable(Form::Spec(field.shape).into()),
                });
                self.object(&format!("{}Spec", schema.name), &members.collect::<Vec<_>>())
            }
        }
    }

    /// A reference to its schema. Where two objects have one name, the later gets a number.
    fn object(&mut self, name: &str, members: &[Member]) -> Value {
        let names: Vec<_> = members.iter().map(|member| member.name).collect();
        let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}{number}")));
        let name =
            candidates.find(|name| self.0.get(name).is_none_or(|(known, _)| *known == names)).unwrap_or_default();
        if !self.0.contains_key(&name) {
            // Entered before its members are, which may refer to it.
            self.0.insert(name.clone(), (names.clone(), Value::Null));
            let schema = self.members(members);
            self.0.insert(name.clone(), (names, schema));
        }
        json!({ "$ref": format!("#/components/schemas/{name}") })
    }

    fn members(&mut self, members: &[Member]) -> Value {
        let (mut properties, mut required, mut parts) = (Map::new(), Vec::<&str>::new(), Vec::new());
        for Member { name, presence, form } in members {
            match (presence, form) {
                // Left out, and not written as null.
                (Presence::Flattened, Form::Nullable(_)) => {}
                (Presence::Flattened, _) => parts.push(self.of(form)),
                (Presence::Always | Presence::Sometimes, _) => {
                    required.extend((*presence == Presence::Always).then_some(*name));
                    properties.insert(name.to_string(), self.of(form));
                }
            }
        }
        let mut schema = json!({ "type": "object", "properties": properties, "required": required });
        if !parts.is_empty() {
            schema["allOf"] = parts.into();
        }
        schema
    }
}
