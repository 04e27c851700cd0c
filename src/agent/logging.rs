//! The agent's log: to standard error, to its `log_file`, and to whoever monitors it.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::time::SystemTime;

use drover_logfile::RotatingFile;
use drover_protocol::monitor::{self, Level, LogFilter, LogLine};
use drover_settings::{LogFile, LogLevel};
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::subscriber::{Interest, set_global_default};
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::filter::{DynFilterFn, filter_fn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const FILE_MODE: u32 = 0o640;

/// Installs the process's subscriber.
pub(super) fn start(level: LogLevel, json: bool, location: bool, file: Option<LogFile>) {
    let level = match level {
        LogLevel::Trace => Some(Level::Trace),
        LogLevel::Debug => Some(Level::Debug),
        LogLevel::Info => Some(Level::Info),
        LogLevel::Warn => Some(Level::Warn),
        LogLevel::Error => Some(Level::Error),
        LogLevel::Off => None,
    };
    let output = level.map(|level| {
        let file = file.map(|file| Mutex::new(FileSink::new(file)));
        let layer = OutputLayer { format: LogFilter { level, json, location }, file };
        layer.with_filter(filter_fn(move |metadata| is_logged(level, metadata)))
    });
    // Monitors come and go, so their filter is asked again for each of drover's own events.
    let monitored = DynFilterFn::new(|metadata, _| is_own_event(metadata) && monitor::is_tapped(level_of(metadata)))
        .with_callsite_filter(
            |metadata| if is_own_event(metadata) { Interest::sometimes() } else { Interest::never() },
        );
    let subscriber = tracing_subscriber::registry().with(MonitorLayer.with_filter(monitored));
    // A layer that is `None` still asks for every callsite, so an absent one is left out.
    let installed = match output {
        Some(output) => set_global_default(subscriber.with(output)),
        None => set_global_default(subscriber),
    };
    debug_assert!(installed.is_ok(), "a process starts its log once");
}

/// Libraries report as errors what is routine to drover, such as a peer that is away, so only `trace` shows them.
fn is_logged(min: Level, metadata: &Metadata<'_>) -> bool {
    if is_own_event(metadata) {
        return level_of(metadata) >= min;
    }
    metadata.is_event() && min == Level::Trace && level_of(metadata) > Level::Trace
}

fn is_own_event(metadata: &Metadata<'_>) -> bool {
    metadata.is_event() && metadata.target().starts_with("drover")
}

fn level_of(metadata: &Metadata<'_>) -> Level {
    match *metadata.level() {
        tracing::Level::TRACE => Level::Trace,
        tracing::Level::DEBUG => Level::Debug,
        tracing::Level::INFO => Level::Info,
        tracing::Level::WARN => Level::Warn,
        tracing::Level::ERROR => Level::Error,
    }
}

fn line_of(event: &Event<'_>) -> LogLine {
    let metadata = event.metadata();
    let mut message = String::new();
    event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
        "message" => message.insert_str(0, &format!("{value:?}")),
        name => write!(message, " {name}={value:?}").unwrap_or_default(),
    });
    LogLine {
        time: format!("{:.6}", jiff::Timestamp::now()),
        level: level_of(metadata),
        module: metadata.target(),
        file: metadata.file().unwrap_or_default(),
        line: metadata.line().unwrap_or_default(),
        message,
    }
}

/// Passes events to the open `monitor` streams.
struct MonitorLayer;

impl<S: Subscriber> Layer<S> for MonitorLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        monitor::publish(line_of(event));
    }
}

/// Writes events to standard error and to the `log_file`.
struct OutputLayer {
    format: LogFilter,
    file: Option<Mutex<FileSink>>,
}

impl<S: Subscriber> Layer<S> for OutputLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let line = line_of(event);
        let mut text = line.render(self.format);
        if let Some(message) = self.file.as_ref().and_then(|file| file.lock().append(&text)) {
            let complaint =
                LogLine { level: Level::Error, module: module_path!(), file: file!(), line: line!(), message, ..line };
            text += &complaint.render(self.format);
        }
        // There is nowhere to report that standard error cannot be written.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}

struct FileSink {
    file: RotatingFile,
    is_failing: bool,
}

impl FileSink {
    fn new(LogFile { path, rotation }: LogFile) -> Self {
        Self { file: RotatingFile::new(path, FILE_MODE, rotation), is_failing: false }
    }

    /// Returns a complaint for the first of a run of lost lines, so that a full disk does not flood standard error.
    fn append(&mut self, text: &str) -> Option<String> {
        let error = self.file.append(text.as_bytes(), SystemTime::now().into()).err();
        let was_failing = std::mem::replace(&mut self.is_failing, error.is_some());
        let error = error.filter(|_| !was_failing)?;
        Some(format!("cannot write the `log_file` {}: {error}", self.file.path().display()))
    }
}
