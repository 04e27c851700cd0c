//! Quoted strings and heredocs, and the `${...}` and `%{...}` in them.

use super::cursor::{Newlines, Parser, TYPOGRAPHIC_QUOTES, USE_PLAIN_QUOTES, continues_name};
use super::{Expr, ExprKind, Interpolation, Loop, Part, Result, noncharacter};
use crate::text::ESCAPED_DOLLAR;
use crate::{Diagnostic, Span, Value};

/// How many times over the text may be read again after a `${` turned out to open no expression.
const REREADS_MAX: usize = 8;

/// A template before its directives are paired up. Strip markers and indentation work on this form.
enum Piece {
    Part(Part),
    If(Expr, Span),
    For(Loop, Span),
    /// `else`, `endif` or `endfor`.
    Close(String, Span),
}

#[derive(Default)]
struct Pieces {
    done: Vec<Piece>,
    /// Text since the last piece. In a heredoc it is never more than a line, which is as far as a `~` reaches.
    literal: String,
    strip_next: bool,
    /// How many `${` that are not HCL still wait for their `}`.
    foreign_open: usize,
}

impl Pieces {
    fn end_literal(&mut self) {
        let literal = std::mem::take(&mut self.literal);
        let strip = std::mem::take(&mut self.strip_next);
        if !literal.is_empty() {
            self.done.push(Piece::Part(Part::Literal(if strip { literal.trim_start().to_owned() } else { literal })));
        }
    }

    fn push(&mut self, piece: Piece, strip_before: bool, strip_after: bool) {
        self.end_literal();
        if strip_before && let Some(Piece::Part(Part::Literal(literal))) = self.done.last_mut() {
            literal.truncate(literal.trim_end().len());
        }
        self.done.push(piece);
        self.strip_next = strip_after;
    }

    /// Removes the indentation that all lines share. Blank lines do not count, and are left alone.
    fn remove_indentation(&mut self) {
        let mut shared = usize::MAX;
        let mut indented = Vec::new();
        let mut at_line_start = true;
        for piece in &mut self.done {
            let starts_line = std::mem::take(&mut at_line_start);
            match piece {
                Piece::Part(Part::Literal(literal)) => {
                    at_line_start = literal.ends_with('\n');
                    if starts_line && !(at_line_start && literal.trim().is_empty()) {
                        shared = shared.min(literal.chars().take_while(|c| c.is_whitespace()).count());
                        indented.push(literal);
                    }
                }
                _ if starts_line => shared = 0,
                _ => {}
            }
        }
        for literal in indented {
            *literal = literal.chars().skip(shared).collect();
        }
    }
}

impl Parser<'_> {
    pub(super) fn quoted(&mut self) -> Result<Expr> {
        let start = self.at;
        self.eat("\"");
        let mut pieces = Pieces::default();
        loop {
            match self.peek() {
                None | Some('\n') => return Err(self.unclosed_string(start, &pieces)),
                Some('"') if pieces.foreign_open == 0 => break,
                Some('\\') => pieces.literal.push(self.escape()?),
                Some(next) => self.template_step(next, &mut pieces)?,
            }
        }
        self.eat("\"");
        pieces.end_literal();
        self.assemble(pieces, start)
    }

    fn unclosed_string(&self, start: usize, pieces: &Pieces) -> Diagnostic {
        let help = if self.text[start..self.at].contains(TYPOGRAPHIC_QUOTES) {
            USE_PLAIN_QUOTES
        } else if pieces.foreign_open > 0 {
            "a `${` in it has no `}`; for the two characters themselves, write `$${`"
        } else {
            "end it with `\"`; text of several lines needs `\\n` or a heredoc (`<<EOF`)"
        };
        Diagnostic::error(self.since(start), "this string is not closed on its line").help(help)
    }

    fn escape(&mut self) -> Result<char> {
        let start = self.at;
        self.eat("\\");
        let letter = self.peek().filter(|&c| c != '\n');
        self.at += letter.map_or(0, char::len_utf8);
        let escaped = match letter {
            Some('n') => Some('\n'),
            Some('r') => Some('\r'),
            Some('t') => Some('\t'),
            Some('"' | '\\') => letter,
            Some('u') => self.code_point(4),
            Some('U') => self.code_point(8),
            _ => None,
        };
        match escaped {
            Some(ESCAPED_DOLLAR) => Err(noncharacter(self.since(start))),
            Some(escaped) => Ok(escaped),
            None => Err(Diagnostic::error(self.since(start), "this is not an escape sequence")
                .help(r#"write `\\` for a backslash; the others are \n \r \t \" \uNNNN and \UNNNNNNNN"#)),
        }
    }

    fn code_point(&mut self, length: usize) -> Option<char> {
        let digits = self.rest().get(..length).filter(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()))?;
        self.at += length;
        char::from_u32(u32::from_str_radix(digits, 16).ok()?)
    }

    /// Reads a heredoc whose `<<` began at `start`.
    pub(super) fn heredoc(&mut self, start: usize) -> Result<Expr> {
        let indented = self.eat("-");
        let marker = self.name("a word such as EOF to end the heredoc")?.text;
        let opening = self.since(start);
        self.eat_while(|c| c == ' ' || c == '\t');
        if !self.eat("\n") {
            return Err(self.unexpected("the heredoc's text to start on a new line"));
        }
        let mut pieces = Pieces::default();
        while !self.eat_closing_line(&marker) {
            loop {
                let Some(next) = self.peek() else {
                    return Err(Diagnostic::error(opening, "this heredoc never ends")
                        .help(format!("end it with a line that holds only `{marker}`")));
                };
                self.template_step(next, &mut pieces)?;
                if next == '\n' {
                    break;
                }
            }
            pieces.end_literal();
            self.count_part()?;
        }
        if indented {
            pieces.remove_indentation();
        }
        self.assemble(pieces, start)
    }

    fn eat_closing_line(&mut self, marker: &str) -> bool {
        let line = self.rest().split('\n').next().unwrap_or_default();
        line.trim() == marker && self.eat(line)
    }

    /// Reads the character `next`, or the escape or sequence that it starts.
    fn template_step(&mut self, next: char, pieces: &mut Pieces) -> Result<()> {
        match next {
            '$' if self.eat("$${") => pieces.literal.extend([ESCAPED_DOLLAR, '{']),
            '%' if self.eat("%%{") => pieces.literal.push_str("%{"),
            '$' if self.eat("${") => self.interpolation(pieces)?,
            '%' if self.eat("%{") => self.sequence(pieces, Self::directive)?,
            _ => {
                pieces.foreign_open = pieces.foreign_open.saturating_sub(usize::from(next == '}'));
                pieces.literal.push(next);
                self.at += next.len_utf8();
            }
        }
        Ok(())
    }

    /// Reads from after `${` or `%{` to after the `}`.
    fn sequence(&mut self, pieces: &mut Pieces, inside: fn(&mut Self) -> Result<Piece>) -> Result<()> {
        self.count_part()?;
        let outer = std::mem::replace(&mut self.interpolating, true);
        let result = self.nested(Newlines::Ignored, |parser| {
            let strip_before = parser.eat("~");
            let piece = inside(parser)?;
            let strip_after = parser.accept("~")?;
            parser.expect("}")?;
            pieces.push(piece, strip_before, strip_after);
            Ok(())
        });
        self.interpolating = outer;
        result
    }

    /// Reads the expression after `${`. If there is none, as in a shell's `${A:-b}`, the text is kept as a literal.
    fn interpolation(&mut self, pieces: &mut Pieces) -> Result<()> {
        let start = self.at;
        let Err(diagnostic) = self.sequence(pieces, Self::interpolated) else { return Ok(()) };
        let attempt = self.text[start..self.at].trim_start();
        self.reread += self.at - start;
        let meant_as_hcl = attempt.starts_with(['~', '"', '[', '{'])
            || ["var.", "var[", "local.", "local[", "("].iter().any(|sign| attempt.contains(sign));
        if meant_as_hcl || self.is_deepest() || self.is_full() || self.reread > REREADS_MAX * self.text.len() {
            return Err(diagnostic);
        }
        let root = attempt.chars().take_while(|&c| continues_name(c)).collect();
        self.at = start;
        pieces.literal.push_str("${");
        pieces.push(Piece::Part(Part::Foreign { root, diagnostic: Box::new(diagnostic) }), false, false);
        pieces.foreign_open += 1;
        Ok(())
    }

    fn interpolated(&mut self) -> Result<Piece> {
        let start = self.at;
        let expression = self.expression()?;
        self.skip_space()?;
        let stripped = self.text[..start].ends_with('~') || self.peek() == Some('~');
        let inner = if stripped { expression.span } else { self.since(start) };
        Ok(Piece::Part(Part::Interpolation(Interpolation { expression, inner })))
    }

    fn directive(&mut self) -> Result<Piece> {
        const ESCAPE_IT: &str = "for the two characters `%{` themselves, write `%%{`";
        let word = self.name("`if` or `for` after `%{`").map_err(|diagnostic| diagnostic.help(ESCAPE_IT))?;
        match word.text.as_str() {
            "if" => Ok(Piece::If(self.expression()?, word.span)),
            "for" => Ok(Piece::For(self.loop_header()?, word.span)),
            "else" | "endif" | "endfor" => Ok(Piece::Close(word.text, word.span)),
            other => Err(Diagnostic::error(word.span, format!("`{other}` is not a template directive"))
                .help(ESCAPE_IT)
                .suggest(other, ["else", "endif", "endfor"])),
        }
    }

    fn assemble(&mut self, pieces: Pieces, start: usize) -> Result<Expr> {
        let (mut parts, stray) = self.pair_directives(&mut pieces.done.into_iter())?;
        if let Some((word, span)) = stray {
            return Err(Diagnostic::error(span, format!("this `{word}` belongs to no directive")));
        }
        let kind = match (parts.pop(), parts.is_empty()) {
            (None, _) => ExprKind::Literal(Value::string("")),
            (Some(Part::Literal(text)), true) => ExprKind::Literal(Value::string(text)),
            (Some(Part::Interpolation(only)), true) => ExprKind::Wrapped(Box::new(only)),
            (Some(last), _) => {
                parts.push(last);
                ExprKind::Template(parts)
            }
        };
        Ok(Expr { kind, span: self.since(start) })
    }

    /// The parts up to the first closing word that none of them opened, and that word.
    fn pair_directives(&mut self, pieces: &mut std::vec::IntoIter<Piece>) -> Result<(Vec<Part>, Option<Closing>)> {
        let mut parts = Vec::new();
        while let Some(piece) = pieces.next() {
            match (piece, parts.last_mut()) {
                (Piece::Part(Part::Literal(more)), Some(Part::Literal(text))) => text.push_str(&more),
                (Piece::Part(part), _) => parts.push(part),
                (Piece::Close(word, span), _) => return Ok((parts, Some((word, span)))),
                (Piece::For(over, span), _) => {
                    let (body, closing) = self.deeper(|parser| parser.pair_directives(pieces))?;
                    expect_closing(closing, "endfor", span)?;
                    parts.push(Part::For { over, body });
                }
                (Piece::If(condition, span), _) => {
                    let (then, closing) = self.deeper(|parser| parser.pair_directives(pieces))?;
                    let (otherwise, closing) = match closing {
                        Some((word, _)) if word == "else" => self.deeper(|parser| parser.pair_directives(pieces))?,
                        closing => (Vec::new(), closing),
                    };
                    expect_closing(closing, "endif", span)?;
                    parts.push(Part::If { condition, then, otherwise });
                }
            }
        }
        Ok((parts, None))
    }
}

type Closing = (String, Span);

fn expect_closing(closing: Option<Closing>, wanted: &str, opening: Span) -> Result<()> {
    match closing {
        Some((word, _)) if word == wanted => Ok(()),
        Some((word, span)) => {
            Err(Diagnostic::error(span, format!("expected `{wanted}`, found `{word}`")).also(opening, "to close this"))
        }
        None => Err(Diagnostic::error(opening, format!("this directive is never closed by `%{{ {wanted} }}`"))),
    }
}
