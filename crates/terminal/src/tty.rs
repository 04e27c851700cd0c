//! The user's terminal as a device.

use std::io;

use terminal_size::{Height, Width};

/// Passes every key through, until it is dropped.
pub struct RawMode(());

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        crossterm::terminal::enable_raw_mode().map(Self)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Restoring the mode fails only when the terminal has gone.
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

/// The size of a terminal's window, in characters.
#[derive(Clone, Copy, PartialEq)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// `None` if no standard stream is a terminal that knows its size.
pub fn size() -> Option<Size> {
    terminal_size::terminal_size().map(|(Width(columns), Height(rows))| Size { rows, columns })
}

/// Whether the terminal can neither colour text nor move its cursor.
pub fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|term| term == "dumb")
}

/// Watches the keys for the escape character at the start of a line, followed by a dot.
pub struct Escape {
    character: u8,
    at_line_start: bool,
    held_back: bool,
}

impl Escape {
    pub fn new(character: u8) -> Self {
        Self { character, at_line_start: true, held_back: false }
    }

    /// The keys to pass on, or `None` if the user has asked to leave.
    pub fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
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
