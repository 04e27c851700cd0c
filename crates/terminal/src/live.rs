//! A line of progress.

use std::time::Instant;

use anyhow::Result;
use unicode_width::UnicodeWidthChar;

use crate::sanitize::escape;
use crate::{Output, tty};

const DEFAULT_COLUMNS: usize = 80;

/// A line that a terminal redraws in place, with a gauge and the elapsed time. In a pipe each new text is a line.
pub struct LiveLine {
    out: Output,
    started: Instant,
    last_text: String,
    /// Whether the cursor is still at the end of the line.
    is_open: bool,
}

impl LiveLine {
    pub fn new(out: Output) -> Self {
        Self { out, started: Instant::now(), last_text: String::new(), is_open: false }
    }

    pub fn show(&mut self, gauge: &str, text: &str) -> Result<()> {
        if !self.out.is_terminal() || tty::is_dumb() {
            let is_new = std::mem::replace(&mut self.last_text, text.to_owned()) != text;
            return if is_new { self.out.line(format_args!("  {text}")) } else { Ok(()) };
        }
        let line = escape(&format!("  {gauge} {:>3}s  {text}", self.started.elapsed().as_secs()), &[]);
        // Cut the line to the window's width, since one that wraps cannot be drawn over.
        let mut columns_left = tty::size().map_or(DEFAULT_COLUMNS, |size| size.columns.into());
        let fits = |character: &char| {
            columns_left = columns_left.saturating_sub(character.width().unwrap_or(0));
            columns_left > 0
        };
        self.is_open = true;
        self.out.bytes(format!("\r{}\x1b[K", line.chars().take_while(fits).collect::<String>()).as_bytes())
    }

    /// Erases the line, so that other output can follow.
    pub fn clear(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_open) { self.out.bytes(b"\r\x1b[K") } else { Ok(()) }
    }
}

impl Drop for LiveLine {
    fn drop(&mut self) {
        // The error that ends the command is the one to report.
        let _ = self.clear();
    }
}
