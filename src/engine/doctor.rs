//! Finds out whether this host can run sandboxes, by running one.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Engine, Error, NewSandbox, Owner, Result};
use crate::network::Mode;
use crate::runtime::{self, Host};
use crate::wire::Status;

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub subject: String,
    /// What was found, or what is wrong and how to mend it.
    pub finding: Result<String, String>,
    /// Sandboxes work, but the finding is not all that one could wish.
    #[serde(default)]
    pub warning: bool,
}

impl Engine {
    pub async fn examine(self: &Arc<Self>, owner: &Owner) -> Vec<Check> {
        let check =
            |subject: &str, finding| Check { subject: subject.into(), finding, warning: false };
        let warn = |subject, text| Check { warning: true, ..check(subject, Ok(text)) };
        let host = self.runtime.host().await.map_err(|error| format!("{error:#}"));
        let older = host.as_ref().ok().and_then(|host| self.on_other_runsc(owner, host));
        let gaps = host.as_ref().map(|host| self.runtime.gaps(host.kit.manner)).unwrap_or_default();
        let host = host.map(|Host { runsc_path, runsc_version, .. }| {
            let cgroups = runtime::cgroup_version();
            format!("{} ({runsc_version}), cgroup v{cgroups}", runsc_path.display())
        });
        let image = self.choose_image(None, None).map(|(name, _)| format!("{name} is the default"));
        let mut checks =
            vec![check("runtime", host), check("image", image.map_err(|error| error.message))];
        if checks.iter().all(|check| check.finding.is_ok()) {
            let probed = self.probe(owner).await.map_err(|error| error.cause().into());
            let works = probed.is_ok();
            checks.push(check("sandbox", probed));
            if works {
                let woken = self.probe_hibernation().await;
                checks.push(check("waking", woken.map_err(|error| error.cause().into())));
            }
        }
        if self.network.settings.ceiling != Mode::None && checks[0].finding.is_ok() {
            let able = self.network.check_host().await;
            checks.extend(able.err().map(|error| warn("network", format!("{error:#}"))));
        }
        checks.extend(gaps.into_iter().map(|gap| warn("limits", gap)));
        checks.extend(older.map(|older| warn("older", older)));
        checks
    }

    /// Names the sandboxes and snapshots that keep a gVisor which has been replaced. Root is told of
    /// everyone's.
    fn on_other_runsc(&self, owner: &Owner, host: &Host) -> Option<String> {
        let sandboxes = self.registry.lock().all().into_iter().map(|sandbox| {
            let record = sandbox.record();
            (record.id.clone(), record.owner.clone(), record.machine.runsc.clone())
        });
        let snapshots = self.snapshots.select(|_| true).into_iter().map(|snapshot| {
            let record = &snapshot.record;
            (record.id.clone(), record.owner.clone(), record.machine.runsc.clone())
        });
        let mut older: Vec<String> = sandboxes
            .chain(snapshots)
            .filter(|(_, whose, _)| *owner == Owner::Uid(0) || *whose == owner.to_string())
            .filter(|(_, _, runsc)| runsc.digest != host.kit.runsc.name)
            .map(|(id, _, runsc)| format!("\n        {id} ({})", runsc.version))
            .collect();
        older.sort();
        (!older.is_empty()).then(|| {
            format!(
                "these keep the gVisor that they were born on; to move one, download its files \
                 into a new sandbox{}",
                older.concat()
            )
        })
    }

    async fn probe_hibernation(self: &Arc<Self>) -> Result<String> {
        let started = Instant::now();
        let probed = self.probe_wake(&self.default_plan().await?, true).await;
        self.tidy().await;
        probed?;
        let took = started.elapsed().as_millis();
        Ok(format!("hibernated and woke a sandbox with its processes in {took} ms"))
    }

    async fn probe(self: &Arc<Self>, owner: &Owner) -> Result<String> {
        let started = Instant::now();
        let run = self.with_throwaway(owner, NewSandbox::default(), |lease| async move {
            // Letting go of the sandbox pauses it, so the command also proves that it resumes.
            let sandbox = lease.sandbox.clone();
            drop(lease);
            sandbox.describe(&self.limits).await?;
            self.run_own(&sandbox.enter().await?, "echo $((6 * 7))".into()).await
        });
        let report = run.await?;
        if report.status != Status::Ok || report.stdout != "42\n" {
            return Err(Error::internal(format_args!(
                "the image's shell gave {report:?}; rebuild the image"
            )));
        }
        Ok(format!(
            "booted, paused, resumed and ran a command in {} ms",
            started.elapsed().as_millis()
        ))
    }
}
