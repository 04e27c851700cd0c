//! A JSON object in a request, read as Nomad reads it, except that no field is ever ignored.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::unique::UniqueKeys;

/// Nomad's clients fill these in on any object that they send, or send back. They ask for nothing.
const BOOKKEEPING: [&str; 7] = ["CreateIndex", "ModifyIndex", "CreateTime", "Hash", "SecretID", "Region", "Namespace"];

/// Names match in any letter case, and `null` is the same as absent.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    /// An empty body is an empty object.
    pub(crate) fn parse(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        if body.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        let object: Option<Map<_, _>> = serde_json::from_slice(body)
            .map_err(|error| Error::invalid(format_args!("the body is not a JSON object: {error}")))?;
        serde_json::from_slice::<UniqueKeys>(body).map_err(Error::invalid)?;
        Ok(Self(object.unwrap_or_default()))
    }

    pub(crate) fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let key = self.0.keys().find(|key| key.eq_ignore_ascii_case(name)).cloned();
        let value = key.and_then(|key| self.0.remove(&key)).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| Error::invalid(format_args!("`{name}`: {error}")))
    }

    pub(crate) fn take<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or_default())
    }

    pub(crate) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| Error::invalid(format_args!("the body needs the field `{name}`")))
    }

    /// Clients send an empty text to mean none.
    pub(crate) fn text(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.optional::<String>(name)?.filter(|text| !text.is_empty()))
    }

    /// In nanoseconds, or as text like `1h30m`. Zero means none.
    pub(crate) fn duration(&mut self, name: &str) -> Result<Option<Duration>> {
        let duration = match self.take(name)? {
            value if is_blank(&value) => Duration::ZERO,
            Value::String(text) => crate::query::duration(name, &text)?,
            value => Duration::from_nanos(value.as_u64().ok_or_else(|| {
                Error::invalid(format_args!("`{name}`: expected a duration such as \"15m\", or nanoseconds"))
            })?),
        };
        Ok(Some(duration).filter(|duration| !duration.is_zero()))
    }

    /// Reads a nested object, if it is there and says anything.
    pub(crate) fn object<T>(&mut self, name: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        let object: Option<Map<_, _>> = self.optional(name)?;
        object.filter(|object| !object.values().all(is_blank)).map(|object| Self(object).read(read)).transpose()
    }

    pub(crate) fn objects<T>(&mut self, name: &str, read: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.take::<Vec<_>>(name)?.into_iter().map(|object| Self(object).read(&read)).collect()
    }

    /// A field that repeats what the path says, if the path says it.
    pub(crate) fn name(&mut self, name: &str, in_path: &str) -> Result<String> {
        match (self.text(name)?, in_path) {
            (None, "") => Err(Error::invalid(format_args!("the body needs the field `{name}`"))),
            (None, _) => Ok(in_path.to_owned()),
            (Some(given), _) if in_path.is_empty() || given == in_path => Ok(given),
            (Some(given), _) => {
                Err(Error::invalid(format_args!("`{name}` is {given:?}, but the path says {in_path:?}")))
            }
        }
    }

    /// Takes the fields that `read` knows, and refuses any other that asks for something.
    pub(crate) fn read<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self)?;
        let is_bookkeeping = |key: &str| BOOKKEEPING.iter().any(|name| name.eq_ignore_ascii_case(key));
        match self.0.iter().find(|(key, value)| !is_blank(value) && !is_bookkeeping(key)) {
            Some((key, _)) => Err(Error::invalid(format_args!("drover does not support the field {key:?} here"))),
            None => Ok(value),
        }
    }
}

/// Whether it is what Go writes for a field that was never set.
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

    fn name_in(body: &str) -> Result<String, String> {
        let fields = Fields::parse(body.as_bytes());
        fields.and_then(|fields| fields.read(|fields| fields.take("Name"))).map_err(|error| error.message)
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
            assert!(name_in(body).unwrap_err().starts_with(r#"the key "Name" is given twice at line 1"#));
        }
    }

    #[test]
    fn a_field_that_asks_for_something_unknown_is_refused_by_name() {
        assert_eq!(name_in(r#"{"Quota":"small"}"#).unwrap_err(), r#"drover does not support the field "Quota" here"#);
        assert!(name_in(r#"{"Name":7}"#).unwrap_err().starts_with("`Name`: invalid type"));
    }
}
