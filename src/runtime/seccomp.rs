//! The system calls that a guest may not make.
//!
//! gVisor's kernel is the boundary, and has its own filter towards the host. This one applies
//! inside the guest, and keeps code away from parts of that kernel which ordinary programs never
//! need. It lists what is denied rather than what is allowed, because gVisor answers every denial
//! with EPERM, and programs fall back from a new call such as `clone3` only on ENOSYS.

use anyhow::Result;
use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction, LinuxSeccompBuilder, LinuxSyscallBuilder,
};

#[rustfmt::skip]
const DENIED: &[&str] = &[
    // The machine itself.
    "acct", "clock_settime", "ioperm", "iopl", "reboot", "settimeofday", "swapoff", "swapon",
    // The kernel's code and log.
    "bpf", "delete_module", "finit_module", "init_module", "kexec_file_load", "kexec_load", "syslog",
    // Keyrings.
    "add_key", "keyctl", "request_key",
    // Ways round paths and namespaces.
    "open_by_handle_at", "pivot_root", "setns",
    // Large interfaces with a history of bugs.
    "io_uring_enter", "io_uring_register", "io_uring_setup", "perf_event_open", "userfaultfd",
];

pub fn profile() -> Result<LinuxSeccomp> {
    let names: Vec<String> = DENIED.iter().map(|&name| name.into()).collect();
    let denied = LinuxSyscallBuilder::default()
        .names(names)
        .action(LinuxSeccompAction::ScmpActErrno)
        .build()?;
    Ok(LinuxSeccompBuilder::default()
        .default_action(LinuxSeccompAction::ScmpActAllow)
        .syscalls(vec![denied])
        .build()?)
}
