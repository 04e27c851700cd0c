//! The values that a template works with.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use drover_model::input::{Input, MissingInput};
use serde_json::Value as Json;

#[derive(Clone, Default)]
pub(crate) enum Value {
    #[default]
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(Rc<str>),
    /// A string that is not UTF-8.
    Bytes(Rc<[u8]>),
    List(Rc<[Value]>, Size),
    Map(Rc<Map>),
    Time(jiff::Timestamp),
    Scratch,
    /// A value that depends on a missing input. Whatever is computed from it is unknown too.
    Unknown {
        /// Whether the value is sure to be true once it is known.
        is_true: bool,
    },
    /// An item that is not there. A template may test it, but using it makes it a missing input.
    Absent(Rc<MissingInput>),
}

pub(crate) const UNKNOWN: Value = Value::Unknown { is_true: false };

pub(crate) type Entries = BTreeMap<Rc<str>, Value>;

#[derive(Clone)]
pub(crate) struct Map {
    entries: Entries,
    pub kind: Kind,
    /// Fields that are reached like entries, but never listed or printed.
    pub methods: Entries,
    size: Size,
}

/// What a map gives for a key that it lacks.
#[derive(Clone)]
pub(crate) enum Kind {
    /// An absent item, attributed to this input if the map came straight from one.
    Items(Option<Rc<Input>>),
    /// This zero value.
    Zeroed(Value),
    /// An error, as for a field of a Go struct.
    Record,
    /// An error too. The record also converts to this field of its own wherever a string is wanted.
    Labelled(&'static str),
}

/// How big a value is once written out. Its parts are shared, so this can be far more than the memory that it takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub bytes: usize,
    pub depth: usize,
}

impl Size {
    fn add(&mut self, key: &str, part: &Value) {
        let Size { bytes, depth } = part.size();
        *self = Self { bytes: self.bytes.saturating_add(bytes + key.len() + 2), depth: self.depth.max(depth + 1) };
    }
}

impl Map {
    pub(crate) fn new<K: Into<Rc<str>>>(kind: Kind, entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        let mut map = Self { entries: Entries::new(), kind, methods: Entries::new(), size: Size::default() };
        for (key, value) in entries {
            map.insert(key.into(), value);
        }
        map
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.entries
    }

    pub(crate) fn insert(&mut self, key: Rc<str>, value: Value) {
        self.size.add(&key, &value);
        if let Some(old) = self.entries.insert(key.clone(), value) {
            self.size.bytes -= old.size().bytes + key.len() + 2;
        }
    }

    /// The value for a key that the map lacks; `None` for a record.
    pub(crate) fn absent(&self, name: &str, line: u32) -> Option<Value> {
        match &self.kind {
            Kind::Items(of) => {
                Some(Value::Absent(Rc::new(MissingInput::Item { name: name.into(), of: of.as_deref().cloned(), line })))
            }
            Kind::Zeroed(zero) => Some(zero.clone()),
            Kind::Record | Kind::Labelled(_) => None,
        }
    }

    pub(crate) fn is_record(&self) -> bool {
        matches!(self.kind, Kind::Record | Kind::Labelled(_))
    }
}

impl Value {
    pub(crate) fn list(items: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        let items: Rc<[_]> = items.into_iter().map(Into::into).collect();
        let mut size = Size::default();
        for item in items.iter() {
            size.add("", item);
        }
        Self::List(items, size)
    }

    pub(crate) fn items<K: Into<Rc<str>>>(entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        Map::new(Kind::Items(None), entries).into()
    }

    pub(crate) fn record(fields: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        Map::new(Kind::Record, fields).into()
    }

    /// As in Go, a number becomes a float, unless that would round it.
    pub(crate) fn from_json(json: &Json, of: Option<&Rc<Input>>) -> Self {
        match json {
            Json::Null => Self::Nil,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => {
                match number.as_i128().filter(|integer| integer.abs() > 1 << f64::MANTISSA_DIGITS) {
                    Some(integer) => Self::Int(integer),
                    None => Self::Float(number.as_f64().unwrap_or_default()),
                }
            }
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::list(items.iter().map(|item| Self::from_json(item, of))),
            Json::Object(entries) => {
                let entries = entries.iter().map(|(key, entry)| (key.as_str(), Self::from_json(entry, of)));
                Map::new(Kind::Items(of.cloned()), entries).into()
            }
        }
    }

    /// Converts the `field` of an API answer as Go's clients hold it: integers stay integers, and a map of strings
    /// gives the empty string for a key that it lacks.
    pub(crate) fn from_answer(field: &str, json: &Json) -> Self {
        let is_texts = ["Attributes", "Details", "Env", "Items", "Meta"].contains(&field);
        let kind = || if is_texts { Kind::Zeroed("".into()) } else { Kind::Items(None) };
        match json {
            Json::Null if is_texts => Map::new(kind(), Entries::new()).into(),
            Json::Number(number) if let Some(integer) = number.as_i128() => Self::Int(integer),
            Json::Array(items) => Self::list(items.iter().map(|item| Self::from_answer("", item))),
            Json::Object(fields) => {
                Map::new(kind(), fields.iter().map(|(name, entry)| (name.as_str(), Self::from_answer(name, entry))))
                    .into()
            }
            plain => Self::from_json(plain, None),
        }
    }

    pub(crate) fn size(&self) -> Size {
        match self {
            Self::List(_, size) => *size,
            Self::Map(map) => map.size,
            other => Size { bytes: other.len().unwrap_or(8), depth: 0 },
        }
    }

    pub(crate) fn len(&self) -> Option<usize> {
        match self.plain() {
            Self::List(items, _) => Some(items.len()),
            Self::Map(map) => Some(map.entries.len()),
            other => other.bytes().map(<[u8]>::len),
        }
    }

    /// The value that this one converts to: a labelled record's label, or nil for an absent item.
    pub(crate) fn plain(&self) -> &Self {
        match self {
            Self::Map(map) if let Kind::Labelled(field) = map.kind => map.entries.get(field).unwrap_or(self),
            Self::Absent(_) => &Self::Nil,
            _ => self,
        }
    }

    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        match self.plain() {
            Self::Text(text) => Some(text.as_bytes()),
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub(crate) fn integer(&self) -> Option<i128> {
        match *self {
            Self::Int(number) => Some(number),
            Self::Float(number) if number.fract() == 0.0 && number.abs() < 1e21 => Some(number as i128),
            _ => None,
        }
    }

    pub(crate) fn float(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Nil | Self::Absent(_) => false,
            Self::Bool(flag) | Self::Unknown { is_true: flag } => *flag,
            Self::Int(_) | Self::Float(_) => self.float() != Some(0.0),
            Self::Map(map) if map.is_record() => true,
            other => other.len() != Some(0),
        }
    }

    /// `None` unless both are numbers, strings or times.
    pub(crate) fn order(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(one), Self::Int(other)) => Some(one.cmp(other)),
            (Self::Time(one), Self::Time(other)) => Some(one.cmp(other)),
            _ if let Some((one, other)) = self.bytes().zip(other.bytes()) => Some(one.cmp(other)),
            _ => self.float()?.partial_cmp(&other.float()?),
        }
    }

    /// The value's type, for messages.
    pub(crate) fn type_name(&self) -> &'static str {
        match self.plain() {
            Self::Nil | Self::Absent(_) | Self::Unknown { .. } => "nil",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::Float(_) => "a number",
            Self::Text(_) => "a string",
            Self::Bytes(_) => "a string that is not UTF-8",
            Self::List(..) => "a list",
            Self::Map(_) => "a map",
            Self::Time(_) => "a time",
            Self::Scratch => "the scratch pad",
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self.plain(), other.plain()) {
            (Self::Nil, Self::Nil) => true,
            (Self::Bool(one), Self::Bool(other)) => one == other,
            (Self::List(one, _), Self::List(other, _)) => one == other,
            (Self::Map(one), Self::Map(other)) => one.entries == other.entries,
            (one, other) => one.order(other) == Some(Ordering::Equal),
        }
    }
}

/// Go's `%v`, except that whole numbers are written out.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = |index| if index == 0 { "" } else { " " };
        match self.plain() {
            Self::Nil | Self::Absent(_) | Self::Unknown { .. } | Self::Scratch => f.write_str("<nil>"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Float(number) if *number == 0.0 || (1e-4..1e21).contains(&number.abs()) => write!(f, "{number}"),
            Self::Float(number) => f.write_str(&go_exponent(&format!("{number:e}"))),
            Self::Text(text) => f.write_str(text),
            Self::Bytes(bytes) => f.write_str(&String::from_utf8_lossy(bytes)),
            Self::Time(time) => write!(f, "{}", time.strftime("%Y-%m-%d %H:%M:%S%.f +0000 UTC")),
            Self::List(items, _) => {
                f.write_str("[")?;
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", gap(index))?;
                }
                f.write_str("]")
            }
            Self::Map(map) => {
                f.write_str("map[")?;
                for (index, (key, entry)) in map.entries.iter().enumerate() {
                    write!(f, "{}{key}:{entry}", gap(index))?;
                }
                f.write_str("]")
            }
        }
    }
}

/// Rust's `1e5` as Go's `1e+05`.
pub(crate) fn go_exponent(written: &str) -> String {
    let parts = written.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    parts.map_or_else(|| written.into(), |(digits, power)| format!("{digits}e{power:+03}"))
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|bad| Self::Bytes(bad.into_bytes().into()), Self::from)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<i128> for Value {
    fn from(number: i128) -> Self {
        Self::Int(number)
    }
}

impl From<Map> for Value {
    fn from(map: Map) -> Self {
        Self::Map(Rc::new(map))
    }
}
