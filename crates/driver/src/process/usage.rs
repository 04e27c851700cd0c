//! Adds up what a task's processes have used, from `/proc`.

use std::time::{Duration, Instant};

use drover_supervisor::ProcessTracker;

use crate::Usage;

// The numbers of the fields of `/proc/PID/stat`, as proc(5) counts them.
const STATE: usize = 3;
const UTIME: usize = 14;
const STIME: usize = 15;
const CUTIME: usize = 16;
const CSTIME: usize = 17;
const RSS: usize = 24;

/// This call blocks.
pub(super) fn measure(tracker: &ProcessTracker) -> Usage {
    let mut usage =
        Usage { at: Instant::now(), user: Duration::ZERO, system: Duration::ZERO, resident_bytes: 0, processes: 0 };
    for pid in tracker.members() {
        if let Ok(stat) = std::fs::read_to_string(format!("/proc/{pid}/stat")) {
            add_process(&mut usage, &stat);
        }
    }
    usage
}

/// Children that a process has waited for count as its own, so that short ones are not missed.
fn add_process(usage: &mut Usage, stat: &str) {
    // Start after the program's name, which may hold spaces and parentheses.
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    let field = |number: usize| fields.get(number - STATE).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
    let time = |ticks: u64| Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    usage.user += time(field(UTIME) + field(CUTIME));
    usage.system += time(field(STIME) + field(CSTIME));
    usage.resident_bytes += field(RSS) * rustix::param::page_size() as u64;
    usage.processes += 1;
}
