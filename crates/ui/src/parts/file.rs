//! A job's file, with numbered lines.

use maud::{Markup, html};

use super::Tone;

const LINES_MAX: usize = 2000;
const BYTES_MAX: usize = 100_000;
/// A file with no more lines than this is shown whole in place of an excerpt.
const SHORT_LINES: usize = 40;
/// How many lines an excerpt has on each side of a marked one.
const CONTEXT_LINES: usize = 4;

/// A remark beside a line.
pub(crate) struct Mark {
    pub line: usize,
    pub tone: Tone,
    pub words: String,
}

pub(crate) fn file(text: &str) -> Markup {
    let start = &text[..text.floor_char_boundary(BYTES_MAX)];
    html! {
        (lines(start, &[], |number| number <= LINES_MAX))
        @if start.len() < text.len() || start.lines().count() > LINES_MAX {
            p.note { "This is the start of a long file. The editor has all of it." }
        }
    }
}

/// The lines around `marks`.
pub(crate) fn excerpt(text: &str, marks: &[Mark]) -> Markup {
    let is_short = marks.is_empty() || text.lines().count() <= SHORT_LINES;
    lines(text, marks, |number| {
        if is_short {
            number <= SHORT_LINES
        } else {
            marks.iter().any(|mark| mark.line.abs_diff(number) <= CONTEXT_LINES)
        }
    })
}

fn lines(text: &str, marks: &[Mark], is_shown: impl Fn(usize) -> bool) -> Markup {
    html! {
        div.file tabindex="0" {
            ol {
                @for (number, line) in (1..).zip(text.lines()).filter(|&(number, _)| is_shown(number)) {
                    @let mark = marks.iter().find(|mark| mark.line == number);
                    li id={ "L" (number) } value=(number) class={
                        @if let Some(mark) = mark { (mark.tone) }
                        @if number > 1 && !is_shown(number - 1) { " skips" }
                    } {
                        @for (class, piece) in pieces(line) {
                            @if let Some(class) = class { span class=(class) { (piece) } } @else { (piece) }
                        }
                        @if let Some(mark) = mark { em { (mark.words) } }
                    }
                }
            }
        }
    }
}

/// Splits a line into comments, strings, numbers and the rest, for highlighting HCL, JSON and unit files alike.
fn pieces(mut rest: &str) -> impl Iterator<Item = (Option<&'static str>, &str)> {
    std::iter::from_fn(move || {
        let is_word = |c: char| c.is_alphanumeric() || "_-.:/".contains(c);
        let word = rest.find(|c| !is_word(c)).unwrap_or(rest.len());
        let (class, length) = match rest.chars().next()? {
            _ if rest.starts_with('#') || rest.starts_with("//") => (Some("comment"), rest.len()),
            '"' => (Some("string"), string_length(rest)),
            _ if word > 0 && rest[..word].bytes().all(|byte| byte.is_ascii_digit()) => (Some("number"), word),
            first => (None, word.max(first.len_utf8())),
        };
        rest.split_at_checked(length).map(|(piece, after)| {
            rest = after;
            (class, piece)
        })
    })
}

/// The length of the string that starts `text`, up to its closing quote or else the end.
fn string_length(text: &str) -> usize {
    let mut escaped = true;
    let end = text.find(|c| {
        let closes = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        closes
    });
    end.map_or(text.len(), |quote| quote + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_cut_up_and_nothing_is_lost() {
        let line = r##"é2 = ["a\"#", 12, http://x] # "note"##;
        assert_eq!(pieces(line).map(|(_, piece)| piece).collect::<String>(), line);
        let coloured: Vec<_> = pieces(line).filter_map(|(class, piece)| Some((class?, piece))).collect();
        assert_eq!(coloured, [("string", r##""a\"#""##), ("number", "12"), ("comment", "# \"note")]);
    }
}
