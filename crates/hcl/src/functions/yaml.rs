//! YAML. `yamlencode` lays its text out as Nomad's does, so that a job imported from Nomad shows no diff.

use std::collections::HashMap;

use yaml_rust2::parser::{Event, Parser, Tag};
use yaml_rust2::scanner::TScalarStyle;

use super::{Call, Function, builtin};
use crate::eval::budget::{NODE_BYTES, Result};
use crate::{Attribute, NESTING_MAX, Node, Number, Value};

/// A quoted string is folded at its first space past this column.
const LINE_WIDTH: usize = 80;

pub(super) const ALL: &[Function] =
    &[builtin("yamldecode", 1..=1, yamldecode), builtin("yamlencode", 1..=1, yamlencode)];

fn yamldecode(call: &Call<'_>) -> Result<Value> {
    let text = call.text(0)?;
    let mut reader =
        Reader { call, parser: Parser::new_from_str(text.trim_start_matches('\u{feff}')), anchors: HashMap::new() };
    let first = reader.node(0)?;
    if first.is_some() && reader.node(0)?.is_some() {
        return Err(call.fail("reads only one document"));
    }
    Ok(first.map_or(Value::Null, |node| node.value))
}

struct Reader<'a> {
    call: &'a Call<'a>,
    parser: Parser<std::str::Chars<'a>>,
    anchors: HashMap<usize, Node>,
}

impl Reader<'_> {
    /// The next value, or `None` at the end of the enclosing collection.
    fn node(&mut self, depth: usize) -> Result<Option<Node>> {
        let call = self.call;
        if depth > NESTING_MAX {
            return Err(call.fail(format_args!("has text that nests more than {NESTING_MAX} deep")));
        }
        call.spend(1, NODE_BYTES)?;
        let (value, anchor) = loop {
            match self.parser.next_token().map_err(|error| call.fail(format_args!("cannot read this: {error}")))?.0 {
                Event::Nothing | Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {}
                Event::StreamEnd | Event::SequenceEnd | Event::MappingEnd => return Ok(None),
                Event::Alias(anchor) => {
                    let node =
                        self.anchors.get(&anchor).ok_or_else(|| call.fail("has an alias within its own anchor"))?;
                    call.budget.spend_on_making(node, call.span)?;
                    return Ok(Some(node.clone()));
                }
                Event::Scalar(text, style, anchor, tag) => break (self.scalar(text, style, tag)?, anchor),
                Event::SequenceStart(anchor, _) => break (Value::List(self.children(depth)?), anchor),
                Event::MappingStart(anchor, _) => break (self.mapping(depth)?, anchor),
            }
        };
        let node = value.at(call.span);
        if anchor != 0 {
            call.budget.spend_on_making(&node, call.span)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>> {
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }

    fn mapping(&mut self, depth: usize) -> Result<Value> {
        let mut merged = Vec::new();
        let mut own = Vec::new();
        let mut children = self.children(depth)?.into_iter();
        while let (Some(key), Some(value)) = (children.next(), children.next()) {
            let key = key.text()?.plain();
            if key != "<<" {
                own.push(Attribute::new(key, value));
                continue;
            }
            for source in value.list().unwrap_or(std::slice::from_ref(&value)).iter().rev() {
                merged.extend_from_slice(source.object()?);
            }
        }
        merged.append(&mut own);
        Ok(Value::object(merged))
    }

    fn scalar(&self, text: String, style: TScalarStyle, tag: Option<Tag>) -> Result<Value> {
        match tag.as_ref().map(|tag| tag.suffix.as_str()) {
            None if style == TScalarStyle::Plain => Ok(resolve(text)),
            None | Some("str" | "binary" | "timestamp") => Ok(Value::string(text)),
            Some("int" | "float" | "bool" | "null") => Ok(resolve(text)),
            Some(other) => Err(self.call.fail(format_args!("does not know the tag `{other}`"))),
        }
    }
}

/// What a scalar without quotes means.
fn resolve(text: String) -> Value {
    let radix = |prefix, radix| i128::from_str_radix(text.strip_prefix(prefix)?, radix).ok().map(Number::from);
    match text.as_str() {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "y" | "Y" => Value::Bool(true),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "n" | "N" => Value::Bool(false),
        _ => match Number::parse(&text).or_else(|| radix("0x", 16)).or_else(|| radix("0o", 8)) {
            Some(number) => Value::Number(number),
            None => Value::string(text),
        },
    }
}

fn yamlencode(call: &Call<'_>) -> Result<Value> {
    let mut writer = Writer { call, text: String::new(), column: 0 };
    writer.node(call.arguments[0], 0)?;
    writer.start_line(0)?;
    Ok(Value::string(writer.text))
}

struct Writer<'a> {
    call: &'a Call<'a>,
    text: String,
    column: usize,
}

impl Writer<'_> {
    fn push(&mut self, text: &str) {
        self.text.push_str(text);
        self.column = if text.ends_with('\n') { 0 } else { self.column + text.chars().count() };
    }

    fn start_line(&mut self, indent: usize) -> Result<()> {
        self.call.spend(indent, 1)?;
        if self.column > 0 {
            self.push("\n");
        }
        self.push(&" ".repeat(indent));
        Ok(())
    }

    /// Writes a value from the current column. Its further lines start at `indent`.
    fn node(&mut self, node: &Node, indent: usize) -> Result<()> {
        match &node.value {
            Value::String(text) if fits_block(&text.0) => self.block(&text.0, indent.max(2))?,
            Value::String(text) => self.quoted(&text.0, Some(indent.max(2)))?,
            Value::List(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        self.start_line(indent)?;
                    }
                    self.push("- ");
                    self.node(item, indent + 2)?;
                }
            }
            Value::Object(attributes) if !attributes.is_empty() => {
                for (index, attribute) in attributes.iter().enumerate() {
                    if index > 0 {
                        self.start_line(indent)?;
                    }
                    self.attribute(attribute, indent)?;
                }
            }
            _ => self.push(&super::encoding::to_json(node)),
        }
        Ok(())
    }

    fn attribute(&mut self, Attribute { name, value }: &Attribute, indent: usize) -> Result<()> {
        self.quoted(&name.text, None)?;
        self.push(":");
        let own_line = match &value.value {
            Value::List(items) if !items.is_empty() => Some(indent),
            Value::Object(attributes) if !attributes.is_empty() => Some(indent + 2),
            _ => None,
        };
        match own_line {
            Some(indent) => self.start_line(indent)?,
            None => self.push(" "),
        }
        self.node(value, own_line.unwrap_or(indent + 2))
    }

    fn block(&mut self, text: &str, indent: usize) -> Result<()> {
        self.push(if text.starts_with([' ', '\n']) { "|2" } else { "|" });
        self.push(match text.strip_suffix('\n') {
            None => "-\n",
            Some(rest) if rest.is_empty() || rest.ends_with('\n') => "+\n",
            Some(_) => "\n",
        });
        for line in text.split_inclusive('\n') {
            if line != "\n" {
                self.start_line(indent)?;
            }
            self.push(line);
        }
        Ok(())
    }

    fn quoted(&mut self, text: &str, fold_to: Option<usize>) -> Result<()> {
        self.push("\"");
        for (at, c) in text.char_indices() {
            let between_words = || at > 0 && at + 1 < text.len() && !text[..at].ends_with(' ');
            match (c, fold_to) {
                (' ', Some(indent)) if self.column > LINE_WIDTH && between_words() => {
                    self.start_line(indent)?;
                    self.push(if text[at + 1..].starts_with(' ') { "\\" } else { "" });
                }
                ('"' | '\\' | '\n' | '\r' | '\t', _) => self.push(&c.escape_default().to_string()),
                _ if needs_escape(c) => self.push(&format!("\\u{:04X}", u32::from(c))),
                _ => self.push(c.encode_utf8(&mut [0; 4])),
            }
        }
        self.push("\"");
        Ok(())
    }
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

fn fits_block(text: &str) -> bool {
    text.contains('\n')
        && !text.contains(" \n")
        && !text.ends_with(' ')
        && !text.contains(|c| c != '\n' && needs_escape(c))
}
