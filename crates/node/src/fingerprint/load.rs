//! How busy the machine is.

use std::path::Path;

use drover_protocol::usage::{CoreStats, DiskStats, MemoryStats};

use super::{field, leading_number, read};

/// A core's name, and its ticks in each state, in the order of `/proc/stat`.
type Core = (String, [u64; 8]);

/// How each core has spent its time since boot.
pub(crate) struct CoreTimes(Vec<Core>);

impl CoreTimes {
    pub(crate) fn now() -> Self {
        Self::parse(&read("/proc/stat"))
    }

    fn parse(stat: &str) -> Self {
        let core = |line: &str| {
            let mut words = line.split_whitespace();
            let name = words.next().filter(|name| name.starts_with("cpu") && *name != "cpu")?.to_owned();
            Some((name, std::array::from_fn(|_| words.next().and_then(leading_number).unwrap_or(0))))
        };
        Self(stat.lines().filter_map(core).collect())
    }

    pub(crate) fn since(self, earlier: &Self) -> Vec<CoreStats> {
        let core = |((name, now), (_, then)): (Core, &Core)| {
            let spent: [u64; 8] = std::array::from_fn(|kind| now[kind].saturating_sub(then[kind]));
            let [user, nice, system, idle, io_wait, irq, soft_irq, _stolen] = spent;
            let all = spent.iter().sum();
            CoreStats {
                name,
                user_percent: percent(user + nice, all),
                system_percent: percent(system + irq + soft_irq, all),
                busy_percent: percent(all - idle - io_wait, all),
            }
        };
        self.0.into_iter().zip(&earlier.0).map(core).collect()
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

pub(crate) fn memory() -> MemoryStats {
    let info = read("/proc/meminfo");
    let bytes = |name| field(&info, name, ':').and_then(leading_number).unwrap_or(0) << 10;
    MemoryStats { total: bytes("MemTotal"), free: bytes("MemFree"), available: bytes("MemAvailable") }
}

pub(crate) fn uptime_seconds() -> u64 {
    leading_number(&read("/proc/uptime")).unwrap_or(0)
}

/// Measures the file system that holds `dir`, whose path passes through no link. This call may block.
pub(crate) fn disk(dir: &Path) -> DiskStats {
    let Ok(disk) = rustix::fs::statvfs(dir) else { return DiskStats::default() };
    let table = read("/proc/self/mounts");
    let mounts = table.lines().filter_map(|line| {
        let mut words = line.split(' ');
        Some((words.next()?.to_owned(), words.next()?.replace("\\040", " ")))
    });
    let mount = mounts.filter(|(_, point)| dir.starts_with(point)).max_by_key(|(_, point)| point.len());
    let (device, mount_point) = mount.unwrap_or_default();
    let used = disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize;
    let available = disk.f_bavail * disk.f_frsize;
    DiskStats {
        device,
        mount_point,
        size: disk.f_blocks * disk.f_frsize,
        used,
        available,
        used_percent: percent(used, used + available),
        inodes_used_percent: percent(disk.f_files.saturating_sub(disk.f_ffree), disk.f_files),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_that_waits_for_the_disk_is_not_busy() {
        let earlier = CoreTimes::parse("cpu  9 9 9 9\ncpu0 100 0 100 100 100 0 0 0 0 0\nintr 5\n");
        let now = CoreTimes::parse("cpu  9 9 9 9\ncpu0 120 10 105 140 120 0 5 0 0 0\nintr 6\n");
        let expected = CoreStats { name: "cpu0".into(), user_percent: 30.0, system_percent: 10.0, busy_percent: 40.0 };
        assert_eq!(now.since(&earlier), [expected]);
    }
}
