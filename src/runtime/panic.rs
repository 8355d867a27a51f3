//! Reads the panic log of gVisor's kernel, to explain a crash.

use std::fs::File;
use std::io::Read;

use super::paths::InstancePaths;

/// The rest is the stacks of other threads.
const KEPT_BYTES: u64 = 8 << 10;
const SUMMARY_BYTES: usize = 400;

/// Logs the start of the report, since its file goes with the instance, and returns its cause.
pub fn summary(paths: &InstancePaths) -> Option<String> {
    let mut report = Vec::new();
    File::open(paths.panic_log()).ok()?.take(KEPT_BYTES).read_to_end(&mut report).ok()?;
    let report = String::from_utf8_lossy(&report);
    let lines = || report.lines().map(str::trim).filter(|line| !line.is_empty());
    let is_cause = |line: &&str| ["panic: ", "fatal error: "].iter().any(|it| line.starts_with(it));
    let cause = lines().find(is_cause).or_else(|| lines().next())?;
    tracing::warn!(instance = paths.name, ?report, "gVisor left a report");
    let cause = cause[..cause.floor_char_boundary(SUMMARY_BYTES)].replace(char::is_control, " ");
    Some(cause + remedy(&report))
}

fn remedy(report: &str) -> &'static str {
    let status = procfs::process::Process::myself().and_then(|daemon| daemon.status());
    let is_filtered = status.is_ok_and(|status| status.seccomp == Some(libc::SECCOMP_MODE_FILTER));
    let causes = ["resource busy", "failed to create a syscall thread"];
    if !(is_filtered && report.contains("systrap") && causes.iter().any(|it| report.contains(it))) {
        return "";
    }
    "; the daemon runs under a seccomp listener, and Linux refuses gVisor a second one. On WSL 2, \
     take networkingMode=mirrored out of .wslconfig and run `wsl --shutdown`. In a container, turn \
     off its interception of system calls"
}
