//! The guest agent: PID 1 of every sandbox, and the parent of all that users run.
//!
//! One thread serves requests and jobs from a `poll` loop; file work gets threads of its own. The
//! guest agent needs nothing from the image, and all job state lives here rather than in the
//! daemon, so that it travels with a checkpoint.

mod agent;
mod boot;
mod caller;
mod cgroup;
mod channel;
mod clock;
mod drivers;
mod environment;
mod files;
mod helpers;
mod jobs;
mod log;
mod mounts;
mod namespace;
mod pipe;
mod provisioning;
mod spawn;
mod trust;
mod tunnel;
mod workers;

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::wire::{Refusal, RefusalKind, Remedy};
use agent::GuestAgent;
use caller::Caller;
use channel::{Inbox, Incoming, Outbox};
use files::Files;
use namespace::Namespace;
use workers::Workers;

pub use helpers::Helper;

type Result<T, E = Refusal> = std::result::Result<T, E>;

/// Runs the guest agent until the sandbox is destroyed.
pub fn main() -> anyhow::Result<()> {
    anyhow::ensure!(std::process::id() == 1, "the guest agent runs only as PID 1 of a sandbox");
    let (mut inbox, outbox) = channel::open()?;
    let Err(error) = serve(&mut inbox, &outbox);
    // Our stderr leads nowhere, so the daemon learns the cause from its next request.
    loop {
        for incoming in inbox.read()? {
            let refusal = RefusalKind::Fault.because(format!("{error:#}"));
            outbox.refuse(incoming.reply_to, refusal);
        }
    }
}

/// Serves file requests in a sandbox whose guest agent has hung, until the daemon hangs up.
pub fn rescue() -> anyhow::Result<()> {
    boot::set_umask();
    let (mut inbox, outbox) = channel::open()?;
    let files = Files::new(outbox.clone(), Workers::start(outbox.clone())?);
    loop {
        poll(&mut [PollFd::new(inbox.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
        for Incoming { reply_to, request } in inbox.read()? {
            let served = request.and_then(|(request, body)| {
                let (caller, request) = Caller::of(request)?;
                files.serve(reply_to, request, body, caller)
            });
            if let Err(refusal) = served {
                outbox.refuse(reply_to, refusal);
            }
        }
    }
}

fn serve(inbox: &mut Inbox, outbox: &Outbox) -> anyhow::Result<std::convert::Infallible> {
    let mut agent = GuestAgent::new(boot::prepare()?, outbox.clone())?;
    // Users can kill the namespace's first process, which ends it. Then they get a new one.
    loop {
        Namespace::run(|namespace| {
            // Losing the guest agent would lose the user's files, so it outlives a panic in one
            // iteration.
            loop {
                match catch_unwind(AssertUnwindSafe(|| agent.run_once(inbox, namespace))) {
                    Ok(Ok(true)) | Err(_) => {}
                    Ok(result) => return result.map(drop),
                }
            }
        })?;
    }
}

/// Describes a failed system call, such as `refuse("write /a", error)`.
fn refuse(action: impl std::fmt::Display, error: impl Into<io::Error>) -> Refusal {
    let error = error.into();
    let errno = error.raw_os_error().map(|number| Errno::from_raw(number).desc().to_owned());
    let message = format!("cannot {action}: {}", errno.unwrap_or(error.to_string()).to_lowercase());
    let advise = |kind: RefusalKind, advice| kind.because(format!("{message}; {advice}"));
    match error.kind() {
        ErrorKind::NotFound => RefusalKind::NotFound.because(message).with(Remedy::CheckPath),
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => {
            RefusalKind::Limit.because(message).with(Remedy::EndJobs)
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            RefusalKind::Limit.because(message).with(Remedy::DeleteFiles)
        }
        ErrorKind::PermissionDenied if !rustix::process::geteuid().is_root() => {
            advise(RefusalKind::Invalid, "give a user who may, such as root")
        }
        ErrorKind::ArgumentListTooLong => advise(RefusalKind::Limit, "pass large values in a file"),
        _ => advise(RefusalKind::Invalid, "check the path, and what stands there now"),
    }
}
