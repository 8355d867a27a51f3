//! Host folders and volumes in sandboxes.
//!
//! A sandbox's record has only their paths and names. Each boot opens them anew, with the owner's
//! rights as they are then. One that cannot be opened gets a stand-in, and the sandbox goes on.

mod request;
mod shares;
mod volume_files;
pub(super) mod volumes;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::sandbox::Sandbox;
use super::sandbox::live_instance::LiveInstance;
use super::{Engine, Owner, Result, blocking};
use crate::runtime::mounts::{Attachment, HostFolder, Outcome, Source};
use crate::store::{Mount, MountSource, SandboxConfig};
use crate::wire::{AgentRequest, Feature, Note};

pub use request::{Access, Grant, NewMount, merged};
pub use shares::{Share, Shares};
pub use volume_files::{Ownership, VolumeEntry, VolumeFiles};
pub use volumes::{Volume, VolumeInfo, Volumes};

const DETACHED: &str = "it was the exporting host's; make a copy with a mount of its own";

impl Engine {
    /// The folders that an operator has shared with a token.
    pub fn shares_of(&self, owner: &Owner) -> Shares {
        let Owner::Token(name) = owner else { return Shares::default() };
        self.shares.get(name).cloned().unwrap_or_default()
    }

    /// Without an owner, each is a stand-in. That is for a copy whose work must reach nobody.
    pub(super) async fn attachments(
        &self,
        owner: Option<&Owner>,
        mounts: &[Mount],
        instance: &str,
    ) -> Vec<Attachment> {
        let mut attachments = Vec::new();
        for mount in mounts {
            let source = match owner {
                Some(owner) => self.source_of(owner, mount, instance).await,
                None => Ok(Source::StandIn("this is a copy".into())),
            };
            attachments.push(Attachment {
                source: source.unwrap_or_else(|error| Source::StandIn(error.message)),
                read_only: mount.read_only,
                protected: mount.protected.clone(),
                protected_later: mount.protected_later.clone(),
                protects_new_names: mount.protects_new_names,
            });
        }
        attachments
    }

    async fn source_of(&self, owner: &Owner, mount: &Mount, instance: &str) -> Result<Source> {
        match &mount.source {
            MountSource::Detached => Ok(Source::StandIn(DETACHED.into())),
            MountSource::Host(path) => {
                let (shares, wanted) = (self.shares_of(owner), mount.access());
                if matches!(owner, Owner::Token(_)) && !shares.covers(path, wanted) {
                    return Ok(Source::StandIn("the operator no longer shares it so".into()));
                }
                let (path, uid) = (path.clone(), owner.host_uid());
                Ok(Source::Host(HostFolder { path, uid, guest_ids: mount.guest_ids }))
            }
            MountSource::Volume(name) => {
                let (volume, instance) = (self.volume(owner, name).await?, instance.to_owned());
                blocking(move || {
                    volume.disk.provide_room(&instance, volume.record().size_mb << 20);
                    Ok(volume.disk.source()?)
                })
                .await
            }
        }
    }

    /// Gives a sandbox's running guest the mounts that it lacks, and has it trust the gateway.
    pub(super) async fn equip(
        &self,
        sandbox: &Sandbox,
        live: &mut LiveInstance,
        config @ SandboxConfig { mounts, .. }: &SandboxConfig,
    ) -> Result<()> {
        // A guest agent that has hung would not answer, and has had these before.
        let has_hung = live.health.borrow().silent;
        if !has_hung {
            self.trust_gateway(live, config).await?;
        }
        if mounts.is_empty() {
            return Ok(());
        }
        if live.mount_outcomes.is_none() && live.channel.supports(Feature::Mounts) {
            let attachments =
                self.attachments(Some(&sandbox.owner), mounts, live.instance.name()).await;
            let attached = self.runtime.attach(&live.instance, attachments).await?;
            live.mount_outcomes = Some(attached.finish().await);
        }
        if !has_hung {
            let paths = mounts.iter().map(|mount| mount.path.clone()).collect();
            live.execute(&AgentRequest::Mount { paths }).await?;
        }
        let mut mounts = mounts.clone();
        for (mount, outcome) in mounts.iter_mut().zip(live.mount_outcomes.iter().flatten()) {
            take_in(sandbox, mount, outcome);
        }
        self.keep_protected(live, &mounts);
        Ok(())
    }

    /// For an instance that an earlier daemon has attached them to.
    pub(super) async fn resume_mounts(
        &self,
        owner: &Owner,
        live: &mut LiveInstance,
        mounts: &[Mount],
    ) {
        let _room_for_volumes = self.attachments(Some(owner), mounts, live.instance.name()).await;
        self.keep_protected(live, mounts);
    }

    fn keep_protected(&self, live: &mut LiveInstance, mounts: &[Mount]) {
        let slots: Vec<_> = mounts.iter().map(Mount::all_protected).collect();
        if slots.iter().all(Vec::is_empty) {
            return;
        }
        let (runtime, instance) = (Arc::clone(&self.runtime), live.instance.name().to_owned());
        let protect = async move {
            while let Err(error) = runtime.keep_protected(&instance, slots.clone()).await {
                tracing::warn!(instance, "cannot protect its mounts: {error:#}");
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        };
        live.protection = Some(AbortOnDropHandle::new(tokio::spawn(protect)));
    }
}

/// Tells the caller what has become of a mount, and keeps what is newly protected in the record.
fn take_in(sandbox: &Sandbox, mount: &mut Mount, Outcome { failure, appeared }: &Outcome) {
    sandbox.add_notes(failure.iter().map(|cause| not_mounted(mount, cause)).collect());
    if appeared.is_empty() {
        return;
    }
    mount.protected_later.extend(appeared.iter().cloned());
    for recorded in sandbox.record().config.mounts.iter_mut().filter(|it| it.path == mount.path) {
        recorded.protected_later = mount.protected_later.clone();
    }
    let paths = appeared.iter().map(|name| Path::new(&mount.path).join(name).display().to_string());
    let note = format!(
        "these are new, and read-only from now on, since the host's programs obey them: {}. If the \
         sandbox made them, the user should read them before working in that folder",
        paths.collect::<Vec<_>>().join(", ")
    );
    sandbox.add_notes(vec![note.into()]);
}

fn not_mounted(Mount { path, source, .. }: &Mount, cause: &str) -> Note {
    let remedy = match source {
        MountSource::Detached => "",
        _ => ". It is tried again when the sandbox next wakes or restarts",
    };
    format!("{path} is not mounted, and takes no data, because {cause}{remedy}").into()
}

pub fn not_rolled_back(mounts: &[Mount]) -> Vec<Note> {
    note_on(mounts, "and were not rolled back")
}

pub fn not_copied(mounts: &[Mount]) -> Vec<Note> {
    note_on(mounts, "which this copy shares with its source")
}

fn note_on(mounts: &[Mount], consequence: &str) -> Vec<Note> {
    let paths: Vec<&str> = mounts.iter().map(|mount| &*mount.path).collect();
    let note =
        || format!("the files in {} are in a mount or volume, {consequence}", paths.join(", "));
    (!paths.is_empty()).then(|| note().into()).into_iter().collect()
}

impl Mount {
    pub(super) fn new(path: String, source: MountSource, read_only: bool) -> Self {
        let (protected, protected_later, protects_new_names, guest_ids) = Default::default();
        Self { path, source, read_only, protected, protected_later, protects_new_names, guest_ids }
    }

    fn all_protected(&self) -> Vec<PathBuf> {
        [&self.protected[..], &self.protected_later].concat()
    }

    fn access(&self) -> Access {
        if self.read_only { Access::ReadOnly } else { Access::ReadWrite }
    }
}
