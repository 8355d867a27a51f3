//! The control requests that stream bytes: runs and copies.

use std::convert::Infallible;
use std::fs::File;
use std::path::Path;

use super::session::{Session, gone};
use super::{Event, Exec, RunOnce};
use crate::api::Wording;
use crate::api::mcp::tools::{self, LocalSource};
use crate::service::{
    Batch, Call, Follower, Lease, NewSandbox, Result, RunOptions, Upload, UploadKind,
};
use crate::wire::{
    Cell, Exported, FileKind, JobKind, Note, Remedy, Report, Source, Status, Stored,
};

/// What a shell exits with for a program that is not there.
const EXIT_NO_PROGRAM: i32 = 127;

impl Session<'_> {
    pub async fn run(&self, call: &Call, run: RunOnce) -> Result<Report> {
        let (language, note) = tools::language_named(run.language.as_deref());
        let new = NewSandbox { image: run.image, ..NewSandbox::for_cell(language, &run.code) };
        let work = JobKind::Cell(Cell::new(language, run.code));
        let options = RunOptions::last_cell(run.timeout);
        let streamed = call.with_ephemeral(new, |lease| async move {
            let (mut follower, _) = call.run_piped(&lease, work, options).await?;
            self.pass_output(call, &mut follower).await
        });
        let mut report = streamed.await?;
        report.notes.extend(note);
        Ok(report)
    }

    pub async fn exec(&self, call: &Call, exec: Exec) -> Result<Report> {
        let Exec { sandbox, command, envs, user } = exec;
        let lease = call.enter(&sandbox).await?.with_user(user)?;
        let _stream = lease.as_stream();
        let (work, options) = (JobKind::Command(command), RunOptions { envs, timeout: None });
        let (mut follower, run) = match call.run_piped(&lease, work, options).await {
            Err(error) if error.remedy == Some(Remedy::UseShell) => {
                let (exit_code, notes) = (Some(EXIT_NO_PROGRAM), vec![error.into_note()]);
                return Ok(Report {
                    status: Status::Failed,
                    exit_code,
                    notes,
                    ..Report::default()
                });
            }
            started => started?,
        };
        let (report, ()) = {
            let over = self.cancel.child_token();
            let output = async {
                let _at_the_end = over.clone().drop_guard();
                self.pass_output(call, &mut follower).await
            };
            tokio::join!(output, async {
                drop(over.run_until_cancelled(self.pass_input(&lease, &run.job)).await)
            })
        };
        follower.cancel();
        report
    }

    pub async fn copy_in(
        &self,
        call: &Call,
        sandbox: &str,
        (mut path, name): (String, Option<String>),
        source: LocalSource,
        file: File,
    ) -> Result<Stored> {
        let kind = match source {
            LocalSource::File { name, executable } => UploadKind::File { name, executable },
            LocalSource::Folder { .. } => UploadKind::Folder,
        };
        let lease = call.enter(sandbox).await?;
        if let (UploadKind::Folder, Some(name)) = (&kind, name)
            && lease.list_files(path.clone(), 1, 1).await?.kind == Some(FileKind::Directory)
        {
            path = Path::new(&path).join(name).display().to_string();
        }
        Ok(lease.upload(path, Upload { kind, data: Box::new(file) }, &self.cancel).await?.0)
    }

    pub async fn copy_out(&self, call: &Call, sandbox: &str, source: Source) -> Result<Exported> {
        let lease = call.enter(sandbox).await?;
        let send = |(), chunk: Vec<u8>| async move { self.send(Event::Stdout, &chunk).await };
        let ((), exported) = lease.pull(source, (), send, &self.cancel).await?;
        Ok(Exported { notes: worded(exported.notes), ..exported })
    }

    async fn pass_output(&self, call: &Call, follower: &mut Follower) -> Result<Report> {
        loop {
            let Batch { output, report, .. } = call.next_output(follower).await?;
            let streams = [Event::Stdout, Event::Stderr].into_iter().zip(output);
            for (event, bytes) in streams.filter(|(_, bytes)| !bytes.is_empty()) {
                self.send(event, &bytes).await?;
            }
            if let Some(report) = report {
                return Ok(Report { notes: worded(report.notes), ..report });
            }
        }
    }

    /// Returns only when the job accepts no more input, or the client has gone.
    async fn pass_input(&self, lease: &Lease, job: &str) -> Result<Infallible> {
        let mut input = self.input.lock().await;
        loop {
            lease.send_input(job, input.recv().await.ok_or_else(gone)?).await?;
            self.send(Event::Taken, &[]).await?;
        }
    }

    pub async fn send(&self, event: Event, body: &[u8]) -> Result<()> {
        self.connection.send(&event, body, None).await.map_err(|_| gone())
    }
}

/// The client prints only the text of a note.
fn worded(notes: Vec<Note>) -> Vec<Note> {
    Wording::Commands.notes(notes).into_iter().map(Note::from).collect()
}
