//! The agent's log: to standard error, to its `log_file`, and to whoever monitors it.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use drover_api::RotatingFile;
use drover_protocol::monitor::{self, Level, LogFilter, LogLine};
use drover_settings::{LogFile, LogLevel};
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber, span};

const FILE_MODE: u32 = 0o640;

/// Writes the log from now on.
pub(super) fn start(level: LogLevel, json: bool, location: bool, file: Option<LogFile>) {
    let level = match level {
        LogLevel::Trace => Some(Level::Trace),
        LogLevel::Debug => Some(Level::Debug),
        LogLevel::Info => Some(Level::Info),
        LogLevel::Warn => Some(Level::Warn),
        LogLevel::Error => Some(Level::Error),
        LogLevel::Off => None,
    };
    let wanted = level.map(|level| LogFilter { level, json, location });
    let file = file.map(|LogFile { path, rotation }| File {
        lines: RotatingFile::new(path, FILE_MODE, rotation),
        is_failing: false,
    });
    tracing::subscriber::set_global_default(Log { wanted, file: file.map(Mutex::new) }).ok();
}

struct Log {
    /// What standard error and the file are to get.
    wanted: Option<LogFilter>,
    file: Option<Mutex<File>>,
}

struct File {
    lines: RotatingFile,
    is_failing: bool,
}

impl File {
    /// A complaint, if this is the first of a run of lines to be lost. The agent carries on.
    fn append(&mut self, text: &str) -> Option<String> {
        let error = self.lines.append(text.as_bytes(), SystemTime::now().into()).err();
        let was_failing = std::mem::replace(&mut self.is_failing, error.is_some());
        error
            .filter(|_| !was_failing)
            .map(|error| format!("cannot write the `log_file` {}: {error}", self.lines.path().display()))
    }
}

impl Log {
    fn writes(&self, metadata: &Metadata<'_>) -> Option<LogFilter> {
        // Libraries report as errors what is routine to drover, such as a peer that is away.
        self.wanted.filter(|wanted| match is_ours(metadata) {
            true => level(metadata) >= wanted.level,
            false => wanted.level == Level::Trace && level(metadata) > Level::Trace,
        })
    }
}

fn is_ours(metadata: &Metadata<'_>) -> bool {
    metadata.target().starts_with("drover")
}

fn level(metadata: &Metadata<'_>) -> Level {
    match *metadata.level() {
        tracing::Level::TRACE => Level::Trace,
        tracing::Level::DEBUG => Level::Debug,
        tracing::Level::INFO => Level::Info,
        tracing::Level::WARN => Level::Warn,
        tracing::Level::ERROR => Level::Error,
    }
}

impl Subscriber for Log {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        match self.writes(metadata) {
            _ if metadata.is_span() => Interest::never(),
            Some(_) => Interest::always(),
            None if is_ours(metadata) => Interest::sometimes(),
            None => Interest::never(),
        }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !metadata.is_span()
            && (self.writes(metadata).is_some() || (is_ours(metadata) && monitor::is_tapped(level(metadata))))
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut message) = (event.metadata(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => message.insert_str(0, &format!("{value:?}")),
            name => write!(message, " {name}={value:?}").unwrap_or_default(),
        });
        let line = LogLine {
            time: format!("{:.6}", jiff::Timestamp::now()),
            level: level(metadata),
            module: metadata.target(),
            file: metadata.file().unwrap_or_default(),
            line: metadata.line().unwrap_or_default(),
            message,
        };
        if let Some(wanted) = self.writes(metadata) {
            let mut text = line.render(wanted);
            let file = self.file.as_ref().map(|file| file.lock().unwrap_or_else(PoisonError::into_inner));
            if let Some(message) = file.and_then(|mut file| file.append(&text)) {
                let (time, module, file) = (line.time.clone(), module_path!(), file!());
                text += &LogLine { time, level: Level::Error, module, file, line: line!(), message }.render(wanted);
            }
            // There is nowhere to report that this cannot be written.
            let _ = std::io::stderr().write_all(text.as_bytes());
        }
        if is_ours(metadata) {
            monitor::publish(line);
        }
    }

    // No span is ever enabled.

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
