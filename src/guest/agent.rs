//! The event loop: waits for requests, output, exits and deadlines, and hands each to its owner.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::caller::Caller;
use super::cgroup::CgroupRoot;
use super::channel::{Inbox, Incoming, Outbox, ReplyTo};
use super::files::{self, Files, Watchers};
use super::jobs::{Doubt, Jobs, Observers, WaitFor, Waiters};
use super::log::Followers;
use super::mounts::Mounts;
use super::namespace::Namespace;
use super::spawn::next_exit;
use super::workers::Workers;
use super::{Result, clock, provisioning, trust, tunnel};
use crate::wire::{AgentRequest, Hello};

pub struct GuestAgent {
    outbox: Outbox,
    jobs: Jobs,
    waiters: Waiters,
    followers: Followers,
    observers: Observers,
    watchers: Watchers,
    files: Files,
    workers: Workers,
    mounts: Mounts,
    /// While frozen: the requests that have been put off.
    frozen: Option<Vec<Incoming>>,
    /// The `Freeze` request, which is answered once every prestarted process has exited.
    freeze_reply_to: Option<ReplyTo>,
}

impl GuestAgent {
    pub fn new(cgroups: CgroupRoot, outbox: Outbox) -> io::Result<Self> {
        let workers = Workers::start(outbox.clone())?;
        let files = Files::new(outbox.clone(), workers.clone());
        let (jobs, waiters, mounts) = (Jobs::new(cgroups), Waiters::default(), Mounts::default());
        Ok(Self {
            outbox,
            jobs,
            waiters,
            followers: Followers::default(),
            observers: Observers::default(),
            watchers: Watchers::default(),
            files,
            workers,
            mounts,
            frozen: None,
            freeze_reply_to: None,
        })
    }

    /// Runs the loop once. Returns false when the namespace has ended and needs replacing.
    pub fn run_once(&mut self, inbox: &mut Inbox, namespace: &Namespace) -> io::Result<bool> {
        self.jobs.advance();
        self.observers.answer_due(&mut self.jobs, &self.outbox);
        self.update_busy();
        self.waiters.answer_due(&mut self.jobs, &self.outbox);
        self.followers.answer_due((&mut self.jobs, &mut self.watchers), &self.outbox);
        if let Some(reply_to) = self.freeze_reply_to.take_if(|_| !self.jobs.has_prestarted()) {
            self.outbox.answer(reply_to, Ok(self.jobs.list_live()));
        }
        // After the answers, which need not wait for it.
        if self.frozen.is_none() {
            self.jobs.renew_shell();
            self.jobs.measure_memory_if_idle();
        }
        self.update_busy();
        // A call that waits keeps the sandbox running, and its answer will have the flag.
        if self.waiters.is_empty() {
            self.outbox.announce_busy();
        }

        let ready = self.wait(inbox, namespace)?;
        self.jobs.transfer(&ready);
        self.watchers.transfer(&ready);
        if self.watchers.is_busy() {
            self.update_busy();
        }
        if ready.contains(&namespace.exits.as_raw_fd()) && !self.reap(namespace) {
            return Ok(false);
        }
        if ready.contains(&inbox.as_fd().as_raw_fd()) {
            inbox.read()?.into_iter().for_each(|incoming| self.accept(incoming));
        }
        Ok(true)
    }

    fn update_busy(&self) {
        self.outbox.set_busy(self.jobs.is_busy() || self.watchers.is_busy());
    }

    fn wait(&self, inbox: &Inbox, namespace: &Namespace) -> io::Result<Vec<RawFd>> {
        let own = [inbox.as_fd(), namespace.exits.as_fd()].map(|fd| (fd, PollFlags::POLLIN));
        let interests =
            own.into_iter().chain(self.jobs.interests()).chain(self.watchers.interests());
        let mut fds: Vec<PollFd> = interests.map(|(fd, events)| PollFd::new(fd, events)).collect();
        let deadlines = [
            self.jobs.deadline(),
            self.waiters.deadline(),
            self.followers.deadline(),
            self.observers.deadline(),
        ];
        let deadline = deadlines.into_iter().flatten().min();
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
        let mut exiting = namespace.is_exiting();
        // The end of the namespace kills every child, so then it is safe to wait for them all.
        while let Some((pid, exit)) = next_exit(exiting) {
            exiting |= pid == namespace.init;
            self.jobs.exited(pid, exit);
        }
        !exiting
    }

    fn accept(&mut self, incoming: Incoming) {
        let thaws =
            matches!(incoming.request, Ok((AgentRequest::Hello { .. } | AgentRequest::Thaw, _)));
        if let Some(deferred) = self.frozen.as_mut().filter(|_| !thaws) {
            return deferred.push(incoming);
        }
        let Incoming { reply_to, request } = incoming;
        if let Err(refusal) =
            request.and_then(|(request, body)| self.handle(reply_to, request, body))
        {
            self.outbox.refuse(reply_to, refusal);
        }
    }

    /// Returns the requests that were put off.
    fn thaw(&mut self) -> Vec<Incoming> {
        clock::start();
        self.frozen.take().unwrap_or_default()
    }

    fn handle(&mut self, reply_to: ReplyTo, request: AgentRequest, body: Vec<u8>) -> Result<()> {
        match request {
            AgentRequest::Hello { readers, .. } => {
                // The deferred requests belong to an earlier session. In a copy of a snapshot, they
                // were meant for another sandbox.
                drop(self.thaw());
                (self.waiters, self.followers, self.observers) = Default::default();
                self.files.abandon_all();
                self.jobs.keep_only(&readers);
                self.watchers.keep_only(&readers);
                self.outbox.start_session(reply_to.session);
                self.outbox.answer(reply_to, Ok(Hello::ours()));
            }
            AgentRequest::Configure { envs } => {
                self.jobs.configure(envs);
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Freeze => {
                clock::stop();
                self.jobs.discard_prestarted();
                (self.frozen, self.freeze_reply_to) = (Some(Vec::new()), Some(reply_to));
            }
            AgentRequest::Thaw => {
                self.thaw().into_iter().for_each(|incoming| self.accept(incoming));
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Provision { certificates, files } => {
                provisioning::install(&certificates, &files)?;
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Trust { certificate } => {
                self.jobs.doubt(Doubt::Folders);
                self.outbox.answer(reply_to, trust::add(&certificate))
            }
            AgentRequest::Mount { paths } => {
                if self.mounts.bind(&paths)? {
                    self.jobs.discard_prestarted();
                }
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Tunnel { port, token } => {
                let outbox = self.outbox.clone();
                self.workers.spawn(reply_to, move || match tunnel::open(port, token) {
                    Ok(ends) => {
                        outbox.answer(reply_to, Ok(()));
                        tunnel::carry(&ends);
                    }
                    Err(refusal) => outbox.refuse(reply_to, refusal),
                });
            }
            AgentRequest::Warm { python, without_libraries, shell, login } => {
                if python {
                    self.jobs.warm_python(!without_libraries)?;
                }
                if shell {
                    self.jobs.warm_shell(login);
                }
                self.update_busy();
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Abandon { request: abandoned } => {
                self.waiters.remove(abandoned);
                self.files.serve(reply_to, request, body, Caller::root())?;
            }
            AgentRequest::Drain { job, wait_ms, reader, from } => {
                Followers::attach((&mut self.jobs, &mut self.watchers), &job, reader, from)?;
                self.followers.add(reply_to, (job, reader), wait_ms)
            }
            AgentRequest::Detach { job, reader, at } => {
                self.followers.detach((&mut self.jobs, &mut self.watchers), &job, reader, at);
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Observe(asked) => self.observers.add(reply_to, asked),
            AgentRequest::Processes => self.outbox.answer(reply_to, Ok(self.jobs.processes())),
            AgentRequest::Contexts => self.outbox.answer(reply_to, Ok(self.jobs.contexts())),
            AgentRequest::CloseContext { id } => {
                self.outbox.answer(reply_to, self.jobs.close_context(&id))
            }
            AgentRequest::Unwatch { id } => self.outbox.answer(reply_to, self.watchers.remove(&id)),
            _ => self.handle_work(reply_to, request, body)?,
        }
        Ok(())
    }

    /// The requests about jobs and files.
    fn handle_work(
        &mut self,
        reply_to: ReplyTo,
        request: AgentRequest,
        body: Vec<u8>,
    ) -> Result<()> {
        let (caller, request) = Caller::of(request)?;
        match request {
            AgentRequest::Run { job, .. } if job.piped => {
                let id = job.id.clone();
                self.jobs.start(job, caller)?;
                self.outbox.set_busy(true);
                self.outbox.answer(reply_to, self.jobs.first_report(&id));
            }
            AgentRequest::Run { job, view } => {
                let id = job.id.clone();
                self.jobs.start(job, caller)?;
                self.outbox.set_busy(true);
                self.waiters.add(
                    reply_to,
                    id,
                    view.wait_ms,
                    WaitFor::Report { cursor: None, view },
                );
            }
            AgentRequest::Read { job, cursor, view } => {
                self.waiters.add(reply_to, job, view.wait_ms, WaitFor::Report { cursor, view });
            }
            AgentRequest::Watch(watcher) => {
                self.outbox.answer(reply_to, self.watchers.add(watcher, &caller))
            }
            AgentRequest::JobControl { job, control } => {
                let wait_ms = self.jobs.control(&job, control)?;
                self.waiters.add(reply_to, job, wait_ms, WaitFor::Status);
            }
            AgentRequest::Cancel { job, request } => {
                self.waiters.remove(request);
                self.jobs.cancel(&job);
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Jobs => self.outbox.answer(reply_to, Ok(self.jobs.list_live())),
            AgentRequest::FreeMemory { pressure } => {
                self.outbox.answer(reply_to, Ok(self.jobs.free_memory(pressure)))
            }
            AgentRequest::WriteStdin { job, close, wait_ms } => {
                self.jobs.feed(&job, &body, close)?;
                self.waiters.add(reply_to, job, wait_ms, WaitFor::StdinSpace);
            }
            AgentRequest::Resize { job, size } => {
                self.outbox.answer(reply_to, self.jobs.resize(&job, size))
            }
            AgentRequest::ReturnEarly => {
                self.waiters.return_early();
                self.outbox.answer(reply_to, Ok(()));
            }
            AgentRequest::Reseed => self.outbox.answer(reply_to, self.jobs.reseed()),
            AgentRequest::Activity => self.outbox.answer(reply_to, Ok(self.jobs.activity())),
            _ => {
                let is_own = !files::may_change_programs(&request);
                self.jobs.doubt(if is_own { Doubt::Folders } else { Doubt::Files });
                files::written_paths(&request).iter().for_each(|path| self.jobs.will_write(path));
                self.files.serve(reply_to, request, body, caller)?
            }
        }
        Ok(())
    }
}
