//! What a task has used so far, and the rates that two such readings give.

use std::time::{Duration, Instant};

use drover_protocol::call::TaskStats;
use drover_supervisor::ProcessTracker;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Usage {
    pub at: Instant,
    pub user: Duration,
    pub system: Duration,
    pub resident_bytes: u64,
    pub processes: u64,
}

impl Usage {
    /// Adds up the processes inside a fence. It blocks.
    pub(crate) fn within(fence: &ProcessTracker) -> Self {
        let (user, system) = (Duration::ZERO, Duration::ZERO);
        let mut usage = Self { at: Instant::now(), user, system, resident_bytes: 0, processes: 0 };
        for pid in fence.members() {
            if let Ok(stat) = std::fs::read_to_string(format!("/proc/{pid}/stat")) {
                usage.add(&stat);
            }
        }
        usage
    }

    /// Children that a process has waited for count as its own, so that short ones are not missed.
    fn add(&mut self, stat: &str) {
        // The program's name is the second field, and may hold anything.
        let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
        let time = |ticks: u64| Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
        self.user += time(field(14) + field(16));
        self.system += time(field(15) + field(17));
        self.resident_bytes += field(24) * rustix::param::page_size() as u64;
        self.processes += 1;
    }

    pub(crate) fn since(self, earlier: Self, core_mhz: f64) -> TaskStats {
        let passed = self.at.duration_since(earlier.at).max(Duration::from_millis(1));
        let cores = |now: Duration, then| now.saturating_sub(then).div_duration_f64(passed);
        let (user, system) = (cores(self.user, earlier.user), cores(self.system, earlier.system));
        TaskStats {
            user_percent: 100.0 * user,
            system_percent: 100.0 * system,
            mhz: (user + system) * core_mhz,
            resident_bytes: self.resident_bytes,
            processes: self.processes,
        }
    }
}
