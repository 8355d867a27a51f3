//! A sandbox's instance, with the channel to its guest agent.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::engine::agent::channel::{Channel, Health};
use crate::engine::capacity::host_memory::Growth;
use crate::engine::capacity::{Capacity, disk_use, oom};
use crate::engine::{Code, Engine, Error, Result, blocking, ids};
use crate::network::{Gateway, Link};
use crate::runtime::mounts;
use crate::runtime::{Instance, Pipes, RuntimeBinaries};
use crate::wire::{
    AgentRequest, Command, Envs, JobKind, LiveJob, MAX_LIVE_JOBS, NewJob, Note, Report,
    ReportOptions,
};

/// A guest agent that takes longer to freeze is saved as it is, since its files are still worth
/// keeping.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_JOB_BYTES: usize = 512;

pub struct LiveInstance {
    pub instance: Instance,
    pub channel: Arc<Channel>,
    pub health: watch::Receiver<Health>,
    /// Present while users' code may be running.
    watch: Option<AbortOnDropHandle<()>>,
    pub growth: Arc<Growth>,
    capacity: Weak<Capacity>,
    frozen: bool,
    link: Option<Link>,
    /// Set once its mounts are attached.
    pub mount_outcomes: Option<Vec<mounts::Outcome>>,
    /// Keeps parts of its mounts read-only.
    pub protection: Option<AbortOnDropHandle<()>>,
}

impl LiveInstance {
    pub fn new(
        engine: &Engine,
        (instance, pipes): (Instance, Pipes),
        link: Option<Link>,
    ) -> Box<Self> {
        let channel = Channel::open(pipes);
        let health = channel.health();
        let (growth, capacity) = (Arc::default(), Arc::downgrade(&engine.capacity));
        Box::new(Self {
            instance,
            channel,
            health,
            watch: None,
            growth,
            capacity,
            frozen: false,
            link,
            mount_outcomes: None,
            protection: None,
        })
    }

    pub fn connect(&mut self, gateway: &Arc<Gateway>, is_new: bool) {
        self.link.iter_mut().for_each(|link| link.open(gateway, is_new));
    }

    /// For a request that must succeed, and gives nothing.
    pub async fn execute(&self, request: &AgentRequest) -> Result<()> {
        let done = self.during(self.channel.ask(request)).await;
        done.ok_or_else(|| Error::internal(self.exit_cause()))?
    }

    /// Adds to the variables that every process gets. It must be running.
    pub async fn configure(&self, envs: Envs) -> Result<()> {
        if envs.is_empty() {
            return Ok(());
        }
        let (meter, stored) = (self.instance.meter.clone(), envs.clone());
        blocking(move || Ok(meter.disk.add_envs(stored)?)).await?;
        self.execute(&AgentRequest::Configure { envs }).await
    }

    /// Any released guest agent can run the one in `binaries`, and so tell what variables it gives
    /// a program.
    pub async fn read_envs(&self, binaries: &RuntimeBinaries) -> Result<Envs> {
        const TIMEOUT: Duration = Duration::from_secs(60);
        const MAX_BYTES: usize = 2 << 20;
        if self.health.borrow().silent {
            return Err(Code::Unavailable.because("its guest agent had hung"));
        }
        let (line, argv) = ("print-envs".into(), self.instance.command_of(binaries, "print-envs")?);
        let work = JobKind::Command(Command { line, argv, ..Command::default() });
        let job =
            NewJob { id: ids::job(), work, envs: Envs::new(), timeout_ms: None, piped: false };
        let view = ReportOptions::raw(TIMEOUT.as_millis() as u64, MAX_BYTES);
        let report = self.report(AgentRequest::Run { job, view }, TIMEOUT).await?;
        serde_json::from_str(&report.stdout).map_err(Error::internal)
    }

    /// For a request about one of the daemon's own jobs, which waits no longer than `wait`.
    pub async fn report(&self, request: AgentRequest, wait: Duration) -> Result<Report> {
        Ok(self.channel.send(&request, &[], wait).await?.answer().await?.0)
    }

    /// Reseeds the random generators of a new copy. Returns notes on any that were not reseeded.
    pub async fn reseed(&self) -> Vec<Note> {
        const MAX_NOTES: usize = 8;
        const MAX_NOTE_BYTES: usize = 1024;
        let notes = self.during(self.channel.ask::<Vec<Note>>(&AgentRequest::Reseed)).await;
        match notes.unwrap_or_else(|| Err(Error::internal(self.exit_cause()))) {
            Ok(mut notes) => {
                notes.retain(|note| note.text.len() < MAX_NOTE_BYTES);
                notes.truncate(MAX_NOTES);
                notes
            }
            Err(error) => vec![error.into_note().context(
                "this copy could not be reseeded, and draws the same random numbers as the others \
                 until its code reseeds them, as with random.seed()",
            )],
        }
    }

    /// Opens a session with the guest agent. With `allow_hung`, a missed deadline is not an error.
    pub async fn handshake(
        &mut self,
        allow_hung: bool,
        readers: Vec<crate::wire::Reader>,
    ) -> Result<()> {
        self.start_watching();
        match self.during(self.channel.handshake(readers)).await {
            Some(Err(_)) if allow_hung && self.health.borrow().silent => Ok(()),
            Some(result) => result,
            None => Err(Error::internal(format_args!(
                "the sandbox died as it started: {}",
                self.exit_cause()
            ))),
        }
    }

    pub async fn pause(&mut self) -> anyhow::Result<()> {
        self.watch = None;
        self.instance.pause().await
    }

    pub async fn resume(&mut self) -> anyhow::Result<()> {
        self.instance.resume().await?;
        self.start_watching();
        if std::mem::take(&mut self.frozen) {
            self.channel.start_clock();
            // Also needed after an unanswered freeze: a save moves what is in the guest agent's
            // FIFO to where `poll` does not see it, until more arrives.
            self.during(self.channel.tell(&AgentRequest::Thaw)).await;
        }
        Ok(())
    }

    /// Readies a running guest agent for a save, and returns its live jobs. The next resume undoes
    /// it.
    pub async fn freeze(&mut self) -> Vec<LiveJob> {
        self.freeze_within(FREEZE_TIMEOUT).await
    }

    pub async fn freeze_within(&mut self, time: Duration) -> Vec<LiveJob> {
        let jobs = tokio::time::timeout(time, self.channel.ask(&AgentRequest::Freeze));
        let jobs = self.during(jobs).await;
        self.frozen = true;
        self.channel.stop_clock();
        let mut jobs: Vec<LiveJob> = jobs.and_then(|jobs| jobs.ok()?.ok()).unwrap_or_default();
        // These go into the record, and an honest guest agent's are within the bounds.
        jobs.retain(|job| job.id.len() + job.summary.len() <= MAX_JOB_BYTES);
        jobs.truncate(MAX_LIVE_JOBS);
        jobs
    }

    /// Returns when the guest agent's health has changed, or gVisor has died.
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.health.changed() => {}
            () = self.instance.exited() => {}
        }
    }

    /// Gives up on `work` if gVisor dies.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => Some(result),
            () = self.instance.exited() => None,
        }
    }

    pub fn exit_cause(&self) -> String {
        if self.instance.meter.ran_out_of_memory() {
            let memory_mb = self.instance.meter.memory_limit() >> 20;
            return format!("it ran out of memory, with memory_mb at {memory_mb}");
        }
        self.instance.panic().map_or("gVisor died".into(), |panic| format!("gVisor died ({panic})"))
    }

    fn start_watching(&mut self) {
        self.watch.get_or_insert_with(|| {
            let (meter, channel) = (self.instance.meter.clone(), self.channel.clone());
            let disk = disk_use::watch(meter.clone());
            let memory = oom::watch(self.capacity.clone(), meter, channel, self.growth.clone());
            AbortOnDropHandle::new(tokio::spawn(async { tokio::join!(memory, disk).0 }))
        });
    }
}

impl Drop for LiveInstance {
    fn drop(&mut self) {
        self.channel.close(Error::internal("the sandbox's instance is gone"));
    }
}
