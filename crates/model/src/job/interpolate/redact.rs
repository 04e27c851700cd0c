//! Takes filled-in values out of what other programs say.
//!
//! drover's own messages print a [`Filled`] as it was written. Docker, git and a task's checks are given its value,
//! and may quote that.

use std::fmt;

use super::Filled;

/// A shorter text is no secret, and would be found inside other words.
const SECRET_BYTES_MIN: usize = 4;

/// Replaces secret values in a message by the way that the job writes them.
#[derive(Clone, Default)]
pub struct Redactor {
    /// Each value with its written form, the longest value first.
    replacements: Vec<(String, String)>,
}

impl Redactor {
    /// Has `value` replaced by `written` from now on.
    pub fn add(&mut self, value: &str, written: &str) {
        if value == written {
            return;
        }
        // A program may trim or escape what it quotes.
        let escaped = format!("{value:?}");
        let forms = [value, value.trim(), &escaped[1..escaped.len() - 1]];
        for form in forms.into_iter().filter(|form| form.len() >= SECRET_BYTES_MIN) {
            let position = self.replacements.partition_point(|(known, _)| known.len() >= form.len());
            if self.replacements[..position].last().is_none_or(|(known, _)| known != form) {
                self.replacements.insert(position, (form.to_owned(), written.to_owned()));
            }
        }
    }

    pub fn add_filled(&mut self, text: &Filled) {
        self.add(text.expose(), &text.written);
    }

    pub fn extend(&mut self, other: Self) {
        for (value, written) in &other.replacements {
            self.add(value, written);
        }
    }

    /// Redacts a message in one pass, so that no value is looked for in the text that has replaced another.
    pub fn as_written(&self, message: &str) -> String {
        let quoted: Vec<_> = self.replacements.iter().filter(|(value, _)| message.contains(value)).collect();
        let mut redacted = String::with_capacity(message.len());
        let mut rest = message;
        while let Some(first) = rest.chars().next() {
            let (taken, shown) = match quoted.iter().find(|(value, _)| rest.starts_with(value)) {
                Some((value, written)) => (value.len(), written.as_str()),
                None => (first.len_utf8(), &rest[..first.len_utf8()]),
            };
            redacted.push_str(shown);
            rest = &rest[taken..];
        }
        redacted
    }

    /// Wraps an error that may quote a secret, so that it can be printed safely.
    pub fn wrap<E>(&self, error: E) -> Redacted<E> {
        Redacted { error, redactor: self.clone() }
    }
}

/// An error whose text passes through a [`Redactor`] however it is printed. It gives no `source`, which would not.
pub struct Redacted<E> {
    error: E,
    redactor: Redactor,
}

impl<E: fmt::Display> fmt::Display for Redacted<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redactor.as_written(&self.error.to_string()))
    }
}

impl<E: fmt::Display> fmt::Debug for Redacted<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<E: fmt::Display> std::error::Error for Redacted<E> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_replaced_once_whether_it_is_plain_escaped_or_part_of_a_longer_one() {
        let mut redactor = Redactor::default();
        for (value, written) in [("word", "${A}"), ("a \"word\"\n", "${secret.word}"), ("1", "${B}")] {
            redactor.add(value, written);
        }
        let message = r#"é word 1, a "word", "a \"word\"\n""#;
        assert_eq!(redactor.as_written(message), r#"é ${A} 1, ${secret.word}, "${secret.word}""#);
    }
}
