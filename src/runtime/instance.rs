//! One gVisor instance that has booted.
//!
//! Pausing stops the guest's tasks, then stops gVisor itself, whose timers would otherwise keep
//! using CPU. The cgroup freezer would do both, but quick freezes can kill a sandbox.
//!
//! gVisor may have as few as two of Go's processors. A thread that enters a blocking system call
//! keeps one until Go's monitor thread takes it back, which can be 10 ms later. Pausing and
//! resuming both make threads do that, so several steps here see that one is left for the guest.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::OptionFuture;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::control::{COLLECT_GARBAGE, ControlSocket, PAUSE, RESUME};
use super::disk::LiveDisk;
use super::loading::Loading;
use super::meter::Meter;
use super::overhead::NEGLIGIBLE_BYTES;
use super::pause_state::{PauseState, PauseStateFile};
use super::runsc::{Runsc, transfer_timeout};
use super::{CHECKPOINTS, Pipes, Unsealed, Usage, agent, blocking, process};
use crate::artifacts::ArtifactRef;
use crate::util::pidfd::Pidfd;

/// A rescue lasts as long as a caller's transfer.
const RESCUE_TIMEOUT: Duration = Duration::from_secs(3600);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// What is left of the overhead once it has not fallen for this long is not garbage.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(20);

/// How often gVisor's heap is looked at, while it gives back what a save took.
const RECLAIM_POLL: Duration = Duration::from_millis(500);
/// From a pause until gVisor is stopped, so that Go's monitor thread has had two looks.
const STOP_DELAY: Duration = Duration::from_millis(25);

/// How this instance is paused. The first pause finds out.
enum PauseMethod {
    Untried,
    Socket(ControlSocket),
    Runsc,
}

pub struct Instance {
    pub pid: Pid,
    /// The sentry is gVisor's kernel.
    sentry: Arc<Pidfd>,
    /// The first thread that a Go program starts.
    monitor_thread: Option<Pid>,
    /// The gofer is its file proxy. A paused sentry does not notice the gofer's death, and must not
    /// be saved after it.
    gofer: Option<Pidfd>,
    pub meter: Arc<Meter>,
    pub(super) runsc: Arc<Runsc>,
    pause_method: PauseMethod,
    /// Closed after its one call, so that no thread goes back to waiting on it.
    socket_for_resume: Option<ControlSocket>,
    state_file: PauseStateFile,
    /// Present while it is paused, and gVisor has yet to be stopped.
    stop_at: Option<Instant>,
    reclaim: Reclaim,
}

/// How far the overhead of the last save or restore has been given back to the host.
enum Reclaim {
    Due,
    /// The least that it has been, and since when.
    Falling(u64, Instant),
    Done,
}

impl Instance {
    pub(super) fn find(
        runsc: Runsc,
        state_file: PauseStateFile,
        disk: LiveDisk,
        memory_mb: u64,
        loading: Loading,
    ) -> Result<Self> {
        let pid = runsc.paths.sentry()?;
        let sentry = Arc::new(Pidfd::open(pid).context("gVisor has died")?);
        // After the pidfd is open, so that the process is the one that was checked.
        ensure!(
            runsc.paths.members().contains(&pid),
            "gVisor is not among the instance's processes"
        );
        Ok(Self {
            pid,
            gofer: runsc.paths.gofer().map(Pidfd::open).transpose()?,
            meter: Arc::new(Meter::new(
                pid,
                sentry.clone(),
                &runsc.paths,
                disk,
                memory_mb,
                loading,
            )?),
            sentry,
            monitor_thread: process::second_thread(pid),
            reclaim: Reclaim::Due,
            runsc: Arc::new(runsc),
            pause_method: PauseMethod::Untried,
            socket_for_resume: None,
            stop_at: None,
            state_file,
        })
    }

    pub fn name(&self) -> &str {
        &self.runsc.paths.name
    }

    /// Whether its pause count is unknown, so that only a checkpoint and a restore can make it run
    /// again.
    pub fn is_stuck(&self) -> bool {
        self.state_file.get() == PauseState::Unknown
    }

    pub fn is_paused(&self) -> bool {
        self.state_file.get() != PauseState::Running
    }

    /// gVisor itself runs on until [`Self::settle`] or [`Self::stop`].
    pub async fn pause(&mut self) -> Result<()> {
        match self.state_file.get() {
            PauseState::PausedBySocket | PauseState::PausedByRunsc => {}
            PauseState::Running => {
                self.state_file.set(PauseState::Unknown)?;
                let paused = self.pause_tasks().await?;
                self.state_file.set(paused)?;
            }
            PauseState::Unknown => {
                self.sentry.signal(Signal::SIGCONT)?;
                // runsc refuses if it has paused the sandbox already.
                let _ = self.pause_tasks().await;
            }
        }
        if let (PauseMethod::Socket(_), None) = (&self.pause_method, &self.socket_for_resume) {
            self.socket_for_resume = ControlSocket::connect(self.runsc.paths.sockets()).await;
        }
        self.stop_at = Some(Instant::now() + STOP_DELAY);
        Ok(())
    }

    /// Stops gVisor once it is paused and has nothing left to do. Returns when to call this again.
    pub fn settle(&mut self) -> Option<Duration> {
        if self.reclaim() {
            if self.is_paused() && self.stop_at.is_none() {
                let _ = self.sentry.signal(Signal::SIGCONT);
                self.stop_at = Some(Instant::now());
            }
            return Some(RECLAIM_POLL);
        }
        let left = self.stop_at?.checked_duration_since(Instant::now());
        if left.is_none() {
            self.stop_now();
        }
        left
    }

    /// For a paused instance that no task will look after.
    pub async fn stop(&mut self) {
        if let Some(stop_at) = self.stop_at {
            sleep_until(stop_at).await;
            self.stop_now();
        }
    }

    pub async fn resume(&mut self) -> Result<()> {
        let pause_state = self.state_file.get();
        ensure!(pause_state != PauseState::Unknown, "nobody knows whether the sandbox is paused");
        self.stop_at = None;
        self.continue_sentry()?;
        if pause_state == PauseState::Running {
            return Ok(());
        }
        if let (PauseState::PausedBySocket, PauseMethod::Untried) =
            (pause_state, &self.pause_method)
        {
            let control = ControlSocket::connect(self.runsc.paths.sockets()).await;
            self.pause_method = PauseMethod::Socket(control.context("the control socket is gone")?);
        }
        self.state_file.set(PauseState::Unknown)?;
        match &mut self.pause_method {
            PauseMethod::Socket(control) => {
                call(self.socket_for_resume.take().as_mut().unwrap_or(control), RESUME).await?
            }
            PauseMethod::Untried | PauseMethod::Runsc => self.runsc.resume().await?,
        }
        Ok(self.state_file.set(PauseState::Running)?)
    }

    /// Writes a checkpoint of a paused instance, which stays paused whatever happens.
    pub async fn checkpoint(&mut self, files: ArtifactRef) -> Result<Unsealed> {
        self.meter.loading.clone().done().await;
        // gVisor empties its FIFOs into the checkpoint, so an unread answer would be lost.
        let drained = async {
            while self.runsc.paths.has_unread_output()? {
                sleep(Duration::from_millis(1)).await;
            }
            anyhow::Ok(())
        };
        timeout(DRAIN_TIMEOUT, drained).await.context("the guest agent's output is unread")??;
        let (folder, meter) = (files.path.clone(), self.meter.clone());
        let usage = blocking(move || {
            fs::create_dir(folder)?;
            meter.before_save();
            Ok((meter.usage(), meter.state_bytes()))
        });
        let (usage, bytes) = usage.await?;
        let _ = self.sentry.signal(Signal::SIGCONT);
        let written = self.runsc.checkpoint(&files.path, bytes).await;
        let stopped = self.sentry.signal(Signal::SIGSTOP);
        self.stop_at = None;
        let (meter, spec) = (self.meter.clone(), self.runsc.paths.spec());
        self.reclaim = Reclaim::Due;
        blocking(move || {
            meter.after_save();
            written.and(stopped.context("gVisor has died"))?;
            // After the checkpoint, for which gVisor writes out what it had cached.
            meter.disk.save(&files.name)?;
            // Whoever restores it starts from this figure.
            if let Err(error) = meter.disk.refresh(meter.disk.is_refresh_urgent()) {
                tracing::warn!("{error:#}");
            }
            let usage = Usage { disk_bytes: meter.disk.used_bytes(), ..usage };
            Ok(Unsealed::new(files, &spec, usage)?)
        })
        .await
    }

    /// Has gVisor give back what the last save or restore left in its heap. It does so slowly, and
    /// only while it is not stopped. Returns whether it is still at that, or still loading.
    fn reclaim(&mut self) -> bool {
        let overhead = match self.reclaim {
            Reclaim::Done => return false,
            _ if !self.meter.loading.is_done() => return true,
            _ => self.meter.overhead_bytes(),
        };
        self.reclaim = match self.reclaim {
            _ if overhead < NEGLIGIBLE_BYTES => Reclaim::Done,
            Reclaim::Falling(least, since) if overhead + (1 << 20) > least => {
                let is_over = since.elapsed() > RECLAIM_TIMEOUT;
                if is_over { Reclaim::Done } else { Reclaim::Falling(least, since) }
            }
            Reclaim::Due => {
                tokio::spawn(collect_garbage(self.runsc.clone()));
                Reclaim::Falling(overhead, Instant::now())
            }
            _ => Reclaim::Falling(overhead, Instant::now()),
        };
        let is_done = matches!(self.reclaim, Reclaim::Done);
        if is_done {
            self.meter.after_reclaim();
        }
        !is_done
    }

    /// What gVisor reported, if it has died of a panic.
    pub fn panic(&self) -> Option<String> {
        super::panic::summary(&self.runsc.paths)
    }

    /// Waits out a checkpoint that an earlier daemon asked for, which gVisor goes on writing.
    pub(super) async fn wait_for_checkpoint(&self) -> Result<()> {
        self.sentry.signal(Signal::SIGCONT)?;
        // By the end of its path: that daemon may have had a mount namespace of its own.
        let is_checkpoint = |file: &Path| {
            file.ends_with("checkpoint.img")
                && file.iter().rev().nth(2) == Some(CHECKPOINTS.as_ref())
        };
        let finished = async {
            while process::open_files(self.pid).any(|(_, file)| is_checkpoint(&file)) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(transfer_timeout(self.meter.state_bytes()), finished)
            .await
            .context("gVisor is still writing a checkpoint")
    }

    /// Returns when gVisor has died.
    pub async fn exited(&self) {
        tokio::select! {
            () = self.sentry.exited() => {}
            Some(()) = OptionFuture::from(self.gofer.as_ref().map(Pidfd::exited)) => {}
        }
    }

    pub fn has_exited(&self) -> bool {
        self.gofer.iter().chain([&*self.sentry]).any(Pidfd::has_exited)
    }

    pub fn rescuer(&self) -> Rescuer {
        Rescuer(self.runsc.clone())
    }

    fn stop_now(&mut self) {
        self.stop_at = None;
        // A death is noticed by `exited`.
        let _ = self.sentry.signal(Signal::SIGSTOP);
    }

    /// The thread that takes a signal has its system call interrupted, and enters that anew. Go's
    /// monitor thread needs no processor to do so.
    fn continue_sentry(&self) -> std::io::Result<()> {
        let is_sent = |thread| process::continue_through(self.pid, thread).is_ok();
        match !self.sentry.has_exited() && self.monitor_thread.is_some_and(is_sent) {
            true => Ok(()),
            false => self.sentry.signal(Signal::SIGCONT),
        }
    }

    async fn pause_tasks(&mut self) -> Result<PauseState> {
        match &mut self.pause_method {
            PauseMethod::Untried => self.pause_method = self.first_pause().await?,
            PauseMethod::Socket(control) => call(control, PAUSE).await?,
            PauseMethod::Runsc => self.runsc.pause().await?,
        }
        Ok(match self.pause_method {
            PauseMethod::Socket(_) => PauseState::PausedBySocket,
            PauseMethod::Untried | PauseMethod::Runsc => PauseState::PausedByRunsc,
        })
    }

    async fn first_pause(&self) -> Result<PauseMethod> {
        if let Some(mut control) = ControlSocket::connect(self.runsc.paths.sockets()).await
            && control.call(PAUSE).await?.success
        {
            return Ok(PauseMethod::Socket(control));
        }
        ensure!(!self.has_exited(), "gVisor has died");
        tracing::warn!(
            instance = self.name(),
            "the control socket is unusable; pausing through runsc, which is slower"
        );
        self.runsc.pause().await?;
        Ok(PauseMethod::Runsc)
    }
}

/// Go sets its heap goal from the previous collection, so two are needed. Left alone, it takes
/// minutes to release the memory.
async fn collect_garbage(runsc: Arc<Runsc>) {
    let Some(mut control) = ControlSocket::connect(runsc.paths.sockets()).await else { return };
    for _ in 0..2 {
        let _ = control.call(COLLECT_GARBAGE).await;
    }
}

async fn call(control: &mut ControlSocket, method: &str) -> Result<()> {
    let answer = control.call(method).await?;
    ensure!(answer.success, "gVisor refused {method}: {}", answer.err);
    Ok(())
}

/// Starts a second guest agent in a running instance, to serve its files when the first has hung.
pub struct Rescuer(Arc<Runsc>);

impl Rescuer {
    /// The future runs it, until the pipes are closed. An instance must not be saved meanwhile:
    /// older versions of runsc cannot restore one that has such a process.
    pub fn start(self) -> Result<(Pipes, impl Future<Output = Result<()>>)> {
        let ((stdin, to_agent), (from_agent, stdout)) = (std::io::pipe()?, std::io::pipe()?);
        let pipes = Pipes {
            to_agent: pipe::Sender::from_owned_fd(to_agent.into())?,
            from_agent: pipe::Receiver::from_owned_fd(from_agent.into())?,
        };
        let program = agent::command(&self.0.binaries.agent, "rescue");
        Ok((pipes, async move {
            self.0.exec(program, [stdin.into(), stdout.into(), Stdio::null()], RESCUE_TIMEOUT).await
        }))
    }
}
