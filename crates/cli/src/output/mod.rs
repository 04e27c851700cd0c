//! Output for people. All text goes through here, where its control characters are disarmed.

mod format;
mod live;
mod table;
mod template;
mod text;

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::styling::{AnsiColor, Style};

pub use format::{Format, Listing};
pub use live::LiveLine;
pub use table::{Facts, Table};
pub use template::Template;
pub use text::{Detail, counted, rounded, short, span};

use super::link::Name;
use super::variable;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARY: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// The colour of the label before the lines of the task with this number.
pub fn label_style(number: usize) -> Style {
    const COLOURS: [AnsiColor; 4] = [AnsiColor::Cyan, AnsiColor::Magenta, AnsiColor::Blue, AnsiColor::Yellow];
    COLOURS[number % COLOURS.len()].on_default()
}

/// A longer line of a task's output is shown in parts.
const LINE_BYTES_MAX: u64 = 64 << 10;

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct ColourChoice {
    /// Never use colour
    #[arg(long, global = true, hide_short_help = true)]
    no_color: bool,
    /// Use colour even when not on a terminal
    #[arg(long, global = true, hide_short_help = true)]
    force_color: bool,
}

impl ColourChoice {
    fn allows(&self, terminal: bool) -> bool {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let forced = self.force_color || variable("CLI_FORCE_COLOR").is_some();
        let unwanted = is_set("NO_COLOR") || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        !self.no_color && variable("CLI_NO_COLOR").is_none() && (forced || (terminal && !unwanted))
    }
}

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
    pub name: Name,
}

impl Output {
    pub fn stdout(choice: &ColourChoice, name: Name) -> Self {
        let terminal = io::stdout().is_terminal();
        Self { is_stderr: false, terminal, colour: choice.allows(terminal), name }
    }

    pub fn stderr(choice: &ColourChoice, name: Name) -> Self {
        let terminal = io::stderr().is_terminal();
        Self { is_stderr: true, terminal, colour: choice.allows(terminal), name }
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

    pub fn styled(self, style: Style, text: impl Display) -> Result<()> {
        self.painted(&self.paint(style, &text::harmless(&text.to_string(), &['\n', '\t'])))
    }

    pub fn heading(self, text: impl Display) -> Result<()> {
        self.styled(BOLD, format_args!("\n{text}"))
    }

    pub fn error(self, text: impl Display) -> Result<()> {
        self.labelled(BAD.bold(), "error:", text)
    }

    pub fn warning(self, text: impl Display) -> Result<()> {
        self.labelled(WARY.bold(), "warning:", text)
    }

    pub fn labelled(self, style: Style, label: &str, text: impl Display) -> Result<()> {
        let (label, text) = (text::harmless(label, &[]), text::harmless(&text.to_string(), &['\n', '\t']));
        self.painted(&format!("{} {text}", self.paint(style, &label)))
    }

    /// Shows mistakes in a file, as `render` lays them out.
    pub fn diagnostics(self, render: impl FnOnce(drover_hcl::Colour) -> String) -> Result<()> {
        let text = render(if self.colour { drover_hcl::Colour::Ansi } else { drover_hcl::Colour::Plain });
        if text.is_empty() { Ok(()) } else { self.painted(&text::harmless_but_coloured(&text, self.colour)) }
    }

    pub fn json(self, value: &impl serde::Serialize) -> Result<()> {
        self.painted(&text::harmless_json(&serde_json::to_string_pretty(value)?))
    }

    pub fn json_line(self, value: &impl serde::Serialize) -> Result<()> {
        self.painted(&text::harmless_json(&serde_json::to_string(value)?))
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
        let label = self.paint(style, &text::harmless(label, &[]));
        let mut line = Vec::new();
        while source.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line).context("the transfer broke off")? > 0 {
            let text = String::from_utf8_lossy(&line);
            self.painted(
                &(label.clone() + &text::harmless_but_coloured(text.trim_end_matches(['\r', '\n']), self.colour)),
            )?;
            line.clear();
        }
        Ok(())
    }

    /// Writes bytes as they are. For files and interactive sessions only.
    pub fn bytes(self, bytes: &[u8]) -> Result<()> {
        let write = |stream: &mut dyn Write| stream.write_all(bytes).and_then(|()| stream.flush());
        Ok(if self.is_stderr { write(&mut io::stderr().lock()) } else { write(&mut io::stdout().lock()) }
            .map_err(WriteError)?)
    }

    fn paint(self, style: Style, harmless: &str) -> String {
        if self.colour { format!("{style}{harmless}{style:#}") } else { harmless.to_owned() }
    }

    fn painted(self, line: &str) -> Result<()> {
        self.bytes(format!("{line}\n").as_bytes())
    }
}
