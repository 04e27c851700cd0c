//! A line of progress.

use std::time::Instant;

use anyhow::Result;
use unicode_width::UnicodeWidthChar;

use super::Output;
use super::text::harmless;

/// On a terminal it is redrawn in place, with a gauge and the time. Elsewhere each new text is a line.
pub struct LiveLine {
    out: Output,
    began: Instant,
    /// The text that was last written.
    shown: String,
    /// Whether the cursor stands at the end of it.
    is_open: bool,
}

impl LiveLine {
    pub fn new(out: Output) -> Self {
        Self { out, began: Instant::now(), shown: String::new(), is_open: false }
    }

    pub fn show(&mut self, gauge: &str, text: &str) -> Result<()> {
        if !self.out.terminal || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
            let is_new = std::mem::replace(&mut self.shown, text.to_owned()) != text;
            return if is_new { self.out.line(format_args!("  {text}")) } else { Ok(()) };
        }
        let line = harmless(&format!("  {gauge} {:>3}s  {text}", self.began.elapsed().as_secs()), &[]);
        // A line that wraps could not be drawn over.
        let columns = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| size.ws_col.into());
        let mut room: usize = if columns == 0 { 80 } else { columns };
        let fits = |character: &char| {
            room = room.saturating_sub(character.width().unwrap_or(0));
            room > 0
        };
        self.is_open = true;
        self.out.bytes(format!("\r{}\x1b[K", line.chars().take_while(fits).collect::<String>()).as_bytes())
    }

    /// Makes way for other output.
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
