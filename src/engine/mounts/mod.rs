//! Host folders and volumes in sandboxes.
//!
//! A sandbox's record has only their paths and names. Each boot opens them anew, with the owner's
//! rights as they are then. One that cannot be opened gets a stand-in, and the sandbox goes on.

mod request;
mod shares;
mod volume_files;
mod volumes;

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::sandbox::Sandbox;
use super::sandbox::live_instance::LiveInstance;
use super::{Engine, Owner, Result, blocking};
use crate::runtime::mounts::{Attachment, HostFolder, Source};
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
        SandboxConfig { mounts, secrets, .. }: &SandboxConfig,
    ) -> Result<()> {
        // A guest agent that has hung would not answer, and has had these before.
        let has_hung = live.health.borrow().silent;
        if !has_hung {
            self.trust_gateway(live, secrets).await?;
        }
        if mounts.is_empty() {
            return Ok(());
        }
        if live.mount_failures.is_none() && live.channel.supports(Feature::Mounts) {
            let attachments =
                self.attachments(Some(&sandbox.owner), mounts, live.instance.name()).await;
            let attached = self.runtime.attach(&live.instance, attachments).await?;
            live.mount_failures = Some(attached.finish().await);
        }
        if !has_hung {
            let paths = mounts.iter().map(|mount| mount.path.clone()).collect();
            live.execute(&AgentRequest::Mount { paths }).await?;
        }
        let failures = mounts.iter().zip(live.mount_failures.iter().flatten());
        let notes = failures.filter_map(|(mount, cause)| Some(not_mounted(mount, cause.as_ref()?)));
        sandbox.add_notes(notes.collect());
        self.keep_protected(live, mounts);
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
        let slots: Vec<_> = mounts.iter().map(|mount| mount.protected.clone()).collect();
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
    fn access(&self) -> Access {
        if self.read_only { Access::ReadOnly } else { Access::ReadWrite }
    }
}
