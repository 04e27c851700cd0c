//! The JSON Schema of a `#[spec]` type, read off its [`Shape`]. The API's OpenAPI description includes these.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value};

use super::schema::{self, Shape};

/// Implements `JsonSchema` for a `#[spec]` type, as a reference to its block's definition or as its words.
macro_rules! impl_json_schema {
    ($name:ident) => {
        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $crate::job::json_schema::of_shape(<Self as $crate::job::schema::Spec>::SHAPE, generator)
            }
        }
    };
}
pub(crate) use impl_json_schema;

pub(crate) fn of_shape(shape: Shape, generator: &mut SchemaGenerator) -> Schema {
    match shape {
        Shape::Any => json_schema!({}),
        Shape::Text => json_schema!({ "type": "string" }),
        Shape::Bool => json_schema!({ "type": "boolean" }),
        Shape::Integer { min, max } => {
            json_schema!({ "type": "integer", "format": "int64", "minimum": min, "maximum": max })
        }
        Shape::Duration => json_schema!({ "type": "integer", "format": "int64", "description": "In nanoseconds." }),
        Shape::Choice(words) => json_schema!({ "type": "string", "enum": words }),
        Shape::List(&item) => json_schema!({ "type": "array", "items": of_shape(item, generator) }),
        Shape::Map(&entry) => json_schema!({ "type": "object", "additionalProperties": of_shape(entry, generator) }),
        Shape::Block(block) => reference_to(block, generator),
    }
}

/// Defines the block as `NAMESpec`, unless that is done already.
fn reference_to(block: &schema::Schema, generator: &mut SchemaGenerator) -> Schema {
    let name = format!("{}Spec", block.name);
    if !generator.definitions().contains_key(&name) {
        let mut properties = Map::new();
        for field in block.fields {
            // In a job, null is the same as absent.
            let nullable = json_schema!({ "anyOf": [of_shape(field.shape, generator), { "type": "null" }] });
            properties.insert(field.json.to_owned(), Value::from(nullable));
        }
        let definition = json_schema!({ "type": "object", "properties": properties });
        generator.definitions_mut().insert(name.clone(), definition.into());
    }
    Schema::new_ref(format!("#{}/{name}", generator.settings().definitions_path))
}
