//! The lines of an agent's own log, and a tap on them for `drover monitor`. Both are global, as the log is.

use std::fmt::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::RecvError};

/// How far a listener may fall behind before it misses lines.
const LINES_MAX: usize = 1024;

static LINES: LazyLock<broadcast::Sender<LogLine>> = LazyLock::new(|| broadcast::Sender::new(LINES_MAX));
/// How many listeners there are at each level.
static LISTENERS: [AtomicUsize; Level::ALL.len()] = [const { AtomicUsize::new(0) }; Level::ALL.len()];

/// A log level, from the most verbose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Trace,
    Debug,
    Info,
    Warn,
    Error,
}

impl Level {
    const ALL: [Self; 5] = [Self::Trace, Self::Debug, Self::Info, Self::Warn, Self::Error];

    fn name(self) -> &'static str {
        ["TRACE", "DEBUG", "INFO", "WARN", "ERROR"][self as usize]
    }
}

impl std::str::FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|level| level.name().eq_ignore_ascii_case(text));
        found.ok_or("expected trace, debug, info, warn or error")
    }
}

/// Which lines are wanted, and in what form.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LogFilter {
    pub level: Level,
    pub json: bool,
    /// Whether each line names the source line that wrote it.
    pub location: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct LogLine {
    /// In RFC 3339.
    pub time: String,
    pub level: Level,
    pub module: &'static str,
    pub file: &'static str,
    pub line: u32,
    pub message: String,
}

impl LogLine {
    /// Renders the line with its newline. A message is escaped so that it cannot forge an entry or control a terminal.
    pub fn render(&self, filter: LogFilter) -> String {
        let Self { time, level, module, file, line, message } = self;
        let location = filter.location.then(|| format!("{file}:{line}"));
        if filter.json {
            let mut entry =
                serde_json::json!({ "@timestamp": time, "@level": level, "@module": module, "@message": message });
            if let Some(location) = location {
                entry["@caller"] = location.into();
            }
            return format!("{entry}\n");
        }
        let mut text = format!("{time} {:>5} {}", level.name(), location.map(|at| at + ": ").unwrap_or_default());
        for c in message.trim_end().chars() {
            match c {
                '\n' => text += "\n    ",
                c if c.is_control() => drop(write!(text, "{}", c.escape_default())),
                c => text.push(c),
            }
        }
        text + "\n"
    }
}

/// Whether anybody listens for lines of this level.
pub fn is_tapped(level: Level) -> bool {
    LISTENERS[..=level as usize].iter().any(|count| count.load(Ordering::Relaxed) > 0)
}

/// Sends `line` to the listeners. It never blocks.
pub fn publish(line: LogLine) {
    if is_tapped(line.level) {
        LINES.send(line).ok();
    }
}

/// One listener on the agent's log.
pub struct LogTap {
    filter: LogFilter,
    lines: broadcast::Receiver<LogLine>,
    missed: u64,
}

impl LogTap {
    pub fn open(filter: LogFilter) -> Self {
        let lines = LINES.subscribe();
        LISTENERS[filter.level as usize].fetch_add(1, Ordering::Relaxed);
        Self { filter, lines, missed: 0 }
    }

    /// The next line, after a warning if some were missed. This is cancel safe.
    pub async fn next(&mut self) -> String {
        loop {
            match self.lines.recv().await {
                Ok(line) if line.level < self.filter.level => {}
                Ok(line) if self.missed == 0 => return line.render(self.filter),
                Ok(line) => {
                    let message = format!("this monitor fell behind, and missed {} lines", self.missed);
                    self.missed = 0;
                    let warning = LogLine { level: Level::Warn, message, ..line.clone() };
                    return warning.render(self.filter) + &line.render(self.filter);
                }
                Err(RecvError::Lagged(missed)) => self.missed += missed,
                Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    }
}

impl Drop for LogTap {
    fn drop(&mut self) {
        LISTENERS[self.filter.level as usize].fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const TEXT: LogFilter = LogFilter { level: Level::Info, json: false, location: false };

    fn line(level: Level, message: &str) -> LogLine {
        LogLine { time: "noon".into(), level, module: "drover", file: "a.rs", line: 7, message: message.into() }
    }

    #[test]
    fn a_message_stays_within_its_entry() {
        let line = line(Level::Warn, "a\nnoon ERROR b\x1b[2J");
        assert_eq!(line.render(TEXT), "noon  WARN a\n    noon ERROR b\\u{1b}[2J\n");
        let json = line.render(LogFilter { json: true, location: true, ..TEXT });
        let entry: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!([&entry["@message"], &entry["@level"], &entry["@caller"]], [&line.message, "warn", "a.rs:7"]);
        assert_eq!(json.lines().count(), 1);
    }

    #[test]
    fn a_subscriber_gets_its_level_and_above_and_learns_what_it_missed() {
        let mut tap = LogTap::open(TEXT);
        assert!(is_tapped(Level::Error) && !is_tapped(Level::Debug));
        for number in 0..LINES_MAX + 3 {
            publish(line(Level::Info, &number.to_string()));
        }
        let heard = tap.next().now_or_never().unwrap();
        assert_eq!(heard, "noon  WARN this monitor fell behind, and missed 3 lines\nnoon  INFO 3\n");
        drop(tap);
        assert!(!is_tapped(Level::Error));
    }
}
