//! The standard layout of HCL, which is Nomad's. It changes only the spaces before and between the tokens of a line.

use unicode_segmentation::UnicodeSegmentation;

use crate::syntax::tokens::{Kind, Token, Tokens};
use crate::{Diagnostic, FILE_BYTES_MAX, FileId, Sources, syntax};

const INDENT: &str = "  ";

/// Formats a file, using the line ending of its first line. JSON is returned as it is. Errors point into `sources`.
pub fn format(sources: &mut Sources, name: &str, text: &str) -> Result<String, Vec<Diagnostic>> {
    let file = sources.add(name, text);
    if sources.is_json(file) {
        return syntax::json::parse(sources, file).map(|_| text.to_owned()).map_err(|diagnostic| vec![diagnostic]);
    }
    let mut diagnostics = Vec::new();
    syntax::parse_file(sources, file, &mut diagnostics);
    if !diagnostics.is_empty() {
        return Err(diagnostics);
    }
    let laid_out = lay_out(sources, file).map_err(|diagnostic| vec![diagnostic])?;
    let laid_out = match text.split_once('\n') {
        Some((first, _)) if first.ends_with('\r') => laid_out.replace('\n', "\r\n"),
        // A carriage return that is left here is part of the text. Double it, since reading drops one before `\n`.
        _ => laid_out.replace("\r\n", "\r\r\n"),
    };
    if laid_out.len() > FILE_BYTES_MAX { Err(vec![too_large()]) } else { Ok(laid_out) }
}

fn too_large() -> Diagnostic {
    Diagnostic::general(format!("laid out, the file would be larger than the limit of {} MiB", FILE_BYTES_MAX >> 20))
}

fn lay_out(sources: &Sources, file: FileId) -> Result<String, Diagnostic> {
    let mut tokens = Tokens::new(sources.text(file), file);
    let mut indentation = Indentation::default();
    let mut text = String::new();
    let mut paragraph = Vec::new();
    loop {
        let on_line = std::iter::from_fn(|| tokens.next_in_line().transpose()).collect::<Result<Vec<_>, _>>()?;
        let line = Line::new(&on_line, indentation.of(&on_line));
        let is_last = !tokens.next_line();
        let stands_alone = line.value.is_none() && line.comment.is_none();
        paragraph.push(line);
        if is_last || stands_alone {
            let bytes_left = FILE_BYTES_MAX.checked_sub(text.len()).ok_or_else(too_large)?;
            align(&mut paragraph, |line| &mut line.value, bytes_left)?;
            align(&mut paragraph, |line| &mut line.comment, bytes_left)?;
            text.extend(paragraph.drain(..).map(|line| line.start + "\n"));
        }
        if is_last {
            text.pop();
            return Ok(text);
        }
    }
}

/// For each level of indentation, how many brackets its line left open. A line indents by one step however many it
/// opens.
#[derive(Default)]
struct Indentation(Vec<usize>);

impl Indentation {
    fn of(&mut self, line: &[Token<'_>]) -> usize {
        let before = self.0.len();
        let opened = opened(line);
        if opened > 0 {
            self.0.push(opened.unsigned_abs());
            return before;
        }
        for _ in opened..0 {
            if let Some(open @ 2..) = self.0.pop() {
                self.0.push(open - 1);
            }
        }
        self.0.len()
    }
}

/// A line in its three columns.
struct Line {
    start: String,
    /// From the `=` on, if the value ends on this line.
    value: Option<String>,
    comment: Option<String>,
}

impl Line {
    fn new(tokens: &[Token<'_>], depth: usize) -> Self {
        let (tokens, comment) = match tokens {
            [] => return Self { start: String::new(), value: None, comment: None },
            [code @ .., last] if last.kind == Kind::Comment && !code.is_empty() => (code, Some(last.text.to_owned())),
            _ => (tokens, None),
        };
        let equals = tokens.iter().position(|token| token.text == "=");
        let (start, value) =
            tokens.split_at(equals.filter(|&at| at > 0 && opened(&tokens[at..]) == 0).unwrap_or(tokens.len()));
        Self { start: INDENT.repeat(depth) + &spaced(start), value: value.first().map(|_| spaced(value)), comment }
    }
}

/// Appends one column to each line's `start`, aligned with that of the neighbouring lines.
fn align(
    lines: &mut [Line],
    column: fn(&mut Line) -> &mut Option<String>,
    mut bytes_left: usize,
) -> Result<(), Diagnostic> {
    let mut cells: Vec<_> = lines.iter_mut().map(|line| (column(line).take(), &mut line.start)).collect();
    for run in cells.split_mut(|(cell, _)| cell.is_none()) {
        let widths: Vec<_> = run.iter().map(|(_, start)| start.graphemes(true).count()).collect();
        let widest = widths.iter().copied().max().unwrap_or_default();
        for ((cell, start), width) in run.iter_mut().zip(widths) {
            bytes_left = bytes_left.checked_sub(widest - width).ok_or_else(too_large)?;
            start.push_str(&" ".repeat(widest - width + 1));
            start.extend(cell.take());
        }
    }
    Ok(())
}

fn spaced(tokens: &[Token<'_>]) -> String {
    let mut text = String::new();
    for (position, token) in tokens.iter().enumerate() {
        if let [earlier @ .., left] = &tokens[..position]
            && are_apart(earlier.last(), left, token)
        {
            text.push(' ');
        }
        text.push_str(token.text);
    }
    text
}

/// Whether a space goes between `left` and `right`. `earlier` is the token before `left`.
fn are_apart(earlier: Option<&Token<'_>>, left: &Token<'_>, right: &Token<'_>) -> bool {
    let ends_value = |token: &Token<'_>| token.kind != Kind::Punctuation || bracket(token) < 0;
    match (left.text, right.text) {
        (_, ",") => false,
        (_, "...") => right.follows_space && left.kind == Kind::Word,
        (_, step) if step.starts_with('.') => right.follows_space,
        (",", _) => true,
        (_, "(") if left.kind == Kind::Word => false,
        ("in", _) if earlier.is_some_and(|token| token.kind == Kind::Word) => true,
        (_, "[") if left.kind == Kind::Word || bracket(left) < 0 => false,
        ("-", _) => earlier.is_some_and(ends_value),
        ("!", _) | ("{", "}") => false,
        ("{", _) | (_, "}") => true,
        _ => bracket(left) <= 0 && bracket(right) >= 0,
    }
}

/// How many more brackets `tokens` open than they close.
fn opened(tokens: &[Token<'_>]) -> isize {
    tokens.iter().map(bracket).sum()
}

fn bracket(token: &Token<'_>) -> isize {
    match token.text {
        "{" | "[" | "(" => 1,
        "}" | "]" | ")" => -1,
        _ => 0,
    }
}
