//! What `#[spec]` records about each type. Reading, checking and comparing jobs all walk these tables.

use std::collections::BTreeMap;

use super::Nanos;
use crate::{Format, Mhz, Mib};

/// A type that can be part of a job.
pub trait Spec {
    const SHAPE: Shape;

    /// The oldest format in which `reader` can decode this value.
    fn format_for(&self, _reader: Reader) -> Format {
        Format::One
    }

    /// Sets each field that came after `format` to its default, at any depth.
    fn downgrade(&mut self, _format: Format) {}
}

/// The kind of agent that decodes a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Server,
    Node,
}

impl Reader {
    /// Whether this kind of agent acts on a field that has, or has not, the flag `servers_only`.
    pub fn reads(self, servers_only: bool) -> bool {
        self == Self::Server || !servers_only
    }
}

/// The form of a value in JSON.
#[derive(Debug, Clone, Copy)]
pub enum Shape {
    Text,
    Bool,
    Integer {
        min: i64,
        max: i64,
    },
    /// Nanoseconds in JSON, a text such as `"1m30s"` in HCL.
    Duration,
    /// One of these words.
    Choice(&'static [&'static str]),
    /// Anything: its meaning belongs to a driver or to another program.
    Any,
    List(&'static Shape),
    Map(&'static Shape),
    Block(&'static Schema),
}

/// The fields of one kind of block.
#[derive(Debug)]
pub struct Schema {
    /// The name of the Rust type.
    pub name: &'static str,
    pub fields: &'static [Field],
    /// JSON keys that are accepted and left out.
    pub dropped: &'static [&'static str],
}

/// One field of a block. [`drover_derive::spec`] explains the flags.
#[derive(Debug, Clone, Copy)]
pub struct Field {
    /// The name in HCL, then any older spellings; empty if the field is only in JSON.
    pub hcl: &'static [&'static str],
    pub json: &'static str,
    pub shape: Shape,
    pub label: bool,
    pub required: bool,
    pub zero_is_unset: bool,
    pub run_time: bool,
    pub in_place: bool,
    pub since: Format,
}

impl Field {
    pub const fn new(hcl: &'static [&'static str], json: &'static str, shape: Shape) -> Self {
        Self {
            hcl,
            json,
            shape,
            label: false,
            required: false,
            zero_is_unset: false,
            run_time: false,
            in_place: false,
            since: Format::One,
        }
    }

    /// The name to use in messages: the HCL name if there is one.
    pub fn name(&self) -> &'static str {
        self.hcl.first().copied().unwrap_or(self.json)
    }
}

impl Shape {
    /// The schema of the block, or of the blocks in the list or map.
    pub fn schema(self) -> Option<&'static Schema> {
        match self {
            Shape::Block(schema) | Shape::List(&Shape::Block(schema)) | Shape::Map(&Shape::Block(schema)) => {
                Some(schema)
            }
            _ => None,
        }
    }

    /// The fields of [`Self::schema`]; empty if this is not a block.
    pub fn fields(self) -> &'static [Field] {
        self.schema().map_or(&[], |schema| schema.fields)
    }

    /// The field that is the block's label in HCL.
    pub fn label(self) -> Option<&'static Field> {
        self.fields().iter().find(|field| field.label)
    }
}

/// A word that is not one of an enum's choices.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{word:?} is not one of: {}", choices.join(", "))]
pub struct UnknownWord {
    pub word: String,
    pub choices: &'static [&'static str],
}

/// The position of `word` among `choices`, in any letter case.
pub fn choose(word: &str, choices: &'static [&'static str]) -> Result<usize, UnknownWord> {
    let position = choices.iter().position(|choice| choice.eq_ignore_ascii_case(word));
    position.ok_or_else(|| UnknownWord { word: word.to_owned(), choices })
}

macro_rules! shapes {
    ($($ty:ty => $shape:expr,)*) => {$(
        impl Spec for $ty {
            const SHAPE: Shape = $shape;
        }
    )*};
}

const fn integer(min: i64, max: i64) -> Shape {
    Shape::Integer { min, max }
}

shapes! {
    String => Shape::Text,
    bool => Shape::Bool,
    u16 => integer(0, u16::MAX as i64),
    u32 => integer(0, u32::MAX as i64),
    u64 => integer(0, i64::MAX),
    i32 => integer(i32::MIN as i64, i32::MAX as i64),
    // Far above any machine, and low enough that a sum over a cluster cannot overflow.
    Mhz => u32::SHAPE,
    Mib => u32::SHAPE,
    super::MemoryMax => integer(-1, u32::MAX as i64),
    Nanos => Shape::Duration,
    serde_json::Value => Shape::Any,
}

impl<T: Spec> Spec for Box<T> {
    const SHAPE: Shape = T::SHAPE;

    fn format_for(&self, reader: Reader) -> Format {
        T::format_for(self, reader)
    }

    fn downgrade(&mut self, format: Format) {
        T::downgrade(self, format);
    }
}

macro_rules! collections {
    ($($ty:ty => $shape:expr, $items:ident, $items_mut:ident;)*) => {$(
        impl<T: Spec> Spec for $ty {
            const SHAPE: Shape = $shape;

            fn format_for(&self, reader: Reader) -> Format {
                self.$items().map(|item| item.format_for(reader)).max().unwrap_or(Format::One)
            }

            fn downgrade(&mut self, format: Format) {
                for item in self.$items_mut() {
                    item.downgrade(format);
                }
            }
        }
    )*};
}

collections! {
    Option<T> => T::SHAPE, iter, iter_mut;
    Vec<T> => Shape::List(&T::SHAPE), iter, iter_mut;
    BTreeMap<String, T> => Shape::Map(&T::SHAPE), values, values_mut;
}
