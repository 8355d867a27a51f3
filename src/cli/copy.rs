//! `cryobox cp`: files and folders between the host and a sandbox, or between two sandboxes.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::client::{self, Client};
use super::{progress, share, warn};
use crate::api::control::{ControlRequest, Event};
use crate::api::mcp::tools::LocalSource;
use crate::wire::Exported;

#[derive(clap::Args)]
pub struct Arguments {
    /// PATH or SANDBOX:PATH. A folder that ends in /. stands for its contents
    source: String,
    /// SANDBOX:PATH or PATH. If it is a folder, the copy goes into it
    destination: String,
    /// Has no effect: a folder is always copied whole
    #[arg(short, long, hide = true)]
    recursive: bool,
}

pub async fn copy(client: &Client, Arguments { source, destination, .. }: Arguments) -> Result<()> {
    match (in_a_sandbox(&source), in_a_sandbox(&destination)) {
        (None, Some((sandbox, path))) => copy_in(client, &source, sandbox, path).await,
        (Some((sandbox, path)), None) => {
            super::until_interrupted(copy_out(client, sandbox, path, &destination)).await
        }
        (Some(from), Some(to)) => super::until_interrupted(copy_between(client, from, to)).await,
        (None, None) => {
            bail!("one side must be SANDBOX:PATH; write ./ before a local name with a colon")
        }
    }
}

pub fn in_a_sandbox(text: &str) -> Option<(&str, &str)> {
    let (sandbox, path) = text.split_once(':').filter(|_| !text.starts_with(['/', '.']))?;
    Some((sandbox, if path.is_empty() { "." } else { path }))
}

/// What the copy is called if it goes into a folder. None if only its contents do.
fn own_name(path: &str) -> Option<&Path> {
    Path::new(path).file_name().map(Path::new).filter(|_| !path.ends_with("/."))
}

/// By way of the host, where the copy has the name that it has in the first sandbox.
async fn copy_between(client: &Client, from: (&str, &str), to: (&str, &str)) -> Result<()> {
    let staging = super::private_folder(super::temporary_folder())?;
    let folder = staging.path().display().to_string();
    copy_out(client, from.0, from.1, &folder).await?;
    let name = own_name(from.1).filter(|name| *name != Path::new("~"));
    let copy = format!("{folder}/{}", name.unwrap_or(Path::new(".")).display());
    copy_in(client, &copy, to.0, to.1).await
}

async fn copy_in(client: &Client, from: &str, sandbox: &str, to: &str) -> Result<()> {
    let (source, file) = share::open(Path::new(from), true)?;
    if let LocalSource::Folder { special: special @ 1.., .. } = source {
        warn(&format!("{special} pipes, sockets or devices were left out"));
    }
    let name = own_name(from).map(|name| name.display().to_string());
    let request = ControlRequest::CopyIn { sandbox: sandbox.into(), path: to.into(), name, source };
    let copied = progress::following("copying", &file, client.ask(&request, Some(&file))).await?;
    super::print_notes(&copied);
    Ok(())
}

async fn copy_out(client: &Client, sandbox: &str, from: &str, to: &str) -> Result<()> {
    // Like cp, this follows a link that the user has named.
    let real = Path::new(to).canonicalize().unwrap_or(Path::new(".").join(to));
    let is_folder = real.is_dir();
    ensure!(
        to != "-" && (is_folder || real.is_file() || Path::new(to).symlink_metadata().is_err()),
        "{to:?} is neither a file nor a folder; to stream a file, use: cryobox exec SANDBOX cat PATH"
    );
    let beside = if is_folder { &real } else { real.parent().unwrap_or(&real) };
    let staging =
        super::private_folder(beside).with_context(|| format!("cannot write in {beside:?}"))?;
    let received = staging.path().join("received");
    let request = ControlRequest::CopyOut { sandbox: sandbox.into(), path: from.into() };
    let exported = receive(client, &request, File::create(&received)?).await?;
    exported.notes.iter().for_each(|note| warn(&note.text));
    ensure!(
        exported.zipped || is_folder || !to.ends_with('/'),
        "there is no folder {to:?}; make it first"
    );
    // The name comes from the user's argument, since the guest's answer is not trusted.
    let name = own_name(from).filter(|name| is_folder && *name != Path::new("~"));
    let target = name.map_or(real.clone(), |name| real.join(name));
    let (failure, scratch) = (format!("cannot write {target:?}"), staging.path().join("unpacked"));
    let install = move || {
        if exported.zipped {
            return unzip(&received, &scratch, &target);
        }
        let mode = received.metadata()?.mode();
        let mode = mode | if exported.executable { (mode & 0o444) >> 2 } else { 0 };
        set_mode(&received, target.metadata().map_or(mode, |old| old.mode()))?;
        fs::rename(received, &target)
    };
    tokio::task::spawn_blocking(install).await?.context(failure)
}

pub async fn receive(
    client: &Client,
    request: &ControlRequest,
    mut file: File,
) -> Result<Exported> {
    let connection = client.send(request, None).await?;
    let bar = progress::bar("copying", None);
    loop {
        let received = client::next(&connection).await?;
        let Event::Stdout = received.message else { return Ok(client::result(received.message)?) };
        file.write_all(&received.body).context("cannot write the copy")?;
        bar.inc(received.body.len() as u64);
    }
}

/// A guest wrote the zip, so it is unpacked apart, and then moved in without following any link.
fn unzip(archive: &Path, scratch: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir(scratch)?;
    let disk = nix::sys::statvfs::statvfs(scratch)?;
    let mut zip = zip::ZipArchive::new(File::open(archive)?)?;
    let sizes = (0..zip.len()).map(|index| zip.by_index_raw(index).map_or(0, |entry| entry.size()));
    if sizes.fold(0, u64::saturating_add) > disk.blocks_available() * disk.fragment_size() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    zip.extract(scratch)?;
    fs::create_dir_all(target)?;
    merge(scratch, target)
}

fn merge(folder: &Path, target: &Path) -> io::Result<()> {
    set_mode(folder, 0o700)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (meta, target) = (entry.metadata()?, target.join(entry.file_name()));
        if meta.is_file() {
            set_mode(&entry.path(), meta.mode())?;
        }
        if !meta.is_dir() {
            fs::rename(entry.path(), target)?;
        } else if target.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
            merge(&entry.path(), &target)?;
        } else {
            fs::create_dir(&target).and_then(|()| merge(&entry.path(), &target))?;
            set_mode(&target, meta.mode())?;
        }
    }
    Ok(())
}

/// Never with setuid and its like.
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode & 0o777))
}
