//! Splits a text that is known to parse into the tokens between which the formatter may change spaces.

use super::Result;
use super::cursor::{Parser, continues_name, starts_name};
use crate::FileId;

/// Punctuation of more than one character.
const LONG_PUNCTUATION: [&str; 8] = ["...", "=>", "==", "!=", "<=", ">=", "&&", "||"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A name or a number. Dots stay in it, since `a.b` may be a key, which `a . b` is not.
    Word,
    /// A string or a heredoc, whole. A space within its `${...}` may be meant for a shell.
    Text,
    Punctuation,
    /// `/* ... */`.
    BlockComment,
    /// To the end of the line.
    Comment,
}

#[derive(Clone, Copy)]
pub(crate) struct Token<'a> {
    pub(crate) kind: Kind,
    pub(crate) text: &'a str,
    pub(crate) follows_space: bool,
}

pub(crate) struct Tokens<'a>(Parser<'a>);

impl<'a> Tokens<'a> {
    pub(crate) fn new(text: &'a str, file: FileId) -> Self {
        Self(Parser::new(text, file))
    }

    /// Goes on to the next line, if there is one.
    pub(crate) fn next_line(&mut self) -> bool {
        self.0.eat("\n")
    }

    /// `None` at the end of a line.
    pub(crate) fn next_in_line(&mut self) -> Result<Option<Token<'a>>> {
        let parser = &mut self.0;
        let follows_space = !parser.eat_while(|c| c == ' ' || c == '\t').is_empty();
        let start = parser.at;
        let Some(first) = parser.peek().filter(|&c| c != '\n') else { return Ok(None) };
        let kind = parser.token(first)?;
        Ok(Some(Token { kind, text: &parser.text[start..parser.at], follows_space }))
    }
}

impl Parser<'_> {
    fn token(&mut self, first: char) -> Result<Kind> {
        let start = self.at;
        let rest = self.rest();
        if first == '"' {
            self.quoted().map(|_| Kind::Text)
        } else if !rest.starts_with("<<<") && self.eat("<<") {
            self.heredoc(start).map(|_| Kind::Text)
        } else if self.eat("#") || self.eat("//") {
            self.eat_while(|c| c != '\n');
            Ok(Kind::Comment)
        } else if self.eat("/*") {
            self.at += self.rest().find("*/").map_or(0, |length| length + 2);
            Ok(Kind::BlockComment)
        } else if LONG_PUNCTUATION.iter().any(|punctuation| self.eat(punctuation)) {
            Ok(Kind::Punctuation)
        } else if first.is_ascii_digit() {
            self.number().map(|_| Kind::Word)
        } else if starts_name(first) || first == '.' {
            while self.eat_while(|c| continues_name(c) || c == '.').ends_with('.') && self.eat("*") {
                if self.peek() != Some('.') {
                    break;
                }
            }
            Ok(Kind::Word)
        } else {
            self.at += first.len_utf8();
            Ok(Kind::Punctuation)
        }
    }
}
