//! The requests whose bytes flow while they last: runs and copies.

use std::convert::Infallible;
use std::fs::File;
use std::path::Path;

use super::session::{Session, gone};
use super::{Event, Exec, RunOnce};
use crate::engine::{Lease, NewSandbox, Result, RunOptions, Upload, UploadKind};
use crate::mcp::tools::{self, LocalSource};
use crate::wire::{Cell, Exported, FileKind, Report, Source, Stored, Work};

impl Session<'_> {
    pub async fn run(&self, run: RunOnce) -> Result<Report> {
        let (language, note) = tools::language_named(run.language.as_deref());
        let new =
            NewSandbox { image: run.image, language: Some(language), ..NewSandbox::default() };
        let work = Work::Cell(Cell { language, code: run.code, reset: false });
        let options = RunOptions::last_cell(run.timeout);
        let streamed = self.engine.with_throwaway(&self.owner, new, |lease| async move {
            let job = self.engine.run_piped(&lease, work, options, &self.cancel).await?;
            self.pass_output(&lease, &job).await
        });
        let mut report = streamed.await?;
        report.notes.extend(note);
        Ok(report)
    }

    pub async fn exec(&self, Exec { sandbox, command, envs }: Exec) -> Result<Report> {
        let lease = self.engine.enter(&self.owner, &sandbox).await?;
        let _stream = lease.as_stream();
        let (work, options) = (Work::Command(command), RunOptions { envs, timeout: None });
        let job = self.engine.run_piped(&lease, work, options, &self.cancel).await?;
        let (report, ()) = {
            let over = self.cancel.child_token();
            let output = async {
                let _at_the_end = over.clone().drop_guard();
                self.pass_output(&lease, &job).await
            };
            tokio::join!(output, async {
                drop(over.run_until_cancelled(self.pass_input(&lease, &job)).await)
            })
        };
        if report.is_err() {
            lease.hang_up(job).await;
        }
        report
    }

    pub async fn copy_in(
        &self,
        sandbox: &str,
        (mut path, name): (String, Option<String>),
        source: LocalSource,
        file: File,
    ) -> Result<Stored> {
        let kind = match source {
            LocalSource::File { name, executable } => UploadKind::File { name, executable },
            LocalSource::Folder { .. } => UploadKind::Folder,
        };
        let lease = self.engine.enter(&self.owner, sandbox).await?;
        if let (UploadKind::Folder, Some(name)) = (&kind, name)
            && lease.list_files(path.clone(), 1, 1).await?.kind == Some(FileKind::Directory)
        {
            path = Path::new(&path).join(name).display().to_string();
        }
        Ok(lease.upload(path, Upload { kind, data: Box::new(file) }, &self.cancel).await?.0)
    }

    pub async fn copy_out(&self, sandbox: &str, path: String) -> Result<Exported> {
        let lease = self.engine.enter(&self.owner, sandbox).await?;
        let send = |(), chunk: Vec<u8>| async move { self.send(Event::Stdout, &chunk).await };
        Ok(lease.pull(Source::Path(path), (), send, &self.cancel).await?.1)
    }

    async fn pass_output(&self, lease: &Lease, job: &str) -> Result<Report> {
        loop {
            let (output, report) = lease.drain(job, &self.cancel).await?;
            let streams = [Event::Stdout, Event::Stderr].into_iter().zip(output);
            for (event, bytes) in streams.filter(|(_, bytes)| !bytes.is_empty()) {
                self.send(event, &bytes).await?;
            }
            if let Some(report) = report {
                return Ok(report);
            }
        }
    }

    /// Ends if the job takes no more.
    async fn pass_input(&self, lease: &Lease, job: &str) -> Result<Infallible> {
        let mut input = self.input.lock().await;
        loop {
            lease.give(job, input.recv().await.ok_or_else(gone)?).await?;
            self.send(Event::Taken, &[]).await?;
        }
    }

    async fn send(&self, event: Event, body: &[u8]) -> Result<()> {
        self.link.send(&event, body, None).await.map_err(|_| gone())
    }
}
