//! A job that a person talks to, through pipes or a terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use rustix::pty::{ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::Jobs;
use super::job::Job;
use super::output::OutputPipes;
use crate::guest::pipe::{InputPipe, OutputPipe};
use crate::guest::{Result, refuse};
use crate::wire::TerminalSize;

pub const END_OF_FILE: &[u8] = b"\x04";

/// Gives the job a new terminal, and returns the path of the program's side.
pub fn attach(job: &mut Job, size: TerminalSize) -> io::Result<PathBuf> {
    let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
    let master: OwnedFd =
        File::options().read(true).write(true).custom_flags(flags).open("/dev/pts/ptmx")?.into();
    unlockpt(&master)?;
    let path = ptsname(&master, Vec::new())?.to_string_lossy().into_owned();
    set_size(&master, size)?;
    (job.stdin, job.pipes) =
        (InputPipe::of(master.try_clone()?), OutputPipes::of(OutputPipe::of(master.try_clone()?)));
    job.terminal = Some(master);
    Ok(path.into())
}

impl Jobs {
    pub fn feed(&mut self, id: &str, bytes: &[u8], close: bool) -> Result<()> {
        let job = self.table.require(id)?;
        job.feed(if close && job.terminal.is_some() { END_OF_FILE } else { bytes })?;
        if close {
            job.stdin.close();
        }
        Ok(())
    }

    pub fn resize(&mut self, id: &str, size: TerminalSize) -> Result<()> {
        let job = self.table.require(id)?;
        let Some((master, cgroup)) = job.terminal.as_ref().zip(job.cgroup.as_ref()) else {
            return Ok(());
        };
        set_size(master, size).map_err(|error| refuse("resize the terminal", error))?;
        // Older versions of gVisor do not send SIGWINCH themselves.
        cgroup.signal(Signal::SIGWINCH, None);
        Ok(())
    }
}

fn set_size(master: &OwnedFd, TerminalSize { rows, columns }: TerminalSize) -> io::Result<()> {
    Ok(tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}
