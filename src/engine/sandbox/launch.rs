//! A caller's order for new sandboxes, from its first check to the notes on its result.

use std::sync::Arc;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::engine::{Description, Engine, NewSandbox, NoticeReader, Owner, Result, RunOptions};
use crate::wire::{Command, Envs, JobKind, Note, ReportOptions};

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub new: NewSandbox,
    /// With it, they are made all or none.
    pub count: Option<usize>,
    pub run_image_command: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Creation {
    pub sandbox: Description,
    /// False if an existing one was reused.
    pub created: bool,
    /// The job that runs the image's own command.
    pub job: Option<String>,
    pub notes: Vec<Note>,
}

impl Engine {
    /// Returns at least one.
    pub async fn launch(
        self: &Arc<Self>,
        owner: &Owner,
        order: Order,
        cancel: &CancellationToken,
    ) -> Result<Vec<Creation>> {
        match self.cluster() {
            Some(cluster) => Box::pin(cluster.create(owner, order, cancel)).await,
            None => self.launch_here(owner, order, cancel).await,
        }
    }

    pub(in crate::engine) async fn launch_here(
        self: &Arc<Self>,
        owner: &Owner,
        Order { new, count, run_image_command }: Order,
        cancel: &CancellationToken,
    ) -> Result<Vec<Creation>> {
        let command = match run_image_command {
            true => Some(self.image_command(owner, &new).await?),
            false => None,
        };
        let sandboxes = match count {
            Some(count) => self
                .create_many(owner, new, count, cancel)
                .await?
                .into_iter()
                .map(|it| (it, true))
                .collect(),
            None => vec![self.create(owner, new, cancel).await?],
        };
        let finish = |sandbox| self.finish_creation(owner, sandbox, command.clone(), cancel);
        Ok(join_all(sandboxes.into_iter().map(finish)).await)
    }

    async fn finish_creation(
        &self,
        owner: &Owner,
        (sandbox, created): (Description, bool),
        command: Option<Vec<String>>,
        cancel: &CancellationToken,
    ) -> Creation {
        let record = &sandbox.record;
        // If it is reused, a rollback is for the next run to report as well.
        let reader = if created { NoticeReader::Tool } else { NoticeReader::Unconfirmed };
        let notices = self.sandboxes.get(owner, &record.id).map(|it| it.take_notices(reader));
        let mut notes = notices.unwrap_or_default().notes;
        notes.extend(self.unenforced_limits(record).into_iter().map(Note::from));
        notes.extend(self.cluster().filter(|_| record.config.has_mounts()).map(|cluster| {
            let host = cluster.name();
            format!("it has a mount or volume, so it stays on the host {host}, and waits whenever that is down").into()
        }));
        let mut job = None;
        if let Some(argv) = command.filter(|_| created) {
            // The sandbox is there all the same, and may show what is wrong.
            match self.start_job(owner, &record.id, argv, cancel).await {
                Ok(started) => job = Some(started),
                Err(error) => {
                    notes.push(format!("its command did not start: {}", error.message).into())
                }
            }
        }
        Creation { sandbox, created, job, notes }
    }

    async fn start_job(
        &self,
        owner: &Owner,
        sandbox: &str,
        argv: Vec<String>,
        cancel: &CancellationToken,
    ) -> Result<String> {
        let (lease, line) =
            (self.sandboxes.find(owner, sandbox).await?.enter().await?, argv.join(" "));
        let work = JobKind::Command(Command { line, argv, keep_stdin: true, ..Command::default() });
        let (options, view) =
            (RunOptions { envs: Envs::new(), timeout: None }, Some(ReportOptions::raw(0, 0)));
        Ok(lease.run(&self.images, work, options, view, cancel).await?.job)
    }
}
