//! Reads the formats of `/proc`, which are the same in a guest and on the host.

use std::time::Duration;

use nix::unistd::Pid;

const MS_PER_TICK: u64 = 10;

/// A process's user and system time, with that of its dead children.
pub fn cpu_time(stat: &str) -> Duration {
    let after_name = stat.rsplit_once(") ").unwrap_or_default().1;
    let ticks = after_name.split(' ').skip(11).take(4).filter_map(|it| it.parse::<u64>().ok());
    Duration::from_millis(ticks.sum::<u64>() * MS_PER_TICK)
}

pub fn parent(stat: &str) -> Option<Pid> {
    stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok().map(Pid::from_raw)
}

/// A line such as `MemTotal: 1024 kB`, in bytes.
pub fn bytes(table: &str, name: &str) -> Option<u64> {
    let line = table.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
