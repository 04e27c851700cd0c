//! JSON to values, with spans. Comments and trailing commas are accepted, since older settings files have them.

use super::cursor::{Newlines, Parser, TYPOGRAPHIC_QUOTES, USE_PLAIN_QUOTES};
use super::{Result, check_text, noncharacter};
use crate::text::ESCAPED_DOLLAR;
use crate::{Attribute, Diagnostic, FileId, Name, Node, Sources, Value};

pub(crate) fn parse(sources: &Sources, file: FileId) -> Result<Node> {
    check_text(sources, file)?;
    let mut parser = Parser::new(sources.text(file), file);
    let node = parser.json_value()?;
    parser.skip_lines()?;
    if parser.rest().is_empty() { Ok(node) } else { Err(parser.unexpected("the end of the file")) }
}

impl Sources {
    /// Whether a text starts with `{`, after any comments. One that starts with `{{` is another tool's template.
    pub fn is_json(&self, file: FileId) -> bool {
        let mut parser = Parser::new(self.text(file), file);
        parser.skip_lines().is_ok() && parser.eat("{") && !parser.eat("{")
    }
}

impl Parser<'_> {
    fn json_value(&mut self) -> Result<Node> {
        self.count_part()?;
        self.skip_lines()?;
        let start = self.at;
        let value = match self.peek() {
            Some('{') if self.eat("{") => self.nested(Newlines::Ignored, Self::json_object)?,
            Some('[') if self.eat("[") => {
                Value::List(self.nested(Newlines::Ignored, |parser| parser.separated("]", Self::json_value))?)
            }
            Some('"') => Value::string(self.json_string()?.text),
            Some('-' | '0'..='9') => self.number()?,
            _ if self.accept("true")? => Value::Bool(true),
            _ if self.accept("false")? => Value::Bool(false),
            _ if self.accept("null")? => Value::Null,
            _ => return Err(self.unexpected("a JSON value")),
        };
        Ok(value.at(self.since(start)))
    }

    fn json_object(&mut self) -> Result<Value> {
        let attributes = self.separated("}", |parser| {
            let name = parser.json_string()?;
            parser.expect(":")?;
            Ok(Attribute { name, value: parser.json_value()? })
        })?;
        let repeat = crate::tree::repeats(&attributes).next();
        repeat.map_or(Ok(Value::object(attributes)), Err)
    }

    fn json_string(&mut self) -> Result<Name> {
        self.skip_lines()?;
        let start = self.at;
        if self.peek() != Some('"') {
            return Err(self.unexpected("a key in double quotes"));
        }
        let mut strings = serde_json::Deserializer::from_str(self.rest()).into_iter::<String>();
        let Some(Ok(text)) = strings.next() else {
            let help = if self.eat_while(|c| c != '\n').contains(TYPOGRAPHIC_QUOTES) {
                USE_PLAIN_QUOTES
            } else {
                "it needs a plain closing quote on the same line, and `\\\\` for each backslash"
            };
            return Err(Diagnostic::error(self.since(start), "this is not a JSON string").help(help));
        };
        self.at += strings.byte_offset();
        let span = self.since(start);
        if text.contains(ESCAPED_DOLLAR) { Err(noncharacter(span)) } else { Ok(Name { text, span }) }
    }
}
