//! A template's text to tokens.

use super::{Literal, Position};
use crate::Error;
use crate::state::Message;

#[derive(Clone, PartialEq)]
pub(super) enum Token<'a> {
    Text(&'a str),
    Open,
    Close,
    Word(&'a str),
    Variable(&'a str),
    /// `.Name`, and whether it touches what comes before it.
    Field(&'a str, bool),
    Literal(Literal),
    Punctuation(&'static str),
    End,
}

const PUNCTUATION: [&str; 7] = [":=", "=", "|", "(", ")", ",", "."];
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

pub(super) struct Lexer<'a> {
    rest: &'a str,
    at: Position,
    delimiters: (&'a str, &'a str),
    /// Where the action that is being read began.
    inside: Option<Position>,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str, left: &'a str, right: &'a str) -> Self {
        Self { rest: text, at: Position { line: 1, column: 1 }, delimiters: (left, right), inside: None }
    }

    pub(super) fn next(&mut self) -> Result<(Position, Token<'a>), Error> {
        loop {
            let at = self.at;
            let (left, _) = self.delimiters;
            if let Some(opened) = self.inside {
                return self.in_action(opened);
            } else if self.rest.is_empty() {
                return Ok((at, Token::End));
            } else if !self.rest.starts_with(left) {
                let text = self.take(self.rest.find(left).unwrap_or(self.rest.len()));
                let is_trimmed = self.rest.strip_prefix(left).is_some_and(starts_with_trim);
                return Ok((at, Token::Text(if is_trimmed { text.trim_end_matches(SPACE) } else { text })));
            }
            self.take(left.len());
            self.take(if starts_with_trim(self.rest) { 2 } else { 0 });
            if !self.rest.starts_with("/*") {
                self.inside = Some(at);
                return Ok((at, Token::Open));
            }
            let length = self.rest[2..].find("*/").ok_or_else(|| at.error("this comment is never closed"))?;
            self.take(length + 4);
            if !self.close() {
                return Err(self.at.error("a comment must end right at the closing delimiter"));
            }
        }
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        for c in taken.chars() {
            let Position { line, column } = self.at;
            self.at =
                if c == '\n' { Position { line: line + 1, column: 1 } } else { Position { line, column: column + 1 } };
        }
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()))
    }

    /// Consumes the closing delimiter, if that is next.
    fn close(&mut self) -> bool {
        let right = self.delimiters.1;
        let trim = self.rest.strip_prefix(SPACE).and_then(|rest| rest.strip_prefix('-'));
        if trim.is_some_and(|rest| rest.starts_with(right)) {
            self.take(2 + right.len());
            self.take_while(|c| SPACE.contains(&c));
        } else if self.rest.starts_with(right) {
            self.take(right.len());
        } else {
            return false;
        }
        self.inside = None;
        true
    }

    fn in_action(&mut self, opened: Position) -> Result<(Position, Token<'a>), Error> {
        let mut touches = true;
        loop {
            let at = self.at;
            if self.close() {
                return Ok((at, Token::Close));
            }
            match self.rest.chars().next() {
                None => return Err(opened.error(format_args!("this action has no closing `{}`", self.delimiters.1))),
                Some(c) if SPACE.contains(&c) => {
                    self.take(1);
                    touches = false;
                }
                Some(c) => return self.token(c, touches).map(|token| (at, token)).map_err(|message| at.error(message)),
            }
        }
    }

    fn token(&mut self, first: char, touches: bool) -> Result<Token<'a>, Message> {
        let in_name = |c: char| c.is_alphanumeric() || c == '_';
        let second = self.rest.chars().nth(1).unwrap_or(' ');
        Ok(match first {
            '"' => Token::Literal(Literal::Bytes(self.quoted('"')?)),
            '\'' => Token::Literal(character(&self.quoted('\'')?)?),
            '`' => {
                let length = self.rest[1..].find('`').ok_or("this string is never closed")?;
                Token::Literal(Literal::Bytes(self.take(length + 2)[1..=length].replace('\r', "").into_bytes()))
            }
            '$' => {
                self.take(1);
                Token::Variable(self.take_while(in_name))
            }
            '0'..='9' => Token::Literal(self.number()?),
            '.' | '-' | '+' if second.is_ascii_digit() => Token::Literal(self.number()?),
            '.' if in_name(second) => {
                self.take(1);
                Token::Field(self.take_while(in_name), touches)
            }
            _ if in_name(first) => match self.take_while(in_name) {
                "nil" => Token::Literal(Literal::Nil),
                word @ ("true" | "false") => Token::Literal(Literal::Bool(word == "true")),
                word => Token::Word(word),
            },
            '-' if touches => {
                return Err(
                    "a name cannot hold `-`: write `index . \"a-b\"`, or a space before a `-` that trims".into()
                );
            }
            _ => {
                let punctuation = PUNCTUATION.into_iter().find(|punctuation| self.rest.starts_with(punctuation));
                let punctuation = punctuation.ok_or_else(|| format!("{first:?} has no meaning in an action"))?;
                self.take(punctuation.len());
                Token::Punctuation(punctuation)
            }
        })
    }

    fn number(&mut self) -> Result<Literal, Message> {
        let bytes = self.rest.as_bytes();
        let goes_on = |&i: &usize| {
            let is_exponent_sign = b"+-".contains(&bytes[i]) && b"eE".contains(&bytes[i - 1]);
            bytes[i].is_ascii_alphanumeric() || b"._".contains(&bytes[i]) || is_exponent_sign
        };
        let written = self.take(1 + (1..bytes.len()).take_while(goes_on).count());
        let text = written.replace('_', "").to_lowercase();
        let (sign, digits) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |digits| (-1, digits));
        let prefixes = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8), ("", 10)].into_iter();
        let integer =
            prefixes.filter_map(|(prefix, radix)| u64::from_str_radix(digits.strip_prefix(prefix)?, radix).ok());
        let integer = integer.map(|number| Literal::Int(sign * i128::from(number))).next();
        integer.or_else(|| text.parse().ok().map(Literal::Float)).ok_or_else(|| format!("{written} is not a number"))
    }

    fn quoted(&mut self, quote: char) -> Result<Vec<u8>, Message> {
        let mut bytes = Vec::new();
        self.take(1);
        loop {
            bytes.extend(self.take_while(|c| ![quote, '\\', '\n'].contains(&c)).as_bytes());
            match self.take(self.rest.len().min(1)) {
                "\\" => self.escape(&mut bytes).ok_or("this string has a `\\` escape that Go does not know")?,
                "" | "\n" => return Err("this string is never closed".into()),
                _ => return Ok(bytes),
            }
        }
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<()> {
        let first = self.rest.chars().next()?;
        let (skip, digits, radix) = match first {
            'x' => (1, 2, 16),
            'u' => (1, 4, 16),
            'U' => (1, 8, 16),
            '0'..='7' => (0, 3, 8),
            _ => {
                bytes.push(b"\x07\x08\x0c\n\r\t\x0b\\'\""["abfnrtv\\'\"".find(first)?]);
                self.take(1);
                return Some(());
            }
        };
        let code = u32::from_str_radix(self.rest.get(skip..skip + digits)?, radix).ok()?;
        self.take(skip + digits);
        match digits {
            4.. => bytes.extend(char::from_u32(code)?.to_string().as_bytes()),
            _ => bytes.push(code.try_into().ok()?),
        }
        Some(())
    }
}

fn starts_with_trim(text: &str) -> bool {
    text.strip_prefix('-').is_some_and(|rest| rest.starts_with(SPACE))
}

fn character(bytes: &[u8]) -> Result<Literal, &'static str> {
    match String::from_utf8_lossy(bytes).chars().collect::<Vec<_>>()[..] {
        [only] => Ok(Literal::Int(u32::from(only).into())),
        _ => Err("single quotes hold one character: write a string in double quotes"),
    }
}
