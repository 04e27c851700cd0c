//! The times by which tasks must have ended. The supervisor holds to them when its agent is dead or frozen.
//!
//! They are not stored: an agent sends all of them to each supervisor that it meets, and postpones them while it may.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::run::Launch;

/// The time since the machine booted. All processes agree on it, nobody can set it, and it runs during a suspend.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// When a task is stopped, by [`uptime`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    /// When the task gets `signal`. `None` if the agent is stopping it.
    pub stop_at: Option<Duration>,
    pub signal: i32,
    /// When all the task's processes are killed. No attempt starts from then on.
    pub kill_at: Duration,
}

/// What the supervisor runs at a [`Deadline`], in place of its own signals, for a task that is not its child.
#[derive(Clone, Serialize, Deserialize)]
pub struct StopCommands {
    pub stop: Launch,
    pub kill: Launch,
}

/// What the supervisor must do to a task now.
pub(crate) enum DueAction {
    Signal { key: String, signal: i32 },
    Run(Box<Launch>),
}

/// The deadline of each task that has one, by its key.
#[derive(Default)]
pub(crate) struct Deadlines(BTreeMap<String, Entry>);

struct Entry {
    deadline: Deadline,
    commands: Option<Box<StopCommands>>,
    phase: StopPhase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StopPhase {
    Waiting,
    Signalled,
    Killed,
}

impl Entry {
    /// When the next signal is due.
    fn next(&self) -> Option<Duration> {
        let Deadline { stop_at, kill_at, .. } = self.deadline;
        match self.phase {
            StopPhase::Waiting => Some(stop_at.map_or(kill_at, |stop_at| stop_at.min(kill_at))),
            StopPhase::Signalled => Some(kill_at),
            StopPhase::Killed => None,
        }
    }
}

impl Deadlines {
    /// A stop that has begun is not postponed, because the task may already be shutting down.
    pub(crate) fn set(&mut self, key: String, mut deadline: Deadline, commands: Option<Box<StopCommands>>) {
        let mut phase = StopPhase::Waiting;
        if let Some(begun) = self.0.get(&key).filter(|entry| entry.phase != StopPhase::Waiting) {
            deadline.kill_at = deadline.kill_at.min(begun.deadline.kill_at);
            // The kill is repeated, since the commands may be those of a later attempt.
            phase = StopPhase::Signalled;
        }
        self.0.insert(key, Entry { deadline, commands, phase });
    }

    pub(crate) fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    pub(crate) fn has_passed(&self, key: &str, now: Duration) -> bool {
        self.0.get(key).is_some_and(|entry| entry.deadline.kill_at <= now)
    }

    /// Whether a task that is not the supervisor's child has yet to be killed.
    pub(crate) fn has_commands_to_run(&self) -> bool {
        self.0.values().any(|entry| entry.commands.is_some() && entry.phase != StopPhase::Killed)
    }

    pub(crate) fn next(&self) -> Option<Duration> {
        self.0.values().filter_map(Entry::next).min()
    }

    /// Moves each task whose time has come to its next phase, and returns what that takes.
    pub(crate) fn take_due(&mut self, now: Duration) -> Vec<DueAction> {
        let take = |(key, entry): (&String, &mut Entry)| {
            entry.next().filter(|&next| next <= now)?;
            let kills = entry.deadline.kill_at <= now;
            entry.phase = if kills { StopPhase::Killed } else { StopPhase::Signalled };
            Some(match (&entry.commands, kills) {
                (Some(commands), true) => DueAction::Run(Box::new(commands.kill.clone())),
                (Some(commands), false) => DueAction::Run(Box::new(commands.stop.clone())),
                (None, true) => DueAction::Signal { key: key.clone(), signal: libc::SIGKILL },
                (None, false) => DueAction::Signal { key: key.clone(), signal: entry.deadline.signal },
            })
        };
        self.0.iter_mut().filter_map(take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(deadlines: &mut Deadlines, stop_at: u64, kill_at: u64) {
        let stop_at = Some(Duration::from_secs(stop_at));
        let deadline = Deadline { stop_at, signal: libc::SIGINT, kill_at: Duration::from_secs(kill_at) };
        deadlines.set("t".into(), deadline, None);
    }

    fn signal_at(deadlines: &mut Deadlines, now: u64) -> Option<i32> {
        match deadlines.take_due(Duration::from_secs(now)).pop()? {
            DueAction::Signal { signal, .. } => Some(signal),
            DueAction::Run(_) => None,
        }
    }

    #[test]
    fn a_deadline_is_postponed_only_until_the_stop_begins() {
        let mut deadlines = Deadlines::default();
        set(&mut deadlines, 10, 15);
        set(&mut deadlines, 20, 25);
        assert_eq!([19, 20, 21].map(|now| signal_at(&mut deadlines, now)), [None, Some(libc::SIGINT), None]);
        set(&mut deadlines, 30, 35);
        assert_eq!([24, 25, 40].map(|now| signal_at(&mut deadlines, now)), [None, Some(libc::SIGKILL), None]);
        assert!(deadlines.has_passed("t", Duration::from_secs(25)));
    }
}
