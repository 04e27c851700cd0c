//! Reads a request's query parameters into a wire type, as Nomad's clients send them.
//!
//! A bare `?name` is true, any other empty parameter is absent, and one that the type does not have is left to others.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde::forward_to_deserialize_any;

use super::{DecodeError, Result};

/// `parameters` are the decoded pairs of a query string.
pub fn decode<T: DeserializeOwned>(parameters: &[(String, String)]) -> Result<T> {
    // Only a field's decoder knows whether it is a flag, so each empty parameter costs one more attempt.
    let mut absent = Vec::new();
    loop {
        match T::deserialize(Parameters { all: parameters, absent: &absent }) {
            Ok(query) => return Ok(query),
            Err(AttemptError::Empty(name)) => absent.push(name),
            Err(AttemptError::Refused(error)) => return Err(error),
        }
    }
}

/// Reads the `text` of the parameter `name`.
pub fn parse<T: FromStr<Err: Display>>(name: &'static str, text: &str) -> Result<T> {
    text.parse().map_err(|error| invalid(name, text, error))
}

/// Reads a flag. An empty one is true.
pub fn parse_flag(name: &'static str, text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "" | "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        other => Err(invalid(name, other, "expected true or false")),
    }
}

fn invalid(name: &'static str, text: &str, cause: impl Display) -> DecodeError {
    DecodeError::InvalidParameter { name, text: text.to_owned(), cause: cause.to_string() }
}

/// Why one attempt to decode has ended.
#[derive(Debug, thiserror::Error)]
enum AttemptError {
    #[error("the parameter `{0}` is empty")]
    Empty(&'static str),
    #[error(transparent)]
    Refused(#[from] DecodeError),
}

impl de::Error for AttemptError {
    fn custom<T: Display>(message: T) -> Self {
        Self::Refused(de::Error::custom(message))
    }

    fn missing_field(name: &'static str) -> Self {
        DecodeError::MissingParameter(name).into()
    }
}

struct Parameters<'de, 'a> {
    all: &'de [(String, String)],
    absent: &'a [&'static str],
}

impl<'de> Deserializer<'de> for Parameters<'de, '_> {
    type Error = AttemptError;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, AttemptError> {
        Err(de::Error::custom("parameters are read only into a struct"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, AttemptError> {
        let given = fields.iter().filter(|name| !self.absent.contains(name)).filter_map(|&name| {
            let (_, first) = self.all.iter().find(|(key, _)| key == name)?;
            Some(Parameter { name, first, all: self.all })
        });
        visitor.visit_map(Fields { given, current: None })
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// The parameters that are given, as the fields of a struct.
struct Fields<'de, I> {
    given: I,
    current: Option<Parameter<'de>>,
}

impl<'de, I: Iterator<Item = Parameter<'de>>> MapAccess<'de> for Fields<'de, I> {
    type Error = AttemptError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, AttemptError> {
        self.current = self.given.next();
        self.current.map(|parameter| seed.deserialize(BorrowedStrDeserializer::new(parameter.name))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, AttemptError> {
        let parameter = self.current.expect("serde asks for a key before its value");
        seed.deserialize(parameter).map_err(|error| match error {
            AttemptError::Refused(DecodeError::Custom { message }) => {
                invalid(parameter.name, parameter.first, message).into()
            }
            error => error,
        })
    }
}

/// One parameter. Only a list takes more than its first value.
#[derive(Clone, Copy)]
struct Parameter<'de> {
    name: &'static str,
    first: &'de str,
    all: &'de [(String, String)],
}

impl<'de> Parameter<'de> {
    fn text(self) -> Result<&'de str, AttemptError> {
        if self.first.is_empty() { Err(AttemptError::Empty(self.name)) } else { Ok(self.first) }
    }
}

impl<'de> Deserializer<'de> for Parameter<'de> {
    type Error = AttemptError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AttemptError> {
        visitor.visit_borrowed_str(self.text()?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AttemptError> {
        visitor.visit_bool(parse_flag(self.name, self.first)?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AttemptError> {
        visitor.visit_u64(parse(self.name, self.text()?)?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AttemptError> {
        visitor.visit_i64(parse(self.name, self.text()?)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AttemptError> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AttemptError> {
        let values = self.all.iter().filter(|(key, _)| key == self.name).map(|(_, value)| value.as_str());
        visitor.visit_seq(SeqDeserializer::new(values))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, AttemptError> {
        let text = self.text()?;
        if !words.contains(&text) {
            return Err(invalid(self.name, text, format_args!("expected {}", words.join(" or "))).into());
        }
        visitor.visit_enum(BorrowedStrDeserializer::new(text))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct map struct identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::EventQuery;
    use crate::fs::{Origin, StreamQuery};
    use crate::job::{SubmissionQuery, WhyQuery};

    fn query<T: DeserializeOwned>(text: &str) -> Result<T> {
        let pairs = text.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        decode(&Vec::from_iter(pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))))
    }

    #[test]
    fn a_bare_flag_is_true_and_any_other_empty_parameter_is_absent() {
        let expected = StreamQuery { follow: Some(true), ..StreamQuery::default() };
        assert_eq!(query("follow&path=&offset=&origin=&other=1"), Ok(expected));
        let expected = StreamQuery { follow: Some(false), origin: Origin::End, offset: 7, path: Some("a b".into()) };
        assert_eq!(query("follow=F&origin=end&offset=7&offset=8&path=a b"), Ok(expected));
        assert_eq!(query::<EventQuery>("topic=Job&topic=").unwrap().topic, ["Job", ""]);
    }

    #[test]
    fn a_refusal_names_the_parameter() {
        let refusal = |text| query::<StreamQuery>(text).unwrap_err().to_string();
        assert_eq!(refusal("follow=maybe"), "`follow=maybe`: expected true or false");
        assert_eq!(refusal("origin=middle"), "`origin=middle`: expected start or end");
        assert_eq!(refusal("offset=x"), "`offset=x`: invalid digit found in string");
        assert_eq!(
            query::<SubmissionQuery>("version=").unwrap_err().to_string(),
            "the parameter `version` is required"
        );
        assert!(query::<WhyQuery>("node=oak").unwrap_err().to_string().starts_with("`node=oak`: \"oak\" is not an id"));
    }
}
