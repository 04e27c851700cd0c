//! Standard output and standard error.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read, Write};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};

use crate::FactsLayout;
use crate::sanitize::{escape, escape_except_colour, escape_json};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// The colour of the label before the lines of the task with this number.
pub fn label_style(number: usize) -> Style {
    const COLOURS: [AnsiColor; 4] = [AnsiColor::Cyan, AnsiColor::Magenta, AnsiColor::Blue, AnsiColor::Yellow];
    COLOURS[number % COLOURS.len()].on_default()
}

/// A longer line of a task's output is shown in parts.
const LINE_BYTES_MAX: u64 = 64 << 10;

/// Whether output is coloured.
#[derive(Clone, Copy, PartialEq)]
pub enum ColourMode {
    Always,
    Never,
    OnTerminal,
}

/// The output cannot be written, so the command should end whatever it is doing.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the output")]
pub struct WriteError(#[source] io::Error);

impl WriteError {
    pub fn is_closed_pipe(&self) -> bool {
        self.0.kind() == io::ErrorKind::BrokenPipe
    }
}

/// Standard output or standard error.
#[derive(Clone, Copy)]
pub struct Output {
    is_stderr: bool,
    terminal: bool,
    colour: bool,
    pub(crate) layout: FactsLayout,
}

impl Output {
    pub fn stdout(colour: ColourMode, layout: FactsLayout) -> Self {
        Self::new(false, io::stdout().is_terminal(), colour, layout)
    }

    pub fn stderr(colour: ColourMode, layout: FactsLayout) -> Self {
        Self::new(true, io::stderr().is_terminal(), colour, layout)
    }

    fn new(is_stderr: bool, terminal: bool, colour: ColourMode, layout: FactsLayout) -> Self {
        let colour = match colour {
            ColourMode::Always => true,
            ColourMode::Never => false,
            ColourMode::OnTerminal => terminal,
        };
        Self { is_stderr, terminal, colour, layout }
    }

    pub fn is_terminal(self) -> bool {
        self.terminal
    }

    pub fn clear_screen(self) -> Result<()> {
        self.bytes(b"\x1b[H\x1b[J")
    }

    pub fn line(self, text: impl Display) -> Result<()> {
        self.styled(PLAIN, text)
    }

    /// Writes each item on a line of its own.
    pub fn lines(self, lines: impl IntoIterator<Item = impl Display>) -> Result<()> {
        lines.into_iter().try_for_each(|line| self.line(line))
    }

    pub fn styled(self, style: Style, text: impl Display) -> Result<()> {
        self.write_line(&self.paint(style, &escape(&text.to_string(), &['\n', '\t'])))
    }

    pub fn heading(self, text: impl Display) -> Result<()> {
        self.styled(BOLD, format_args!("\n{text}"))
    }

    pub fn error(self, text: impl Display) -> Result<()> {
        self.labelled(BAD.bold(), "error:", text)
    }

    pub fn warning(self, text: impl Display) -> Result<()> {
        self.labelled(WARN.bold(), "warning:", text)
    }

    /// Writes a line that starts with a label in `style`.
    pub fn labelled(self, style: Style, label: &str, text: impl Display) -> Result<()> {
        let label = self.paint(style, &escape(label, &[]));
        self.write_line(&format!("{label} {}", escape(&text.to_string(), &['\n', '\t'])))
    }

    /// Shows mistakes in a file, as `render` lays them out.
    pub fn diagnostics(self, render: impl FnOnce(drover_hcl::Colour) -> String) -> Result<()> {
        let text = render(if self.colour { drover_hcl::Colour::Ansi } else { drover_hcl::Colour::Plain });
        if text.is_empty() { Ok(()) } else { self.write_line(&escape_except_colour(&text, self.colour)) }
    }

    pub fn json(self, value: &impl serde::Serialize) -> Result<()> {
        self.write_line(&escape_json(&serde_json::to_string_pretty(value)?))
    }

    pub fn json_line(self, value: &impl serde::Serialize) -> Result<()> {
        self.write_line(&escape_json(&serde_json::to_string(value)?))
    }

    /// Copies what a task wrote: byte for byte, except to a terminal, which gets only text and colours.
    pub fn copy(self, mut source: impl BufRead) -> Result<()> {
        if self.terminal {
            return self.copy_lines(source, PLAIN, "");
        }
        loop {
            let chunk = source.fill_buf().context("the transfer broke off")?;
            if chunk.is_empty() {
                return Ok(());
            }
            self.bytes(chunk)?;
            let length = chunk.len();
            source.consume(length);
        }
    }

    /// Copies what a task wrote, with `label` before each line.
    pub fn copy_lines(self, mut source: impl BufRead, style: Style, label: &str) -> Result<()> {
        let label = self.paint(style, &escape(label, &[]));
        let mut line = Vec::new();
        while source.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line).context("the transfer broke off")? > 0 {
            let text = String::from_utf8_lossy(&line);
            self.write_line(
                &(label.clone() + &escape_except_colour(text.trim_end_matches(['\r', '\n']), self.colour)),
            )?;
            line.clear();
        }
        Ok(())
    }

    /// Writes bytes as they are. For files and interactive sessions only.
    pub fn bytes(self, bytes: &[u8]) -> Result<()> {
        let write = |stream: &mut dyn Write| stream.write_all(bytes).and_then(|()| stream.flush());
        let written = if self.is_stderr { write(&mut io::stderr().lock()) } else { write(&mut io::stdout().lock()) };
        Ok(written.map_err(WriteError)?)
    }

    pub(crate) fn paint(self, style: Style, escaped: &str) -> String {
        if self.colour { format!("{style}{escaped}{style:#}") } else { escaped.to_owned() }
    }

    pub(crate) fn write_line(self, line: &str) -> Result<()> {
        self.bytes(format!("{line}\n").as_bytes())
    }
}
