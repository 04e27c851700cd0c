//! The parser's position in the text, and the primitives that advance it.

use super::{NESTING_MAX, Result};
use crate::{Diagnostic, FileId, Name, Span};

pub(super) const TYPOGRAPHIC_QUOTES: [char; 7] = ['“', '”', '„', '‘', '’', '«', '»'];
pub(super) const USE_PLAIN_QUOTES: &str =
    "word processors and web pages put in typographic quotes; replace them with plain \" quotes";

/// The most values, names and heredoc lines in one file. Each takes far more memory than its text.
const PARTS_MAX: usize = 500_000;
/// Names are compared and copied freely, so they are kept short.
const NAME_BYTES_MAX: usize = 1024;

/// What a newline means where the parser is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Newlines {
    EndExpressions,
    Ignored,
}

pub(super) struct Parser<'a> {
    pub(super) text: &'a str,
    pub(super) at: usize,
    /// Errors that the parser recovered from.
    pub(super) diagnostics: Vec<Diagnostic>,
    /// Whether the parser is within `${...}`. A comment there must follow white space, since a shell's `${A#x}` and
    /// `${A//x/y}` hold none.
    pub(super) interpolating: bool,
    /// How many bytes were read as an expression and then again as text.
    pub(super) reread: usize,
    file: FileId,
    depth: usize,
    parts: usize,
    newlines: Newlines,
}

impl<'a> Parser<'a> {
    pub(super) fn new(text: &'a str, file: FileId) -> Self {
        let newlines = Newlines::EndExpressions;
        Self {
            text,
            at: 0,
            diagnostics: Vec::new(),
            interpolating: false,
            reread: 0,
            file,
            depth: 0,
            parts: 0,
            newlines,
        }
    }

    pub(super) fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub(super) fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub(super) fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        if found {
            self.at += token.len();
        }
        found
    }

    pub(super) fn eat_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let length = rest.find(|c| !wanted(c)).unwrap_or(rest.len());
        self.at += length;
        &rest[..length]
    }

    /// Takes `token` if it comes next after any space, and otherwise stays in place so that spans end tightly.
    pub(super) fn accept(&mut self, token: &str) -> Result<bool> {
        let before = self.at;
        self.skip_space()?;
        let found = self.eat(token) && !self.is_within_name(token);
        if !found {
            self.at = before;
        }
        Ok(found)
    }

    /// Whether `token`, just read, is only the start of a longer name.
    fn is_within_name(&self, token: &str) -> bool {
        token.starts_with(starts_name) && self.rest().starts_with(continues_name)
    }

    pub(super) fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token)? {
            return Ok(());
        }
        self.skip_space()?;
        Err(self.unexpected(&format!("`{token}`")))
    }

    pub(super) fn name(&mut self, wanted: &str) -> Result<Name> {
        self.skip_space()?;
        let start = self.at;
        if !self.rest().starts_with(starts_name) {
            return Err(self.unexpected(wanted));
        }
        let text = self.eat_while(continues_name).to_owned();
        if text.len() > NAME_BYTES_MAX {
            return Err(Diagnostic::error(
                self.since(start),
                format!("a name may have at most {NAME_BYTES_MAX} bytes"),
            ));
        }
        Ok(Name { text, span: self.since(start) })
    }

    pub(super) fn count_part(&mut self) -> Result<()> {
        self.parts += 1;
        if self.is_full() {
            return Err(Diagnostic::error(
                self.since(self.at),
                format!("the file has more than the limit of {PARTS_MAX} values"),
            ));
        }
        Ok(())
    }

    pub(super) fn is_full(&self) -> bool {
        self.parts > PARTS_MAX
    }

    pub(super) fn skip_space(&mut self) -> Result<()> {
        self.skip(self.newlines)
    }

    pub(super) fn skip_lines(&mut self) -> Result<()> {
        self.skip(Newlines::Ignored)
    }

    fn skip(&mut self, newlines: Newlines) -> Result<()> {
        loop {
            self.eat_while(|c| match c {
                ' ' | '\t' => true,
                '\n' => newlines == Newlines::Ignored,
                _ => false,
            });
            let start = self.at;
            if self.interpolating && !self.text[..start].ends_with(char::is_whitespace) {
                return Ok(());
            }
            if self.eat("#") || self.eat("//") {
                // In a file whose lines end in CR alone, the first comment would silently take in all the rest.
                let after_sign = self.at;
                if let Some(length) = self.eat_while(|c| c != '\n').trim_end().find('\r') {
                    self.at = after_sign + length;
                    return Err(self.unexpected("the end of the line"));
                }
            } else if self.eat("/*") {
                let Some(length) = self.rest().find("*/") else {
                    let opening = self.since(start);
                    self.at = self.text.len();
                    return Err(Diagnostic::error(opening, "this comment is never closed by `*/`"));
                };
                self.at += length + 2;
            } else {
                return Ok(());
            }
        }
    }

    /// Runs `parse` one level deeper. Every recursion goes through here, which is what bounds the stack.
    pub(super) fn nested<T>(&mut self, newlines: Newlines, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.is_deepest() {
            return Err(Diagnostic::error(self.since(self.at), format!("this nests more than {NESTING_MAX} deep")));
        }
        let outer = std::mem::replace(&mut self.newlines, newlines);
        self.depth += 1;
        let result = parse(self);
        self.depth -= 1;
        self.newlines = outer;
        result
    }

    pub(super) fn is_deepest(&self) -> bool {
        self.depth == NESTING_MAX
    }

    pub(super) fn deeper<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.nested(self.newlines, parse)
    }

    pub(super) fn since(&self, start: usize) -> Span {
        self.span(start, self.at)
    }

    pub(super) fn span(&self, start: usize, end: usize) -> Span {
        Span { file: self.file, start, end }
    }

    pub(super) fn unexpected(&self, wanted: &str) -> Diagnostic {
        let next = self.peek();
        let (found, help) = match next {
            None => ("the end of the text".to_owned(), None),
            Some('\n') => ("the end of the line".to_owned(), None),
            Some('\'') => ("`'`".to_owned(), Some("strings are written in \"double quotes\"")),
            Some('\r') => ("a carriage return".to_owned(), Some("save the file with LF or CRLF line endings")),
            Some('\0') => ("a NUL byte".to_owned(), Some("the file may be UTF-16: save it as UTF-8")),
            Some(c) if TYPOGRAPHIC_QUOTES.contains(&c) => {
                (format!("the typographic quote {c}"), Some(USE_PLAIN_QUOTES))
            }
            Some(c) if c.is_ascii_graphic() || c.is_alphanumeric() => (format!("`{c}`"), None),
            Some(c) if c.is_whitespace() => {
                (format!("the unusual space U+{:04X}", u32::from(c)), Some("replace it with an ordinary space"))
            }
            Some(c) => (format!("the character U+{:04X}", u32::from(c)), None),
        };
        let span = self.span(self.at, self.at + next.map_or(0, char::len_utf8));
        let mut diagnostic = Diagnostic::error(span, format!("expected {wanted}, found {found}"));
        diagnostic.help = help.map(str::to_owned);
        diagnostic
    }
}

pub(super) fn starts_name(c: char) -> bool {
    c.is_alphabetic() || c == '_'
}

pub(super) fn continues_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '-'
}
