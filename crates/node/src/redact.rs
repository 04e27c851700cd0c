//! Takes filled-in values out of what other programs say.
//!
//! The node's own messages print a [`Filled`] as it was written. Docker, git and a task's checks are given its value,
//! and may quote that.

use drover_model::job::interpolate::Filled;

/// A shorter text is no secret, and would be found inside other words.
const SECRET_BYTES_MIN: usize = 4;

/// Each value, the longest first, and how the job writes it.
#[derive(Clone, Default)]
pub(crate) struct Redactor(Vec<(String, String)>);

impl Redactor {
    pub(crate) fn add(&mut self, value: &str, written: &str) {
        if value == written {
            return;
        }
        // A program may trim or escape what it quotes.
        let escaped = format!("{value:?}");
        let forms = [value, value.trim(), &escaped[1..escaped.len() - 1]];
        for form in forms.into_iter().filter(|form| form.len() >= SECRET_BYTES_MIN) {
            let position = self.0.partition_point(|(known, _)| known.len() >= form.len());
            if self.0[..position].last().is_none_or(|(known, _)| known != form) {
                self.0.insert(position, (form.to_owned(), written.to_owned()));
            }
        }
    }

    pub(crate) fn add_filled(&mut self, text: &Filled) {
        self.add(text.expose(), &text.to_string());
    }

    pub(crate) fn extend(&mut self, other: Self) {
        other.0.iter().for_each(|(value, written)| self.add(value, written));
    }

    /// It makes one pass, so that no value is looked for in what has replaced another.
    pub(crate) fn as_written(&self, message: &str) -> String {
        let quoted: Vec<_> = self.0.iter().filter(|(value, _)| message.contains(value)).collect();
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
}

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
