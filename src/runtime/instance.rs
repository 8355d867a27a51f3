//! One gVisor instance that has been created.
//!
//! Pausing stops the guest's tasks, then stops gVisor itself, whose timers would otherwise keep
//! using CPU. The cgroup freezer would do both, but quick freezes can kill a sandbox.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::control::Control;
use super::meter::Meter;
use super::process::Process;
use super::runsc::{Bundle, Runsc};

/// How this instance is paused. The first pause finds out.
enum Switch {
    Untried,
    Socket(Control),
    Program,
}

pub struct Instance {
    process: Process,
    bundle: Bundle,
    pub meter: Arc<Meter>,
    runsc: Arc<Runsc>,
    switch: Switch,
    /// gVisor counts pauses, and crashes on a resume that has none to undo.
    paused: bool,
}

impl Instance {
    pub(super) fn new(pid: Pid, bundle: Bundle, meter: Meter, runsc: Arc<Runsc>) -> Result<Self> {
        let process = Process::open(pid).context("the sandbox died as it was created")?;
        ensure!(
            meter.cgroup.contains(pid),
            "runsc did not put the sandbox in its cgroup, so no limit would hold"
        );
        Ok(Self {
            process,
            bundle,
            meter: Arc::new(meter),
            runsc,
            switch: Switch::Untried,
            paused: false,
        })
    }

    pub(super) async fn start(&self) -> Result<()> {
        self.runsc.start(&self.bundle).await
    }

    pub async fn pause(&mut self) -> Result<()> {
        if self.paused {
            return Ok(());
        }
        match &mut self.switch {
            Switch::Untried => self.switch = self.first_pause().await?,
            Switch::Socket(control) => call(control, "Pause").await?,
            Switch::Program => self.runsc.pause(&self.bundle).await?,
        }
        self.paused = true;
        Ok(self.process.signal(Signal::SIGSTOP)?)
    }

    pub async fn resume(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.paused) {
            return Ok(());
        }
        self.process.signal(Signal::SIGCONT)?;
        match &mut self.switch {
            Switch::Socket(control) => call(control, "Resume").await,
            Switch::Untried | Switch::Program => self.runsc.resume(&self.bundle).await,
        }
    }

    /// Returns when gVisor has died.
    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.meter.cgroup.ran_out_of_memory()
    }

    async fn first_pause(&self) -> Result<Switch> {
        if let Some(mut control) = Control::connect(self.runsc.sockets(&self.bundle.id)).await
            && control.call("Pause").await?.success
        {
            return Ok(Switch::Socket(control));
        }
        tracing::warn!(
            sandbox = self.bundle.id,
            "the control socket is unusable; pausing through runsc, which is slower"
        );
        self.runsc.pause(&self.bundle).await?;
        Ok(Switch::Program)
    }
}

async fn call(control: &mut Control, method: &str) -> Result<()> {
    let answer = control.call(method).await?;
    ensure!(answer.success, "gVisor refused to {method}: {}", answer.err);
    Ok(())
}
