//! Figures from `/proc`, which has the same formats in a guest and on the host.

use std::time::Duration;

use procfs::process::Stat;

const MS_PER_TICK: u64 = 10;

/// A process's user and system time, with that of its dead children.
pub fn cpu_time(stat: &Stat) -> Duration {
    let of_children = u64::try_from(stat.cutime + stat.cstime).unwrap_or_default();
    Duration::from_millis((stat.utime + stat.stime + of_children) * MS_PER_TICK)
}
