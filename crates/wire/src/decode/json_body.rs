//! Reads a JSON body into a wire type as Nomad would, except that no field is ever ignored in silence.
//!
//! Keys match in any letter case, `null` is the same as absent, and a field that the type does not have is refused by
//! name if it asks for something.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};
use serde_json::{Map, Value};

use super::unique_keys::UniqueKeys;
use super::{DecodeError, Result};

/// Nomad's clients fill these in on any object that they send, or send back. They ask for nothing.
const BOOKKEEPING: [&str; 7] = ["CreateIndex", "ModifyIndex", "CreateTime", "Hash", "SecretID", "Region", "Namespace"];

/// What to do about a field of the outermost object that its type does not have.
#[derive(Clone, Copy, PartialEq)]
pub enum UnknownFields {
    Refuse,
    Ignore,
}

/// An empty body is an empty object.
pub fn decode<T: DeserializeOwned>(body: &[u8], unknown_fields: UnknownFields) -> Result<T> {
    let value = Value::Object(parse_object(body)?);
    T::deserialize(Field { name: "", value, unknown_fields })
}

fn parse_object(body: &[u8]) -> Result<Map<String, Value>> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if body.trim_ascii().is_empty() {
        return Ok(Map::new());
    }
    let object: Option<Map<_, _>> =
        serde_json::from_slice(body).map_err(|error| DecodeError::NotAnObject { cause: error.to_string() })?;
    serde_json::from_slice::<UniqueKeys>(body).map_err(<DecodeError as de::Error>::custom)?;
    Ok(object.unwrap_or_default())
}

/// A value, and the name of the innermost field that holds it.
struct Field {
    name: &'static str,
    value: Value,
    unknown_fields: UnknownFields,
}

impl Field {
    fn nested(name: &'static str, value: Value) -> Self {
        Self { name, value, unknown_fields: UnknownFields::Refuse }
    }

    /// Leaves the value to serde_json, and names the field in any error.
    fn delegate<T>(self, decode: impl FnOnce(Value) -> serde_json::Result<T>) -> Result<T> {
        decode(self.value).map_err(|error| DecodeError::InvalidField { name: self.name, cause: error.to_string() })
    }
}

impl IntoDeserializer<'_, DecodeError> for Field {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Field {
    type Error = DecodeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.delegate(|value| value.deserialize_any(visitor))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.delegate(|value| value.deserialize_enum(name, words, visitor))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Value::Array(items) = self.value else { return self.deserialize_any(visitor) };
        visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(|item| Self::nested(self.name, item))))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let unknown_fields = self.unknown_fields;
        let mut object = match self.value {
            Value::Object(object) => object,
            _ => self.delegate(Map::deserialize)?,
        };
        let known = fields.iter().filter_map(|&name| {
            let key = object.keys().find(|key| key.eq_ignore_ascii_case(name))?.clone();
            let value = object.remove(&key).filter(|value| !value.is_null())?;
            Some((name, Self::nested(name, value)))
        });
        let decoded = visitor.visit_map(MapDeserializer::new(known))?;
        match object.iter().find(|(key, value)| !is_blank(value) && !is_bookkeeping(key)) {
            Some((key, _)) if unknown_fields == UnknownFields::Refuse => {
                Err(DecodeError::UnsupportedField(key.clone()))
            }
            _ => Ok(decoded),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct
        map identifier ignored_any
    }
}

fn is_bookkeeping(key: &str) -> bool {
    BOOKKEEPING.iter().any(|name| name.eq_ignore_ascii_case(key))
}

/// Whether `value` is what Go writes for a field that was never set.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_u64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::acl::{NamespaceRequest, RoleRequest, TokenRequest};
    use crate::variable::VariableRequest;

    fn name_in(body: &str) -> Result<String> {
        decode(body.as_bytes(), UnknownFields::Refuse).map(|request: TokenRequest| request.name)
    }

    fn refusal<T: DeserializeOwned + std::fmt::Debug>(body: &str) -> String {
        decode::<T>(body.as_bytes(), UnknownFields::Refuse).unwrap_err().to_string()
    }

    #[test]
    fn nested_objects_are_read_in_the_same_way() {
        let body = br#"{"policies": [{"NAME": "readers", "Hash": "x"}]}"#;
        assert_eq!(decode::<RoleRequest>(body, UnknownFields::Refuse).unwrap().policies[0].name, "readers");
        assert_eq!(refusal::<RoleRequest>(r#"{"Policies": [{"Name": null}]}"#), "the body needs the field `Name`");
        assert!(refusal::<NamespaceRequest>(r#"{"Capabilities": {"Other": 1}}"#).contains("field \"Other\""));
    }

    #[test]
    fn a_refusal_never_quotes_a_variables_items() {
        assert!(!refusal::<VariableRequest>(r#"{"Items": {"pin": 1234}}"#).contains("1234"));
    }

    #[test]
    fn a_body_is_read_as_clients_really_send_it() {
        for body in
            [r#"{"name":"oak"}"#, "\u{feff}{\"Name\":\"oak\"}\r\n", r#"{"Name":"oak","Quota":"","ModifyIndex":4}"#]
        {
            assert_eq!(name_in(body).unwrap(), "oak");
        }
        for body in ["", "null\n", r#"{"Name":null}"#] {
            assert_eq!(name_in(body).unwrap(), "");
        }
    }

    #[test]
    fn a_key_that_is_given_twice_is_refused_at_any_depth() {
        for body in [r#"{"Name":"oak","Name":"elm"}"#, r#"{"Job":{"Groups":[{"Name":1.5,"Name":null}]}}"#] {
            assert!(name_in(body).unwrap_err().to_string().starts_with(r#"the key "Name" is given twice at line 1"#));
        }
    }

    #[test]
    fn a_field_that_asks_for_something_unknown_is_refused_by_name() {
        assert_eq!(
            name_in(r#"{"Quota":"small"}"#).unwrap_err().to_string(),
            r#"drover does not support the field "Quota" here"#
        );
        assert!(name_in(r#"{"Name":7}"#).unwrap_err().to_string().starts_with("`Name`: invalid type"));
    }
}
