//! Makes a running instance of a plan. A failure leaves nothing behind.

use futures_util::FutureExt;
use futures_util::future::OptionFuture;

use super::awake::Awake;
use super::holds::Holds;
use super::sandbox::Sandbox;
use super::{Code, Engine, Error, Result, blocking, ids};
use crate::image;
use crate::network::{Furniture, Link};
use crate::runtime::{self, Created, Damaged, Mould, Priority, Resources};
use crate::store::{Checkpoint, Machine};
use crate::wire::Request;

/// What to make an instance of.
#[derive(Clone)]
pub struct Plan {
    pub machine: Machine,
    pub checkpoint: Option<Checkpoint>,
    pub holds: Holds,
}

impl Plan {
    pub fn saved(&self) -> Option<runtime::Checkpoint> {
        let (Checkpoint { hash, size, memory_bytes, disk_bytes, .. }, files) =
            self.checkpoint.clone().zip(self.holds.checkpoint.clone())?;
        Some(runtime::Checkpoint { files, hash, size, memory_bytes, disk_bytes })
    }

    pub fn mould(&self, from: Option<&runtime::Checkpoint>) -> Result<Mould> {
        let Machine { cpus, memory_mb, disk_mb, .. } = self.machine;
        let (image, resources) = (&self.holds.image, Resources { cpus, memory_mb, disk_mb });
        Ok(Mould::new((image, &image::root_of(image)), &self.holds.kit, resources, from)?)
    }
}

impl Sandbox {
    /// What its record says that it is.
    pub fn plan(&self) -> Result<Plan> {
        let holds = self.holds().clone().ok_or_else(|| self.farewell())?;
        let record = self.record();
        Ok(Plan { machine: record.machine.clone(), checkpoint: record.checkpoint.clone(), holds })
    }
}

/// An instance that has its link, and no guest yet.
pub struct Blank {
    pub created: Created,
    link: Option<Link>,
}

impl Engine {
    /// Starts a guest afresh, or else `from` a checkpoint, and greets its agent. It is for the
    /// sandbox with the id `claimant`, or with none is ahead of need. One that has hung is let be,
    /// if `lenient`.
    pub(super) async fn boot(
        &self,
        claimant: Option<&str>,
        plan: &Plan,
        from: Option<&runtime::Checkpoint>,
        lenient: bool,
    ) -> Result<Box<Awake>> {
        let verify = |it: runtime::Checkpoint| blocking(move || it.verify().map_err(damaged));
        let verified =
            OptionFuture::from(from.cloned().map(verify)).map(Option::transpose).shared();
        let start = async |Blank { created, link }| {
            let name = created.name().to_owned();
            let started = async {
                // A template holds nobody's work and reaches nothing yet, so it need not wait.
                if plan.checkpoint.is_some() {
                    verified.clone().await?;
                }
                let started = created.start(from).await;
                verified.clone().await?;
                let mut awake = Awake::new(self, started?, link);
                awake.greet(lenient).await.map(|()| awake)
            };
            self.destroy_on_error(&name, started.await).await
        };
        let booted = async {
            let mould = plan.mould(from)?;
            if let Some(spare) = claimant.and_then(|_| self.pool.take_spare(&mould)) {
                match start(spare).await {
                    Ok(awake) => return Ok(awake),
                    Err(error) => tracing::warn!("a spare did not start: {error}"),
                }
            }
            start(self.make_blank(claimant, &mould).await?).await
        };
        match booted.await {
            // Damage comes first, since it would explain any other failure.
            Err(error) => verified.await.and(Err(error)),
            booted => booted,
        }
    }

    pub(super) async fn make_blank(&self, claimant: Option<&str>, mould: &Mould) -> Result<Blank> {
        let name = ids::instance(claimant);
        let priority = if claimant.is_some() { Priority::Normal } else { Priority::Low };
        let made = async {
            let created = self.runtime.create(&name, mould, priority).await?;
            let link = OptionFuture::from(mould.is_linked().then(|| Link::build(created.pid)));
            Ok(Blank { link: link.await.transpose()?, created })
        };
        self.destroy_on_error(&name, made.await).await
    }

    /// Gives a guest that has started afresh what the operator wants in all of them.
    pub(super) async fn furnish(&self, awake: &Awake) -> Result<()> {
        let Furniture { certificates, files } = self.network.furniture.clone();
        if !certificates.is_empty() || !files.is_empty() {
            awake.order(&Request::Furnish { certificates, files }).await?;
        }
        let envs = self.network.settings.envs.clone();
        if envs.is_empty() { Ok(()) } else { awake.order(&Request::Configure { envs }).await }
    }

    pub(super) async fn destroy_on_error<T>(&self, instance: &str, result: Result<T>) -> Result<T> {
        let result = result.map_err(|error| self.blame_disk(error));
        if result.is_err() {
            self.destroy(instance).await;
        }
        result
    }
}

fn damaged(damaged: Damaged) -> Error {
    Code::Internal.because(format!(
        "{damaged}, so nothing was started; put the files back from a backup, or go on from \
         another snapshot or a new sandbox"
    ))
}
