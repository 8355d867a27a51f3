//! Finds out whether this host can run sandboxes, by running one.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::engine::{Code, Engine, Error, HostReport, NewSandbox, Owner, Result, Verification};
use crate::wire::{Note, Remedy, Status};

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub subject: String,
    /// What was found, or what is wrong and how to mend it.
    pub finding: Result<String, Note>,
    /// Sandboxes work, but the finding is not all that one could wish.
    #[serde(default)]
    pub warning: bool,
}

impl Check {
    fn new(subject: &str, finding: Result<String>) -> Self {
        let finding = finding.map_err(|error| Note {
            remedy: error.remedy.filter(|&remedy| remedy != Remedy::RunDoctor),
            text: error.message,
        });
        Self { subject: subject.into(), finding, warning: false }
    }

    fn warning(subject: &str, finding: String) -> Self {
        Self { warning: true, ..Self::new(subject, Ok(finding)) }
    }
}

pub async fn run(engine: &Arc<Engine>, owner: &Owner) -> Vec<Check> {
    let host = HostReport::of(engine, owner).await.map_err(Error::internal);
    let runtime = host.as_ref().map_err(Error::clone).map(|host| {
        let HostReport { runsc_path, runsc_version, cgroup_version, .. } = host;
        format!("{} ({runsc_version}), cgroup v{cgroup_version}", runsc_path.display())
    });
    let image = engine.images.default_name(owner).map(|name| format!("{name} is the default"));
    let mut checks = vec![Check::new("runtime", runtime), Check::new("image", image)];
    checks.extend(host.iter().map(storage));
    if let Some(cluster) = engine.cluster() {
        checks.push(Check::new("cluster", cluster.examine().await));
    }
    let all_pass = |checks: &[Check]| checks.iter().all(|check| check.finding.is_ok());
    if all_pass(&checks) {
        checks.push(Check::new("sandbox", try_sandbox(engine, owner).await));
    }
    if all_pass(&checks) {
        checks.push(Check::new("waking", try_hibernation(engine).await));
    }
    checks.extend(host.into_iter().flat_map(warnings));
    checks
}

pub async fn verify(engine: &Arc<Engine>, cancel: CancellationToken) -> Check {
    let finding = Verification::run(engine, cancel).await.and_then(|verification| {
        let Verification { checkpoints, chunks, affected } = verification;
        let list: String =
            affected.iter().map(|(id, owner)| format!("\n        {id} ({owner})")).collect();
        match list.is_empty() {
            true => Ok(format!("{checkpoints} checkpoints and {chunks} chunks are whole")),
            false => Err(Code::Conflict.because(format!(
                "these have a damaged checkpoint; hibernate any that is awake to replace it, and \
                 restore the others from a backup{list}"
            ))),
        }
    });
    Check::new("stored", finding)
}

fn storage(host: &HostReport) -> Check {
    let finding = match &host.overlay_because {
        None => "host: files outlive a crash, and copies share them".into(),
        Some(cause) => {
            format!("overlay; host storage would keep files through a crash, but {cause}")
        }
    };
    Check::new("storage", Ok(finding))
}

fn warnings(host: HostReport) -> Vec<Check> {
    let network = host.network_problem.map(|problem| Check::warning("network", problem));
    let limits = host.unenforced_limits.into_iter().map(|limit| Check::warning("limits", limit));
    let list: String =
        host.on_other_runsc.iter().map(|(id, runsc)| format!("\n        {id} ({runsc})")).collect();
    let older = (!list.is_empty()).then(|| {
        let finding = format!(
            "these keep the gVisor that they were created on; to move a sandbox, restart it{list}"
        );
        Check::warning("older", finding)
    });
    let sudo = (!host.has_setuid).then(|| {
        let finding = "this runsc ignores set-user-ID bits, so sudo works only for root; give a \
                       call the user root, or get a current gVisor with `cryobox setup`";
        Check::warning("sudo", finding.into())
    });
    network.into_iter().chain(limits).chain(sudo).chain(older).collect()
}

async fn try_hibernation(engine: &Arc<Engine>) -> Result<String> {
    let started = Instant::now();
    HostReport::try_hibernation(engine).await?;
    let took = started.elapsed().as_millis();
    Ok(format!("hibernated and woke a sandbox with its processes in {took} ms"))
}

async fn try_sandbox(engine: &Arc<Engine>, owner: &Owner) -> Result<String> {
    let started = Instant::now();
    let cancel = Default::default();
    let run = engine.with_ephemeral(owner, NewSandbox::default(), &cancel, |lease| async move {
        // Dropping the lease pauses the sandbox, so the command also proves that it resumes.
        let sandbox = lease.into_sandbox();
        sandbox.describe(&engine.limits).await?;
        sandbox.enter().await?.run_internal("echo $((6 * 7))".into()).await
    });
    let report = run.await?;
    if report.status != Status::Ok || report.stdout != "42\n" {
        return Err(Error::internal(format_args!(
            "the image's shell gave {report:?}; rebuild the image"
        )));
    }
    let took = started.elapsed().as_millis();
    Ok(format!("booted, paused, resumed and ran a command in {took} ms"))
}
