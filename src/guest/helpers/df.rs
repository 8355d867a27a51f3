//! Makes `df` show a sandbox's own limit on host storage.
//!
//! btrfs reports the whole pool, whatever a subvolume's quota, and gVisor passes that on. So a
//! script stands before the image's `df` on the path. It runs that under ptrace, and corrects what
//! it is told.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::offset_of;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::guest::environment;
use crate::wire::{
    AGENT_DIR, DF_SCRIPT, DF_SCRIPT_HEADER, QUOTA_DIR, QUOTA_LIMIT_BIAS, agent_command,
};
/// What gVisor calls every file system of the host's.
const V9FS_MAGIC: i64 = 0x0102_1997;

pub fn install() -> io::Result<()> {
    if figure("max_referenced").is_none() || find_original().is_none() {
        return Ok(());
    }
    let command = agent_command(AGENT_DIR, Path::new(AGENT_DIR), "df").join(" ");
    let mut script = File::options().write(true).create_new(true).mode(0o755).open(DF_SCRIPT)?;
    let text = format!("{DF_SCRIPT_HEADER}exec {command} -- \"$@\"\n");
    script.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(DF_SCRIPT)))
}

/// Exits as `df` does.
pub fn run(arguments: Vec<OsString>) -> Result<()> {
    let mut command = Command::new(find_original().context("this sandbox has no df")?);
    command.arg0("df").args(arguments);
    let trace = || {
        // Under a debugger, it is left as it is.
        let _ = ptrace::traceme();
        Ok(())
    };
    // SAFETY: the closure makes only a system call, which is safe between fork and exec.
    let df = Pid::from_raw(unsafe { command.pre_exec(trace) }.spawn()?.id() as i32);
    let (mut has_started, mut is_in_call) = (false, false);
    loop {
        let mut signal = None;
        match waitpid(df, None)? {
            WaitStatus::Exited(_, code) => std::process::exit(code),
            WaitStatus::Signaled(_, signal, _) => std::process::exit(128 + signal as i32),
            WaitStatus::Stopped(..) if !std::mem::replace(&mut has_started, true) => {
                ptrace::setoptions(
                    df,
                    Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACEEXEC,
                )?
            }
            WaitStatus::Stopped(_, received) => signal = Some(received),
            WaitStatus::PtraceSyscall(_) => {
                is_in_call = !is_in_call;
                if !is_in_call {
                    correct(df)?;
                }
            }
            _ => {}
        }
        ptrace::syscall(df, signal)?;
    }
}

/// After a system call of `df`.
fn correct(df: Pid) -> Result<()> {
    let registers = ptrace::getregs(df)?;
    #[cfg(target_arch = "x86_64")]
    let (call, buffer, result) = (registers.orig_rax, registers.rsi, registers.rax);
    #[cfg(target_arch = "aarch64")]
    let (call, buffer, result) = (registers.regs[8], registers.regs[1], registers.regs[0]);
    let field = |offset: usize| (buffer as usize + offset) as ptrace::AddressType;
    let is_statfs = [libc::SYS_statfs, libc::SYS_fstatfs].contains(&(call as i64)) && result == 0;
    if !is_statfs || ptrace::read(df, field(offset_of!(libc::statfs, f_type)))? != V9FS_MAGIC {
        return Ok(());
    }
    let figures = ["max_exclusive", "max_referenced", "referenced", "rsv_data"].map(figure);
    let [Some(limit), Some(most), Some(written), Some(unwritten)] = figures else { return Ok(()) };
    let limit = limit - QUOTA_LIMIT_BIAS as i64;
    let free = (most - written - unwritten).min(limit).max(0);
    let block = ptrace::read(df, field(offset_of!(libc::statfs, f_bsize)))?.max(1);
    let in_pool = ptrace::read(df, field(offset_of!(libc::statfs, f_bavail)))?;
    for (offset, blocks) in [
        (offset_of!(libc::statfs, f_blocks), limit / block),
        (offset_of!(libc::statfs, f_bfree), free / block),
        (offset_of!(libc::statfs, f_bavail), in_pool.min(free / block)),
    ] {
        ptrace::write(df, field(offset), blocks)?;
    }
    Ok(())
}

fn find_original() -> Option<std::path::PathBuf> {
    environment::find_on("/usr/bin:/bin", "df")
}

fn figure(name: &str) -> Option<i64> {
    fs::read_to_string(Path::new(QUOTA_DIR).join(name)).ok()?.trim().parse().ok()
}
