//! Creates one sandbox or many alike, and waits until all of them have booted or none is left.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::{join_all, try_join_all};
use tokio_util::sync::CancellationToken;

use super::{Sandbox, TaskCommand};
use crate::engine::pool::Content;
use crate::engine::{Code, Description, Engine, Error, NewSandbox, Owner, Result};
use crate::store::EndReason;
use crate::wire::Identity;

pub const MAX_COUNT: usize = 100;

pub fn check_count(count: usize, new: &NewSandbox) -> Result<()> {
    if !(1..=MAX_COUNT).contains(&count) {
        return Err(Code::InvalidArgument.because(format!("give a count from 1 to {MAX_COUNT}")));
    }
    if new.reuse {
        return Err(Code::InvalidArgument
            .because("reuse finds a single sandbox; leave out either reuse or count"));
    }
    Ok(())
}

impl Engine {
    /// Returns the sandbox, and whether it is new.
    pub async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        cancel: &CancellationToken,
    ) -> Result<(Description, bool)> {
        let has_identity = new.identity != Identity::default();
        let (sandbox, created) = self.start(owner, new, false).await?;
        let description = match created {
            true => self.await_boot(&sandbox, has_identity, cancel).await?,
            false => sandbox.describe(&self.limits).await?,
        };
        Ok((description, created))
    }

    /// All or none.
    pub async fn create_many(
        self: &Arc<Self>,
        owner: &Owner,
        mut new: NewSandbox,
        count: usize,
        cancel: &CancellationToken,
    ) -> Result<Vec<Description>> {
        check_count(count, &new)?;
        let mut bytes_each = 0;
        if let Some(name) = &mut new.from_snapshot {
            let snapshot = self.snapshots.obtain(owner, name).await?;
            // The name could pass to another snapshot meanwhile.
            name.clone_from(&snapshot.record.id);
            bytes_each = snapshot.record.checkpoint.memory_bytes;
        } else if new.envs.is_empty() {
            let boot_spec = self.image_boot_spec(owner, &new).await?;
            let template = self.pool.template(&boot_spec, &Content::Libraries, owner);
            bytes_each = template.map_or(0, |template| template.memory_bytes);
        }
        self.capacity.check_batch(owner, count, bytes_each)?;

        let (has_identity, mut sandboxes) = (new.identity != Identity::default(), Vec::new());
        let all = async {
            for _ in 0..count {
                sandboxes.push(self.start(owner, new.clone(), false).await?.0);
            }
            try_join_all(sandboxes.iter().map(|it| self.await_boot(it, has_identity, cancel))).await
        };
        let error = match all.await {
            Ok(descriptions) if !cancel.is_cancelled() => return Ok(descriptions),
            result => result.err().unwrap_or_else(Error::cancelled),
        };
        sandboxes.iter().for_each(|it| it.abandon("the call that made it could not make them all"));
        join_all(sandboxes.iter().map(|sandbox| sandbox.gone())).await;
        // A daemon that is stopping has saved some for the next one.
        let saved = sandboxes.iter().filter(|sandbox| sandbox.artifacts().is_some());
        Err(match saved.map(|sandbox| &*sandbox.id).collect::<Vec<_>>().join(", ") {
            ids if ids.is_empty() => error.context("no sandbox was created"),
            ids => error.halfway(format!("only these were created, and are yours to kill ({ids})")),
        })
    }

    async fn await_boot(
        &self,
        sandbox: &Arc<Sandbox>,
        has_identity: bool,
        cancel: &CancellationToken,
    ) -> Result<Description> {
        let mut booted = std::pin::pin!(async {
            // Only the guest knows its users. This also makes the working folder.
            if has_identity {
                let tried = async { sandbox.enter().await?.list_files(".".into(), 1, 0).await };
                if let Err(error) = tried.await {
                    let cause = "its user or workdir was unusable";
                    self.sandboxes.kill(std::slice::from_ref(sandbox), cause).await?;
                    return Err(error);
                }
            }
            sandbox.describe(&self.limits).await
        });
        // A caller who has given up may be about to ask for it again by its name.
        let is_named = sandbox.record().name.is_some();
        let result = match is_named {
            true => Some((&mut booted).await),
            false => cancel.run_until_cancelled(&mut booted).await,
        };
        if cancel.is_cancelled() {
            // Under the lock, so that nobody can find it between this check and its removal.
            let mut index = self.sandboxes.lock();
            if !sandbox.was_looked_up.load(Ordering::Relaxed) {
                index.remove(sandbox);
                sandbox.abandon("the call that made it was cancelled");
                return Err(Error::cancelled());
            }
        }
        match result {
            Some(result) => result,
            None => booted.await,
        }
    }
}

impl Sandbox {
    /// Ends a new sandbox, without a boot if it is still waiting for its turn.
    pub(super) fn abandon(&self, cause: &str) {
        self.abandoned.cancel();
        self.command(TaskCommand::End(EndReason::Killed, cause.into()));
    }
}
