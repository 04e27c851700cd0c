//! An evaluated file: bodies of attributes and blocks, with a span on every part.

use std::cmp::Ordering;
use std::collections::HashMap;

use crate::{Diagnostic, Number, Span, Text};

/// The contents of a file or a block.
#[derive(Clone, Debug, Default)]
pub struct Body {
    pub attributes: Vec<Attribute>,
    pub blocks: Vec<Block>,
    pub span: Span,
}

/// `name = value`, in a body or an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attribute {
    pub name: Name,
    pub value: Node,
}

/// `kind "label" { ... }`.
#[derive(Clone, Debug)]
pub struct Block {
    pub kind: Name,
    pub labels: Vec<Name>,
    pub body: Body,
}

/// The name of an attribute, or a block's kind or label. Names compare by text alone.
#[derive(Clone, Debug)]
pub struct Name {
    pub text: String,
    pub span: Span,
}

impl Name {
    /// Whether this is `key` in any letter case, as Nomad matches the keys of settings.
    pub fn is(&self, key: &str) -> bool {
        self.text.eq_ignore_ascii_case(key)
    }
}

/// A value and the text that it came from. Nodes compare by value alone.
#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    pub span: Span,
    /// Whether the list is a set: sorted, with each item as its own key in `for` and `dynamic`.
    pub(crate) is_set: bool,
}

/// An evaluated value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Null,
    Bool(bool),
    Number(Number),
    String(Text),
    List(Vec<Node>),
    /// Attributes sorted by name, with no name repeated.
    Object(Vec<Attribute>),
    /// A value that could not be evaluated. The cause is already reported, so a reader skips it in silence.
    Invalid,
}

impl Value {
    /// What sort of value this is, for a message.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a bool",
            Self::Number(_) => "a number",
            Self::String(_) => "a string",
            Self::List(_) => "a list",
            Self::Object(_) => "an object",
            Self::Invalid => "an invalid value",
        }
    }

    pub(crate) fn string(text: impl Into<String>) -> Self {
        Self::String(Text(text.into()))
    }

    pub(crate) fn integer(integer: i128) -> Self {
        Self::Number(integer.into())
    }

    /// An object in which the last of any attributes with one name wins.
    pub(crate) fn object(mut attributes: Vec<Attribute>) -> Self {
        attributes.reverse();
        attributes.sort_by(|a, b| a.name.text.cmp(&b.name.text));
        attributes.dedup_by(|a, b| a.name.text == b.name.text);
        Self::Object(attributes)
    }

    /// This value as a node with `span`.
    pub fn at(self, span: Span) -> Node {
        Node { value: self, span, is_set: false }
    }
}

impl Node {
    pub(crate) fn set(mut items: Vec<Node>, span: Span) -> Self {
        items.sort();
        items.dedup();
        Self { value: Value::List(items), span, is_set: true }
    }

    /// Whether the value is null or could not be evaluated.
    pub fn is_absent(&self) -> bool {
        matches!(self.value, Value::Null | Value::Invalid)
    }

    /// A string, or a number or bool written out.
    pub fn text(&self) -> Result<Text, Diagnostic> {
        match &self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) => Ok(Text(number.to_string())),
            Value::Bool(flag) => Ok(Text(flag.to_string())),
            _ => Err(self.expected("a string")),
        }
    }

    /// A bool, or a string that spells one.
    pub fn boolean(&self) -> Result<bool, Diagnostic> {
        match &self.value {
            Value::Bool(flag) => Ok(*flag),
            Value::String(text) if matches!(text.0.as_str(), "true" | "1") => Ok(true),
            Value::String(text) if matches!(text.0.as_str(), "false" | "0") => Ok(false),
            _ => Err(self.expected("true or false")),
        }
    }

    /// A number, or a string that spells one.
    pub fn number(&self) -> Result<Number, Diagnostic> {
        match &self.value {
            Value::Number(number) => Some(*number),
            Value::String(text) => Number::parse(&text.0),
            _ => None,
        }
        .ok_or_else(|| self.expected("a number"))
    }

    /// An integer that fits `T`, or a string that spells one.
    pub fn integer<T: TryFrom<i128>>(&self) -> Result<T, Diagnostic> {
        let number = self.number()?;
        let refuse = |reason| Diagnostic::error(self.span, format!("{number} {reason}"));
        let integer = number.as_i128().ok_or_else(|| refuse("is not a whole number"))?;
        T::try_from(integer).map_err(|_| refuse(if integer < 0 { "is too small here" } else { "is too large here" }))
    }

    pub fn list(&self) -> Result<&[Node], Diagnostic> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::String(_) => Err(self.expected("a list").help("a list of one item is written `[\"item\"]`")),
            _ => Err(self.expected("a list")),
        }
    }

    pub fn object(&self) -> Result<&[Attribute], Diagnostic> {
        match &self.value {
            Value::Object(attributes) => Ok(attributes),
            _ => Err(self.expected("an object")),
        }
    }

    /// The value as JSON, with each string written by `spell`.
    pub fn to_json(&self, spell: fn(&Text) -> String) -> serde_json::Value {
        match &self.value {
            Value::Null | Value::Invalid => serde_json::Value::Null,
            Value::Bool(flag) => (*flag).into(),
            Value::Number(number) => match number.as_i128().and_then(serde_json::Number::from_i128) {
                Some(integer) => integer.into(),
                None => number.as_f64().into(),
            },
            Value::String(text) => spell(text).into(),
            Value::List(items) => items.iter().map(|item| item.to_json(spell)).collect(),
            Value::Object(attributes) => {
                attributes.iter().map(|Attribute { name, value }| (name.text.clone(), value.to_json(spell))).collect()
            }
        }
    }

    /// The attribute of an object that has this name.
    pub(crate) fn get(&self, name: &str) -> Option<&Node> {
        let Value::Object(attributes) = &self.value else { return None };
        let index = attributes.binary_search_by(|attribute| attribute.name.text.as_str().cmp(name)).ok()?;
        Some(&attributes[index].value)
    }

    /// Whether `test` holds of any string in the value.
    pub(crate) fn any_text(&self, test: &impl Fn(&Text) -> bool) -> bool {
        match &self.value {
            Value::String(text) => test(text),
            Value::List(items) => items.iter().any(|item| item.any_text(test)),
            Value::Object(attributes) => attributes.iter().any(|attribute| attribute.value.any_text(test)),
            _ => false,
        }
    }

    pub(crate) fn change_text(&mut self, change: fn(&Text) -> String) {
        match &mut self.value {
            Value::String(text) => text.0 = change(text),
            Value::List(items) => {
                for item in items {
                    item.change_text(change);
                }
            }
            Value::Object(attributes) => {
                for attribute in attributes {
                    attribute.value.change_text(change);
                }
            }
            _ => {}
        }
    }

    /// A type error. It names the kind of value that was found and never the value, which may be a secret.
    pub(crate) fn expected(&self, wanted: &str) -> Diagnostic {
        let diagnostic = Diagnostic::error(self.span, format!("expected {wanted}, found {}", self.value.kind()));
        match &self.value {
            Value::String(text) if text.0.starts_with("${") => {
                diagnostic.help("a name outside `var` and `local` is left as text, to be filled in at run time")
            }
            _ => diagnostic,
        }
    }
}

impl Attribute {
    pub(crate) fn new(name: impl Into<String>, value: Node) -> Self {
        Self { name: Name { text: name.into(), span: value.span }, value }
    }

    /// Reads `kind = { ... }` or `kind = [{ ... }, ...]` as blocks, the way that JSON and older files write them.
    /// Each of the block's labels is one more level of object.
    pub fn to_blocks(&self, label_count: usize) -> Result<Vec<Block>, Diagnostic> {
        let mut blocks = Vec::new();
        self.collect_blocks(&self.value, &[], label_count, &mut blocks)?;
        Ok(blocks)
    }

    fn collect_blocks(
        &self,
        node: &Node,
        labels: &[Name],
        label_count: usize,
        blocks: &mut Vec<Block>,
    ) -> Result<(), Diagnostic> {
        match &node.value {
            Value::Null | Value::Invalid => Ok(()),
            Value::List(items) => {
                items.iter().try_for_each(|item| self.collect_blocks(item, labels, label_count, blocks))
            }
            Value::Object(attributes) if labels.len() < label_count => {
                in_written_order(attributes).into_iter().try_for_each(|Attribute { name, value }| {
                    self.collect_blocks(value, &[labels, std::slice::from_ref(name)].concat(), label_count, blocks)
                })
            }
            Value::Object(attributes) => {
                let attributes = in_written_order(attributes).into_iter().cloned().collect();
                let body = Body { attributes, blocks: Vec::new(), span: node.span };
                blocks.push(Block { kind: self.name.clone(), labels: labels.to_vec(), body });
                Ok(())
            }
            _ => {
                let shape = format!("{} {}{{ ... }}", self.name.text, "\"name\" ".repeat(label_count));
                Err(node.expected("a block").help(format!("write `{shape}`")))
            }
        }
    }
}

/// An error for each attribute whose name an earlier one has.
pub(crate) fn repeats(attributes: &[Attribute]) -> impl Iterator<Item = Diagnostic> {
    let mut seen = HashMap::new();
    attributes.iter().filter_map(move |Attribute { name, .. }| {
        let earlier = seen.insert(&name.text, name.span)?;
        Some(Diagnostic::error(name.span, format!("`{}` is set twice", name.text)).also(earlier, "first set here"))
    })
}

pub(crate) fn in_written_order(attributes: &[Attribute]) -> Vec<&Attribute> {
    let mut ordered: Vec<_> = attributes.iter().collect();
    ordered.sort_by_key(|attribute| attribute.name.span);
    ordered
}

/// Orders a type by what it holds, leaving its spans out.
macro_rules! compare_without_spans {
    ($type:ty, $field:ident) => {
        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                self.$field.cmp(&other.$field)
            }
        }

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.$field == other.$field
            }
        }

        impl Eq for $type {}
    };
}

compare_without_spans!(Node, value);
compare_without_spans!(Name, text);
