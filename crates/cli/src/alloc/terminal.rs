//! The user's terminal, while a command in a task has it.

use std::io::stdin;

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Passes every key through, until it is dropped.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> rustix::io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only when the terminal has gone.
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Rows and columns.
pub(crate) fn size() -> Option<(u16, u16)> {
    tcgetwinsize(stdin()).ok().map(|size| (size.ws_row, size.ws_col))
}

/// Watches the keys for the escape character at the start of a line, followed by a dot.
pub(crate) struct Escape {
    character: u8,
    at_line_start: bool,
    held_back: bool,
}

impl Escape {
    pub(crate) fn new(character: u8) -> Self {
        Self { character, at_line_start: true, held_back: false }
    }

    /// The keys to pass on, or `None` if the user has asked to leave.
    pub(crate) fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::new();
        for &key in keys {
            match std::mem::take(&mut self.held_back) {
                true if key == b'.' => return None,
                true if key != self.character => passed.extend([self.character, key]),
                false if self.at_line_start && key == self.character => self.held_back = true,
                _ => passed.push(key),
            }
            self.at_line_start = matches!(key, b'\r' | b'\n');
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_escape_counts_only_at_the_start_of_a_line() {
        let mut escape = Escape::new(b'~');
        assert_eq!(escape.filter(b"a~.\r~/x\r~~.\r~").unwrap(), b"a~.\r~/x\r~.\r");
        assert_eq!(escape.filter(b"."), None);
    }
}
