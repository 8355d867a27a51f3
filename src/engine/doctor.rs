//! Finds out whether this host can run sandboxes, by running one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{Engine, Error, NewSandbox, Owner, Result, RunOptions};
use crate::wire::{Command, Envs, Status, View, Work};

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub subject: String,
    /// What was found, or what is wrong and how to mend it.
    pub finding: Result<String, String>,
}

impl Engine {
    pub async fn examine(self: &Arc<Self>, owner: &Owner) -> Vec<Check> {
        let check = |subject: &str, finding| Check { subject: subject.into(), finding };
        let host = self.runtime.host().await.map_err(|error| format!("{error:#}"));
        let host =
            host.map(|host| format!("{}, cgroup v{}", host.runsc(), self.runtime.cgroup_version()));
        let image = self.choose_image(None, None).map(|(name, _)| format!("{name} is the default"));
        let mut checks =
            vec![check("runtime", host), check("image", image.map_err(|error| error.message))];
        if checks.iter().all(|check| check.finding.is_ok()) {
            checks.push(check("sandbox", self.probe(owner).await.map_err(|error| error.message)));
        }
        checks
    }

    async fn probe(self: &Arc<Self>, owner: &Owner) -> Result<String> {
        let started = Instant::now();
        let command = Command { line: "echo $((6 * 7))".into(), ..Command::default() };
        let options = RunOptions { envs: Envs::new(), timeout: Some(Duration::from_secs(30)) };
        let view = View { wait_ms: 60_000, max_bytes: 1024, raw: false };
        let run = self.with_throwaway(owner, NewSandbox::default(), |lease| async move {
            // Letting go of the sandbox pauses it, so the command also proves that it resumes.
            let sandbox = lease.sandbox.clone();
            drop(lease);
            sandbox.describe().await?;
            self.run(
                &sandbox.enter().await?,
                Work::Command(command),
                options,
                view,
                &CancellationToken::new(),
            )
            .await
        });
        let report = run.await?.report;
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
