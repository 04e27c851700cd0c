//! Go's conventions for JSON, as serde adapters.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use base64::display::Base64Display;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use drover_model::job::schema::{Shape, Spec};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Declares an enum that is one of a few strings, in JSON and for `Display` and `FromStr` alike.
macro_rules! string_enum {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)* }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = drover_model::job::schema::UnknownWord;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                match word {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(Self::Err { word: word.to_owned(), choices: &[$($word),*] }),
                }
            }
        }
    };
}
pub(crate) use string_enum;

/// Reads `null` as an empty list or map, which is how Go writes one.
pub(crate) fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// [`or_empty`] for a map of lists, and for each list in it.
pub(crate) fn lists_or_empty<'de, D, T>(from: D) -> Result<BTreeMap<String, Vec<T>>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let lists: BTreeMap<String, Option<Vec<T>>> = or_empty(from)?;
    Ok(lists.into_iter().map(|(key, list)| (key, list.unwrap_or_default())).collect())
}

/// For a list or map that Nomad's clients expect to be `null` when it is empty.
pub(crate) mod null_if_empty {
    use super::{Serialize, Serializer};

    pub(crate) use super::or_empty as deserialize;

    pub(crate) fn serialize<'a, S: Serializer, T: Serialize>(items: &'a T, to: S) -> Result<S::Ok, S::Error>
    where
        &'a T: IntoIterator,
    {
        items.into_iter().next().map(|_| items).serialize(to)
    }
}

/// For an optional id or name, which Go writes as `""` when there is none.
pub(crate) mod blank {
    use super::{Deserialize, Deserializer, Display, Error, FromStr, Serialize, Serializer};

    pub(crate) fn serialize<S: Serializer, T: Serialize>(value: &Option<T>, to: S) -> Result<S::Ok, S::Error> {
        match value {
            Some(value) => value.serialize(to),
            None => to.serialize_str(""),
        }
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        from: D,
    ) -> Result<Option<T>, D::Error> {
        let text = Option::<String>::deserialize(from)?.filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(Error::custom)).transpose()
    }
}

/// For a number or a flag that is written as a string.
pub(crate) mod as_string {
    use super::{Deserialize, Deserializer, Display, Error, FromStr, Serializer};

    pub(crate) fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(Error::custom)
    }
}

/// Reads a job specification without the fields that a newer release has added, which its own decoder refuses.
pub(crate) fn known_fields<'de, D: Deserializer<'de>, T: Spec + DeserializeOwned>(from: D) -> Result<Arc<T>, D::Error> {
    let mut json = Value::deserialize(from)?;
    drop_unknown_fields(&mut json, T::SHAPE);
    serde_json::from_value(json).map_err(Error::custom)
}

fn drop_unknown_fields(json: &mut Value, shape: Shape) {
    match (json, shape) {
        (Value::Object(object), Shape::Block(schema)) => object.retain(|key, value| {
            let Some(field) = schema.fields.iter().find(|field| field.json == key) else { return false };
            drop_unknown_fields(value, field.shape);
            let is_collection = matches!(field.shape, Shape::List(_) | Shape::Map(_));
            !(is_collection && value.is_null())
        }),
        (Value::Object(entries), Shape::Map(&shape)) => {
            for entry in entries.values_mut() {
                drop_unknown_fields(entry, shape);
            }
        }
        (Value::Array(items), Shape::List(&shape)) => {
            for item in items {
                drop_unknown_fields(item, shape);
            }
        }
        _ => {}
    }
}

/// Bytes, which are base64 in JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, schemars::JsonSchema)]
#[schemars(with = "String", inline, extend("contentEncoding" = "base64"))]
pub struct Base64(pub Bytes);

impl Base64 {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Base64 {
    type Err = base64::DecodeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        BASE64_STANDARD.decode(text).map(|bytes| Self(bytes.into()))
    }
}

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&Base64Display::new(&self.0, &BASE64_STANDARD))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        blank::deserialize(from).map(Option::unwrap_or_default)
    }
}
