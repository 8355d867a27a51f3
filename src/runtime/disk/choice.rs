//! Chooses the storage that new sandboxes get.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use crate::runtime::runsc::RunscFailure;
use crate::runtime::{
    InstanceSpec, Priority, Resources, Runtime, RuntimeBinaries, blocking, is_disk_full, is_root,
};

const PROBE_RESOURCES: Resources = Resources { cpus: 1.0, memory_mb: 256, disk_mb: 64 };
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
const OLD_RUNSC: &str = "this runsc cannot save a sandbox that has a deleted file open; run \
    `cryobox setup`, or install a current release of gVisor";

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StorageSetting {
    #[default]
    Auto,
    Host,
    Overlay,
}

#[derive(Clone, PartialEq)]
pub enum Storage {
    Host,
    /// With what stands in the way of host storage, and its remedy.
    Overlay(String),
}

impl Storage {
    pub(in crate::runtime) async fn choose(
        runtime: &Arc<Runtime>,
        binaries: &RuntimeBinaries,
    ) -> Result<Self> {
        let (runtime, binaries) = (runtime.clone(), binaries.clone());
        match runtime.settings.storage {
            StorageSetting::Overlay => {
                Ok(Self::Overlay("the settings say so; remove storage from them".into()))
            }
            _ if !is_root() => {
                Ok(Self::Overlay("the daemon is not root's; use the cryobox service".into()))
            }
            StorageSetting::Host => {
                let prepared = runtime.disk_pool.prepare(&runtime.reaper).await;
                prepared.map(|()| Self::Host).context("cannot use storage = \"host\"")
            }
            // In a task of its own, the probe cleans up even if nobody waits for it any more.
            StorageSetting::Auto => {
                tokio::spawn(async move { choose_by_trying(&runtime, binaries).await }).await?
            }
        }
    }
}

async fn choose_by_trying(
    runtime: &Arc<Runtime>,
    mut binaries: RuntimeBinaries,
) -> Result<Storage> {
    binaries.options.host_storage = true;
    let Err(error) = check(runtime, &binaries).await else { return Ok(Storage::Host) };
    let runtime = runtime.clone();
    let _only_tidying =
        blocking(move || runtime.collect().and(runtime.disk_pool.remove_if_empty())).await;
    // That passes, and should not decide for the daemon's whole life.
    if error.chain().any(is_disk_full) {
        return Err(error);
    }
    Ok(Storage::Overlay(format!("{error:#}")))
}

async fn check(runtime: &Runtime, binaries: &RuntimeBinaries) -> Result<()> {
    let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let folder = runtime.settings.state.join("probes");
    let verdict = folder.join(format!("host-storage-{}-{kernel}", binaries.runsc.name));
    let can_save = match fs::read_to_string(&verdict).ok().and_then(|text| text.parse().ok()) {
        Some(known) => known,
        None => {
            let name = format!("sbx-probe-{:.15}", hex::encode(rand::random::<[u8; 8]>()));
            let found = saves_a_deleted_file(runtime, &name, binaries).await;
            runtime.destroy(&name).await?;
            let found = found?;
            let _ = fs::create_dir_all(&folder).and(fs::write(&verdict, found.to_string()));
            found
        }
    };
    ensure!(can_save, OLD_RUNSC);
    runtime.disk_pool.prepare(&runtime.reaper).await
}

/// Takes every step that a sandbox would, with no image, and a guest that does nothing else.
async fn saves_a_deleted_file(
    runtime: &Runtime,
    name: &str,
    binaries: &RuntimeBinaries,
) -> Result<bool> {
    let instance_spec =
        InstanceSpec::of_probe(runtime, binaries, PROBE_RESOURCES, "hold-deleted-file")?;
    let mut created = runtime.create(name, &instance_spec, Priority::Normal).await?;
    created.prepare(&instance_spec, None).await?;
    let (mut instance, mut pipes) = created.start(&instance_spec, None, false).await?;
    let is_ready = tokio::time::timeout(PROBE_TIMEOUT, pipes.from_agent.read_u8());
    tokio::select! {
        ready = is_ready => ready.context("a trial sandbox did not start")??,
        () = instance.exited() => anyhow::bail!("a trial sandbox died as it started"),
    };
    instance.pause().await?;
    // A refusal is remembered, so it must be no accident.
    for _ in 0..2 {
        match instance.checkpoint(runtime.new_checkpoint()).await {
            Ok(_) => return Ok(true),
            Err(error) if error.is::<RunscFailure>() && !instance.has_exited() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}
