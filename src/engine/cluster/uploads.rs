//! The outbox: records that the database has yet to get, and saves that the bucket has yet to get.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::records::{Standing, Upload};
use super::{Failures, Member};
use crate::engine::sandbox::initial_envs;
use crate::engine::{Engine, Result, Sandbox, host_cpus};

#[derive(Default)]
pub(super) struct Outbox {
    records: Queue,
    saves: Queue,
}

/// A sandbox waits in it once, however often it changes.
#[derive(Default)]
struct Queue {
    waiting: Mutex<(VecDeque<Arc<Sandbox>>, HashSet<usize>)>,
    added: Notify,
}

impl Queue {
    fn push(&self, sandbox: &Arc<Sandbox>) {
        let (order, members) = &mut *self.waiting.lock();
        if members.insert(Arc::as_ptr(sandbox).addr()) {
            order.push_back(sandbox.clone());
            self.added.notify_one();
        }
    }

    fn pop(&self) -> Option<Arc<Sandbox>> {
        let (order, members) = &mut *self.waiting.lock();
        order.pop_front().inspect(|it| _ = members.remove(&Arc::as_ptr(it).addr()))
    }

    async fn next(&self) -> Arc<Sandbox> {
        loop {
            match self.pop() {
                Some(sandbox) => return sandbox,
                None => self.added.notified().await,
            }
        }
    }
}

impl Member {
    /// Its record has changed here.
    pub(in crate::engine) fn note_change(&self, sandbox: &Arc<Sandbox>) {
        self.outbox.records.push(sandbox);
    }

    pub(super) fn start_outbox(self: &Arc<Self>, engine: &Engine) {
        tokio::spawn(engine.closing.clone().run_until_cancelled_owned(self.clone().send_records()));
        for _ in 0..(host_cpus() / 4).max(1) {
            tokio::spawn(
                engine.closing.clone().run_until_cancelled_owned(self.clone().send_saves()),
            );
        }
    }

    /// For a daemon whose sandboxes have all stopped.
    pub(super) async fn flush_records(&self) -> Result<()> {
        while let Some(sandbox) = self.outbox.records.pop() {
            self.send_record(&sandbox).await?;
        }
        Ok(())
    }

    /// Has the bucket and the database get the sandbox's last save, unless they have it.
    pub(super) async fn upload(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let _alone = self.transfers.lock(&sandbox.id).await;
        let (record, saved) = {
            let _no_change_meanwhile = sandbox.writing.lock().await;
            let record = sandbox.record().clone();
            (record, sandbox.boot_spec())
        };
        let is_wanted =
            record.holding.is_some() && record.ending.is_none() && !record.config.has_mounts();
        let Some(saved) = saved.ok().filter(|_| is_wanted && !record.is_last_save_uploaded())
        else {
            return Ok(());
        };
        // A rollback or a restart changes the record a moment before its artifacts.
        if !saved.has_own_artifacts() {
            self.note_change(sandbox);
            return Ok(());
        }
        let envs =
            OptionFuture::from(saved.artifacts.initial_envs.clone().map(initial_envs::read)).await;
        let mut upload = Upload {
            config: saved.config.clone(),
            checkpoint: saved.checkpoint.clone(),
            envs: record.initial.map(|_| envs.flatten().unwrap_or_default()),
            origin: self.origin(),
            timeline: None,
        };
        let source = sandbox.clone();
        let sent = self.transfer(move |transfer| {
            transfer.send(&source.owner, &saved)?;
            transfer.send_timeline(&source)
        });
        upload.timeline = Some(sent.await?);
        let state = record.saved_state();
        self.publish(sandbox, Some((&state, &upload))).await?;
        let at = upload
            .checkpoint
            .filter(|_| record.initial.is_none())
            .map_or(record.created_at, |it| it.at);
        sandbox.record_writer(&self.engine()?.storage).await.note_upload(state, at).await
    }

    async fn send_record(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let has_moved = sandbox.artifacts().is_none() && sandbox.record().ending.is_none();
        if has_moved || matches!(self.standing(sandbox), Standing::Taken | Standing::Ended) {
            return Ok(());
        }
        self.publish_or_give_up(sandbox).await?;
        let record = sandbox.record();
        if record.ending.is_none() && !record.is_last_save_uploaded() && !record.config.has_mounts()
        {
            self.outbox.saves.push(sandbox);
        }
        Ok(())
    }

    async fn send_records(self: Arc<Self>) {
        let mut failures = Failures::default();
        loop {
            let sandbox = self.outbox.records.next().await;
            let sent = self.send_record(&sandbox).await;
            failures.note("write to the cluster's database", &sent);
            if sent.is_err() {
                self.outbox.records.push(&sandbox);
                sleep(self.lease.heartbeat()).await;
            }
        }
    }

    /// It rests for as long as it has worked.
    async fn send_saves(self: Arc<Self>) {
        let mut failures = Failures::default();
        loop {
            let (sandbox, began) = (self.outbox.saves.next().await, Instant::now());
            match self.standing(&sandbox) {
                Standing::Held => {}
                Standing::Taken | Standing::Ended => continue,
                Standing::Unsure => {
                    self.outbox.saves.push(&sandbox);
                    sleep(self.lease.heartbeat()).await;
                    continue;
                }
            }
            let sent = self.upload(&sandbox).await;
            failures.note("upload a save", &sent);
            sandbox.note_unsent(sent.as_ref().err());
            if sent.is_err() {
                self.outbox.records.push(&sandbox);
            }
            let (worked, heartbeat) = (began.elapsed(), self.lease.heartbeat());
            // Its last save may have been replaced meanwhile.
            if let Ok(engine) = self.engine() {
                engine.storage.collect_garbage().await;
            }
            sleep(if sent.is_ok() { worked.min(heartbeat) } else { heartbeat }).await;
        }
    }
}
