//! Escapes the characters with which a task's output or a job's name could act on the user's terminal.

/// Control characters, and those that break or reorder a line.
fn acts_on_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces those characters in JSON with `\u` escapes. serde_json has escaped all below a space already, except the
/// line breaks of its own layout, and the others can occur only inside a string.
pub(crate) fn escape_json(json: &str) -> String {
    let mut result = String::with_capacity(json.len());
    for c in json.chars() {
        if c > ' ' && acts_on_terminal(c) {
            result += &format!("\\u{:04x}", u32::from(c));
        } else {
            result.push(c);
        }
    }
    result
}

/// The text with each character that would act on a terminal escaped, except those in `kept`.
pub(crate) fn escape(text: &str, kept: &[char]) -> String {
    let mut result = String::with_capacity(text.len());
    for c in text.chars() {
        if acts_on_terminal(c) && !kept.contains(&c) { result.extend(c.escape_default()) } else { result.push(c) }
    }
    result
}

/// As [`escape`], but sequences that only set a colour are kept, or dropped without `colour`.
pub(crate) fn escape_except_colour(text: &str, colour: bool) -> String {
    const START: &str = "\x1b[";
    let mut pieces = text.split(START);
    let mut result = escape(pieces.next().unwrap_or_default(), &['\n', '\t']);
    let mut coloured = false;
    for piece in pieces {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix('m');
        match rest {
            Some(rest) if colour => result.extend([START, &piece[..piece.len() - rest.len()]]),
            Some(_) => {}
            None => result += &escape(START, &[]),
        }
        coloured |= colour && rest.is_some();
        result += &escape(rest.unwrap_or(piece), &['\n', '\t']);
    }
    if coloured { result + "\x1b[0m" } else { result }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(escape("é\x1b]0;x\x07\r\n\u{9b}\u{202e}", &['\n']), "é\\u{1b}]0;x\\u{7}\\r\n\\u{9b}\\u{202e}");
    }

    #[test]
    fn json_keeps_its_meaning_without_them() {
        let value = serde_json::json!({"\u{7f}": "é\u{9b}2J\u{202e}\x1b\\"});
        let text = escape_json(&value.to_string());
        assert_eq!(text, r#"{"\u007f":"é\u009b2J\u202e\u001b\\"}"#);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), value);
    }

    #[test]
    fn a_task_may_colour_its_own_line_and_do_nothing_else() {
        let line = "\x1b[1;31mred\x1b[2J";
        assert_eq!(escape_except_colour(line, true), "\x1b[1;31mred\\u{1b}[2J\x1b[0m");
        assert_eq!(escape_except_colour(line, false), "red\\u{1b}[2J");
    }
}
