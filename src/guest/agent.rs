//! The event loop: waits for requests, output, exits and deadlines, and hands each to its owner.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::files::{self, Files};
use super::group::Groups;
use super::jobs::{Jobs, Waiters, Want};
use super::link::{Asker, Inbox, Incoming, Outbox};
use super::namespace::Namespace;
use super::spawn::next_exit;
use super::workers::Workers;
use super::{Result, clock, furniture, tunnel};
use crate::wire::{self, Hello, Request};

pub struct Agent {
    outbox: Outbox,
    jobs: Jobs,
    waiters: Waiters,
    files: Files,
    workers: Workers,
    /// While frozen: the requests that have been put off.
    frozen: Option<Vec<Incoming>>,
    /// Is answered once nothing is left that was started ahead of need.
    freezer: Option<Asker>,
}

impl Agent {
    pub fn new(groups: Groups, outbox: Outbox) -> io::Result<Self> {
        let workers = Workers::start(outbox.clone())?;
        let files = Files::new(outbox.clone(), workers.clone());
        let (jobs, waiters) = (Jobs::new(groups), Waiters::default());
        Ok(Self { outbox, jobs, waiters, files, workers, frozen: None, freezer: None })
    }

    /// Runs the loop once. Returns false when the namespace has ended and needs replacing.
    pub fn turn(&mut self, inbox: &mut Inbox, namespace: &Namespace) -> io::Result<bool> {
        self.jobs.advance();
        self.outbox.set_busy(self.jobs.is_busy());
        self.waiters.answer_due(&mut self.jobs, &self.outbox);
        if let Some(asker) = self.freezer.take_if(|_| !self.jobs.has_any_ahead()) {
            self.outbox.answer(asker, Ok(self.jobs.list_live()));
        }
        // After the answers, which need not wait for it.
        if self.frozen.is_none() && self.jobs.renew_shell() {
            self.outbox.set_busy(self.jobs.is_busy());
        }
        // A call that waits keeps the sandbox running, and its answer will have the flag.
        if self.waiters.is_empty() {
            self.outbox.announce_busy();
        }

        let ready = self.wait(inbox, namespace)?;
        self.jobs.transfer(&ready);
        if ready.contains(&namespace.exits.as_raw_fd()) && !self.reap(namespace) {
            return Ok(false);
        }
        if ready.contains(&inbox.as_fd().as_raw_fd()) {
            inbox.read()?.into_iter().for_each(|incoming| self.accept(incoming));
        }
        Ok(true)
    }

    fn wait(&self, inbox: &Inbox, namespace: &Namespace) -> io::Result<Vec<RawFd>> {
        let own = [inbox.as_fd(), namespace.exits.as_fd()].map(|fd| (fd, PollFlags::POLLIN));
        let interests = own.into_iter().chain(self.jobs.interests());
        let mut fds: Vec<PollFd> = interests.map(|(fd, events)| PollFd::new(fd, events)).collect();
        let deadline = self.jobs.deadline().into_iter().chain(self.waiters.deadline()).min();
        let timeout =
            deadline.filter(|_| self.frozen.is_none()).map_or(PollTimeout::NONE, |deadline| {
                let micros = deadline.saturating_duration_since(clock::now()).as_micros();
                PollTimeout::try_from(micros.div_ceil(1000)).unwrap_or(PollTimeout::MAX)
            });
        match poll(&mut fds, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let ready = fds.iter().filter(|fd| fd.any() != Some(false));
        Ok(ready.map(|fd| fd.as_fd().as_raw_fd()).collect())
    }

    /// Collects dead children. Returns whether the namespace is still usable.
    fn reap(&mut self, namespace: &Namespace) -> bool {
        let _ = namespace.exits.read_signal();
        let mut doomed = namespace.is_doomed();
        // The end of the namespace kills every child, so then it is safe to wait for them all.
        while let Some((pid, exit)) = next_exit(doomed) {
            doomed |= pid == namespace.init;
            self.jobs.exited(pid, exit);
        }
        !doomed
    }

    fn accept(&mut self, incoming: Incoming) {
        let thaws = matches!(incoming.request, Ok((Request::Hello { .. } | Request::Thaw, _)));
        if let Some(put_off) = self.frozen.as_mut().filter(|_| !thaws) {
            return put_off.push(incoming);
        }
        let Incoming { asker, request } = incoming;
        if let Err(refusal) = request.and_then(|(request, body)| self.handle(asker, request, body))
        {
            self.outbox.refuse(asker, refusal);
        }
    }

    /// Returns the requests that were put off.
    fn thaw(&mut self) -> Vec<Incoming> {
        clock::start();
        self.frozen.take().unwrap_or_default()
    }

    fn handle(&mut self, asker: Asker, request: Request, body: Vec<u8>) -> Result<()> {
        match request {
            Request::Hello { .. } => {
                // Whoever asked has gone. In a snapshot's copy, they never meant this sandbox.
                drop(self.thaw());
                self.waiters = Waiters::default();
                self.files.abandon_all();
                self.jobs.cancel_piped();
                self.outbox.start_session(asker.session);
                self.outbox.answer(asker, Ok(Hello { version: wire::VERSION }));
            }
            Request::Configure { envs } => {
                self.jobs.configure(envs);
                self.outbox.answer(asker, Ok(()));
            }
            Request::Freeze => {
                clock::stop();
                self.jobs.shed();
                (self.frozen, self.freezer) = (Some(Vec::new()), Some(asker));
            }
            Request::Thaw => {
                self.thaw().into_iter().for_each(|incoming| self.accept(incoming));
                self.outbox.answer(asker, Ok(()));
            }
            Request::Furnish { certificates, files } => {
                self.jobs.configure(furniture::install(&certificates, &files)?);
                self.outbox.answer(asker, Ok(()));
            }
            Request::Tunnel { port, token } => {
                let outbox = self.outbox.clone();
                self.workers.spawn(asker, move || match tunnel::open(port, token) {
                    Ok(ends) => {
                        outbox.answer(asker, Ok(()));
                        tunnel::carry(&ends);
                    }
                    Err(refusal) => outbox.refuse(asker, refusal),
                });
            }
            Request::Warm { python, shell } => {
                self.jobs.warm(python, shell)?;
                self.outbox.set_busy(self.jobs.is_busy());
                self.outbox.answer(asker, Ok(()));
            }
            Request::Abandon { request: abandoned } => {
                self.waiters.remove(abandoned);
                self.files.serve(asker, request, body)?;
            }
            _ => self.handle_work(asker, request, body)?,
        }
        Ok(())
    }

    /// The requests about jobs and files.
    fn handle_work(&mut self, asker: Asker, request: Request, body: Vec<u8>) -> Result<()> {
        match request {
            Request::Run { job, view } => {
                let id = job.id.clone();
                self.jobs.start(job)?;
                self.outbox.set_busy(true);
                self.waiters.add(asker, id, view.wait_ms, Want::Report { cursor: None, view });
            }
            Request::Read { job, cursor, view } => {
                self.waiters.add(asker, job, view.wait_ms, Want::Report { cursor, view });
            }
            Request::Drain { job, wait_ms } => self.waiters.add(asker, job, wait_ms, Want::Output),
            Request::Control { job, control } => {
                let wait_ms = self.jobs.control(&job, control)?;
                self.waiters.add(asker, job, wait_ms, Want::Status);
            }
            Request::Cancel { job, request } => {
                self.waiters.remove(request);
                self.jobs.cancel(&job);
                self.outbox.answer(asker, Ok(()));
            }
            Request::Jobs => self.outbox.answer(asker, Ok(self.jobs.list_live())),
            Request::FreeMemory { pressure } => {
                self.outbox.answer(asker, Ok(self.jobs.free_memory(pressure)))
            }
            Request::Feed { job, close, wait_ms } => {
                self.jobs.feed(&job, &body, close)?;
                self.waiters.add(asker, job, wait_ms, Want::Room);
            }
            Request::Resize { job, size } => {
                self.outbox.answer(asker, self.jobs.resize(&job, size))
            }
            Request::Hasten => {
                self.waiters.hasten();
                self.outbox.answer(asker, Ok(()));
            }
            Request::Reseed => self.outbox.answer(asker, self.jobs.reseed()),
            Request::Activity => self.outbox.answer(asker, Ok(self.jobs.activity())),
            _ => {
                if files::may_change_programs(&request) {
                    self.jobs.doubt();
                }
                self.files.serve(asker, request, body)?
            }
        }
        Ok(())
    }
}
