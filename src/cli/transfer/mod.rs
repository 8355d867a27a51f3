//! `cryobox export`, `import`, `backup` and `restore`.
//!
//! The daemon only writes and reads an archive on a socket. Files, buckets and keys are dealt with
//! here, with the user's own rights and credentials.

mod bucket;
mod key;
mod location;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use tokio::task::spawn_blocking;

use super::client::{self, Client};
use super::{print, progress, warn};
use crate::api::control::{Connection, ControlRequest, Event, ImportOptions, TransferReport};
use key::Key;
use location::Location;

const CLEAN_UP_LIMIT: std::time::Duration = std::time::Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Target {
    /// A file, - for stdout, or s3://BUCKET/PREFIX
    target: PathBuf,
    /// Encrypt it with this key, from `age-keygen -o FILE`
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Source {
    /// A file, - for stdin, or s3://BUCKET/PREFIX for the latest one there
    source: PathBuf,
    /// The key that it was encrypted with
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Leave out the memory, and boot on the files
    #[arg(long)]
    files_only: bool,
    /// Let it bring the runsc with this hash, which then runs on this host; may be repeated
    #[arg(long, value_name = "HASH")]
    allow_runsc: Vec<String>,
}

#[derive(clap::Args)]
pub struct Import {
    #[command(flatten)]
    source: Source,
    /// Give it this name, rather than the one that it had
    #[arg(long)]
    name: Option<String>,
    /// Give it to uid:NUMBER or token:NAME, rather than to you
    #[arg(long)]
    owner: Option<String>,
}

/// Without a subject, this makes a backup.
pub async fn export(client: &Client, subject: Option<String>, target: Target) -> Result<ExitCode> {
    let (key, is_backup) = (Key::load(target.key.as_deref())?, subject.is_none());
    let location = Location::parse(target.target, is_backup)?;
    let context = format!("cannot write to {location}");
    let sink = location.create(key).await.context(context.clone())?;
    let request = subject.map_or(ControlRequest::Backup, ControlRequest::Export);
    let (connection, stream) = begin(client, &request).await?;
    let archive = progress::bar("exporting", None).wrap_read(stream.try_clone()?);
    let mut writing = spawn_blocking(|| sink.write(archive));
    let both = super::until_interrupted(async {
        let written = (&mut writing).await;
        let _ = stream.shutdown(Shutdown::Both);
        Ok((written, end(&connection).await))
    });
    let both = both.await;
    if !writing.is_finished() {
        // So that an unfinished file is removed.
        let _ = stream.shutdown(Shutdown::Both);
        let _ = tokio::time::timeout(CLEAN_UP_LIMIT, writing).await;
    }
    let (written, report) = both?;
    // When one end fails, the other is cut off.
    let (written, report) = match (written?, report) {
        (Err(error), Err(cause)) if is_cut_off(&cause) && !is_cut_short(&error) => {
            return Err(error.context(context));
        }
        (written, report) => (written, report?),
    };
    let (place, bytes) = written
        .context(context.clone())?
        .commit(report.failures.is_empty())
        .await
        .context(context)?;
    let what = describe(&report, is_backup);
    warn(&format!("wrote {what} to {place}, in {}; secrets are included", HumanBytes(bytes)));
    Ok(conclude(&report))
}

pub async fn import(client: &Client, Import { source, name, owner }: Import) -> Result<ExitCode> {
    let report = read(client, source, ImportOptions { name, owner, ..Default::default() }).await?;
    report.items.iter().try_for_each(|item| print(&format!("{}\n", item.id)))?;
    Ok(conclude(&report))
}

pub async fn restore(client: &Client, source: Source) -> Result<ExitCode> {
    let report =
        read(client, source, ImportOptions { is_restore: true, ..Default::default() }).await?;
    warn(&format!("restored {}", describe(&report, true)));
    Ok(conclude(&report))
}

async fn read(client: &Client, source: Source, options: ImportOptions) -> Result<TransferReport> {
    let Source { source, key, files_only, allow_runsc } = source;
    let (key, location) =
        (Key::load(key.as_deref())?, Location::parse(source, options.is_restore)?);
    let context = format!("cannot read {location}");
    let (input, size) = location.open(key).await.context(context.clone())?;
    let request = ControlRequest::Import(ImportOptions { files_only, allow_runsc, ..options });
    let (connection, stream) = begin(client, &request).await?;
    let (input, (failure, mut failed)) =
        (progress::bar("importing", size).wrap_read(input), tokio::sync::oneshot::channel());
    spawn_blocking(move || {
        let _ = send(input, &stream).map_err(|error| failure.send(error));
        stream.shutdown(Shutdown::Write)
    });
    // The daemon may refuse before it has read it all, and the input may then never end.
    let report = super::until_interrupted(end(&connection)).await;
    match (failed.try_recv(), report) {
        (Ok(error), Ok(mut report)) => {
            report.failures.push(format!("{context}: {error}").into());
            Ok(report)
        }
        (Ok(error), Err(_)) => Err(error).context(context),
        (Err(_), report) => report,
    }
}

/// Fails only if reading does. If the daemon stops listening, it says why.
fn send(mut input: impl Read, mut stream: &UnixStream) -> std::io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = input.read(&mut buffer)?
        && stream.write_all(&buffer[..count]).is_ok()
    {}
    Ok(())
}

async fn begin(client: &Client, request: &ControlRequest) -> Result<(Connection, UnixStream)> {
    let connection = client.send(request, None).await?;
    let event = client::next(&connection).await?;
    match (event.message, event.file) {
        (Event::Archive, Some(stream)) => Ok((connection, OwnedFd::from(stream).into())),
        (other, _) => {
            Err(client::result::<()>(other).err().context("the daemon sent no archive")?.into())
        }
    }
}

async fn end(connection: &Connection) -> Result<TransferReport> {
    Ok(client::result(client::next(connection).await?.message)?)
}

fn is_cut_off(error: &anyhow::Error) -> bool {
    use crate::api::control::{Code, Error};
    error.downcast_ref::<Error>().is_some_and(|error| error.code == Code::Interrupted)
}

fn is_cut_short(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|it| it.kind() == std::io::ErrorKind::InvalidData)
}

fn describe(report: &TransferReport, is_backup: bool) -> String {
    let snapshots = report.items.iter().filter(|item| item.id.starts_with("snap-")).count();
    match &report.items[..] {
        [item] if !is_backup => item.id.clone(),
        items => format!("{} sandboxes and {snapshots} snapshots", items.len() - snapshots),
    }
}

fn conclude(report: &TransferReport) -> ExitCode {
    for item in &report.items {
        for (port, host_port) in &item.ports {
            warn(&format!("port {port} of {} is now at 127.0.0.1:{host_port}", item.id));
        }
    }
    report.notes.iter().chain(&report.failures).for_each(|note| warn(&note.text));
    if report.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
