//! Sends what this guest has changed of its image.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use nix::unistd::Pid;

use crate::file_changes::{self, Sender, Stamp, is_users};

pub fn run() -> Result<()> {
    // Every process of this guest but its first and this one, so that the files stand still.
    let _ = kill(Pid::from_raw(-1), Signal::SIGSTOP);
    let (mut input, mut output) = (super::buffered_stdin(), super::buffered_stdout()?);
    // gVisor's overlay copies every folder above a change, which gives it a new ctime.
    let stamps_tell_all = statfs("/")?.filesystem_type() == OVERLAYFS_SUPER_MAGIC;
    let (mut changed, mut removed) = (vec![PathBuf::from("/")], Vec::new());
    let mut pending = vec![(PathBuf::from("/"), true)];
    while let Some((folder, is_in_image)) = pending.pop() {
        let mut theirs = match is_in_image {
            true => ask_for_listing(&folder, &mut input, &mut output)?,
            false => BTreeMap::new(),
        };
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            let their_stamp = path.file_name().and_then(|name| theirs.remove(name));
            if !is_users(&path, &path) {
                continue;
            }
            let meta = path.symlink_metadata()?;
            if crate::guest::mounts::is_mounted(&meta) {
                continue;
            }
            let is_same = their_stamp == Some(file_changes::stamp(&meta));
            if meta.is_dir() && !(is_same && stamps_tell_all) {
                pending.push((path.clone(), their_stamp.is_some_and(file_changes::is_folder)));
            }
            changed.extend((!is_same).then_some(path));
        }
        removed.extend(theirs.into_keys().map(|name| folder.join(name)));
    }
    file_changes::send(&mut output, None::<()>)?;

    let mut sender = Sender::new(output, &[""]);
    // In one order, so that two exports share what has not changed.
    removed.sort();
    changed.sort();
    // Removals come first, while every path still leads where it did in the image.
    removed.into_iter().try_for_each(|path| sender.removal(path))?;
    changed.iter().try_for_each(|path| sender.entry(path, path))?;
    sender.finish()
}

fn ask_for_listing(
    folder: &Path,
    input: &mut impl BufRead,
    output: &mut impl Write,
) -> Result<BTreeMap<OsString, Stamp>> {
    file_changes::send(output, Some(folder.as_os_str()))?;
    output.flush()?;
    std::iter::from_fn(|| file_changes::receive(input).transpose()).collect()
}
