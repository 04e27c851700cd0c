//! Plain services: the part of systemd that a node can carry out by itself.
//!
//! [`Service`] is what the file says, and [`ServiceLifecycle`] decides which of its commands runs when.

mod lifecycle;
mod syntax;
mod time_span;

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::alloc::event::Exit;
use drover_model::job::{Signal, Texts, UnitOption};
use serde::{Deserialize, Serialize};

pub use self::lifecycle::{Process, ServiceLifecycle};
pub use self::syntax::{Exec, environment_file};
use crate::UnitName;
use crate::placement::is_fleet_section;
use crate::text::joined;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);
/// How much of a directive [`NeedsSystemd`] quotes.
const QUOTE_CHARS_MAX: usize = 80;

/// The values of the specifiers `%H` and `%m`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Host {
    pub hostname: String,
    pub machine_id: String,
}

/// Which `Exec*=` directive a command belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ExecPhase {
    StartPre,
    Start,
    StartPost,
    Stop,
    StopPost,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Restart {
    #[default]
    No,
    Always,
    OnSuccess,
    OnFailure,
    OnAbnormal,
    OnAbort,
}

/// A path that is allowed to be missing if it is written with a leading `-`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OptionalPath {
    pub path: String,
    pub is_optional: bool,
}

/// A service's directives, parsed and with specifiers filled in.
#[derive(Debug, Clone, Default)]
pub struct Service {
    pub environment: Texts,
    pub environment_files: Vec<OptionalPath>,
    pub user: Option<String>,
    /// `~` is the user's home.
    pub working_directory: Option<OptionalPath>,
    pub kill_signal: Option<Signal>,
    /// `KillMode=mixed`: the kill signal goes only to a command's first process.
    pub signals_only_first: bool,
    commands: BTreeMap<ExecPhase, Vec<Exec>>,
    is_oneshot: bool,
    remain_after_exit: bool,
    restart: Restart,
    restart_delay: Duration,
    successes: Vec<Exit>,
    never_restart_after: Vec<Exit>,
    always_restart_after: Vec<Exit>,
    /// If unset, the default depends on the type. Zero is no limit, as it is for `stop_timeout`.
    start_timeout: Option<Duration>,
    stop_timeout: Duration,
    start_interval: Duration,
    start_burst: usize,
}

/// The first thing in a unit that a node cannot carry out by itself.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("only systemd can run {what}")]
pub struct NeedsSystemd {
    /// The position of the option at fault; `None` if the unit as a whole is.
    pub option: Option<usize>,
    pub what: String,
}

impl Service {
    /// Reads a unit as a plain service, unless it uses something that only systemd can do.
    pub fn read(name: &UnitName, options: &[UnitOption], host: &Host) -> Result<Self, NeedsSystemd> {
        let overall = |what: String| Err(NeedsSystemd { option: None, what });
        if name.kind() != "service" {
            return overall(format!("a .{} unit", name.kind()));
        }
        let mut service = Self {
            restart_delay: Duration::from_millis(100),
            stop_timeout: DEFAULT_TIMEOUT,
            start_interval: Duration::from_secs(10),
            start_burst: 5,
            ..Self::default()
        };
        let fill = |text: &str| syntax::fill_specifiers(text, name, host);
        for (position, option) in options.iter().enumerate() {
            let value = joined(&option.value);
            service.set(&option.section, &option.name, &value, &fill).ok_or_else(|| NeedsSystemd {
                option: Some(position),
                what: format!("{}={value}", option.name).chars().take(QUOTE_CHARS_MAX).collect(),
            })?;
        }
        match service.commands(ExecPhase::Start).len() {
            1 => Ok(service),
            _ if service.is_oneshot => Ok(service),
            count => overall(format!("a service with {count} ExecStart= commands that is not Type=oneshot")),
        }
    }

    pub fn commands(&self, phase: ExecPhase) -> &[Exec] {
        self.commands.get(&phase).map_or(&[], Vec::as_slice)
    }

    /// Applies one directive. `None` if a node cannot carry out the directive, or this value of it.
    fn set(&mut self, section: &str, name: &str, value: &str, fill: &dyn Fn(&str) -> Option<String>) -> Option<()> {
        match (section, name) {
            _ if section.starts_with("X-") || name.starts_with("X-") || is_fleet_section(section) => {}
            ("Install", _) | ("Unit", "Description" | "Documentation") => {}
            // Ordering against targets can be ignored: by the time that an agent runs, its machine has reached them.
            ("Unit", "After" | "Before" | "Wants")
                if value.split_whitespace().all(|unit| unit.ends_with(".target")) => {}
            ("Unit" | "Service", "StartLimitInterval" | "StartLimitIntervalSec") => {
                self.start_interval = time_span::read(value)?
            }
            ("Unit" | "Service", "StartLimitBurst") => self.start_burst = value.parse::<u16>().ok()?.into(),
            ("Service", "ExecStartPre") => self.add_commands(ExecPhase::StartPre, value, fill)?,
            ("Service", "ExecStart") => self.add_commands(ExecPhase::Start, value, fill)?,
            ("Service", "ExecStartPost") => self.add_commands(ExecPhase::StartPost, value, fill)?,
            ("Service", "ExecStop") => self.add_commands(ExecPhase::Stop, value, fill)?,
            ("Service", "ExecStopPost") => self.add_commands(ExecPhase::StopPost, value, fill)?,
            ("Service", "Environment") if value.is_empty() => self.environment.clear(),
            ("Service", "Environment") => self.environment.extend(syntax::assignments(value, fill)?),
            ("Service", "EnvironmentFile") => {
                add(&mut self.environment_files, value, || Some(vec![optional_path(&fill(value)?)?]))?
            }
            ("Service", "User") => self.user = Some(fill(value)?).filter(|user| !user.is_empty()),
            ("Service", "WorkingDirectory") => self.working_directory = Some(optional_path(&fill(value)?)?),
            ("Service", _) => self.set_policy(name, value)?,
            _ => return None,
        }
        Some(())
    }

    fn set_policy(&mut self, name: &str, value: &str) -> Option<()> {
        match (name, value) {
            ("Type", "simple" | "exec" | "oneshot") => self.is_oneshot = value == "oneshot",
            ("RemainAfterExit", _) => self.remain_after_exit = boolean(value)?,
            ("Restart", _) => self.restart = restart(value)?,
            ("RestartSec", _) => self.restart_delay = time_span::read(value)?,
            ("SuccessExitStatus", _) => add(&mut self.successes, value, || exits(value))?,
            ("RestartPreventExitStatus", _) => add(&mut self.never_restart_after, value, || exits(value))?,
            ("RestartForceExitStatus", _) => add(&mut self.always_restart_after, value, || exits(value))?,
            ("TimeoutSec", _) => {
                ["TimeoutStartSec", "TimeoutStopSec"].iter().try_for_each(|name| self.set_policy(name, value))?
            }
            ("TimeoutStartSec", _) => self.start_timeout = Some(time_span::read(value)?),
            ("TimeoutStopSec", _) => self.stop_timeout = time_span::read(value)?,
            ("KillSignal", _) => self.kill_signal = Some(signal(value)?),
            ("KillMode", "control-group" | "mixed") => self.signals_only_first = value == "mixed",
            // Nothing here reloads a unit, or labels its output.
            ("ExecReload" | "SyslogIdentifier", _) => {}
            ("StandardOutput" | "StandardError", "journal" | "syslog") => {}
            _ => return None,
        }
        Some(())
    }

    fn add_commands(&mut self, phase: ExecPhase, value: &str, fill: &dyn Fn(&str) -> Option<String>) -> Option<()> {
        add(self.commands.entry(phase).or_default(), value, || Exec::read_all(value, fill))
    }
}

/// Extends a list-valued directive. As in systemd, an empty value resets the list.
fn add<T>(list: &mut Vec<T>, value: &str, read: impl FnOnce() -> Option<Vec<T>>) -> Option<()> {
    if value.is_empty() {
        list.clear();
    } else {
        list.extend(read()?);
    }
    Some(())
}

fn optional_path(value: &str) -> Option<OptionalPath> {
    let path = value.strip_prefix('-').unwrap_or(value);
    let is_absolute = path == "~" || path.starts_with('/');
    let is_plain = is_absolute && !path.contains(['*', '?', '[']);
    is_plain.then(|| OptionalPath { path: path.into(), is_optional: path != value })
}

fn boolean(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "yes" | "y" | "true" | "t" | "on" => Some(true),
        "0" | "no" | "n" | "false" | "f" | "off" => Some(false),
        _ => None,
    }
}

fn restart(value: &str) -> Option<Restart> {
    Some(match value {
        "no" => Restart::No,
        "always" => Restart::Always,
        "on-success" => Restart::OnSuccess,
        "on-failure" => Restart::OnFailure,
        "on-abnormal" => Restart::OnAbnormal,
        "on-abort" => Restart::OnAbort,
        _ => return None,
    })
}

fn signal(name: &str) -> Option<Signal> {
    format!("SIG{}", name.trim_start_matches("SIG")).parse().ok()
}

fn exits(value: &str) -> Option<Vec<Exit>> {
    let exit = |word: &str| word.parse().ok().map(Exit::Code).or_else(|| Some(Exit::Signal(signal(word)?.number())));
    value.split_whitespace().map(exit).collect()
}
