//! Sends what this guest has changed of its image.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::file_changes::{self, BUFFER_BYTES, Sender, Stamp};

/// Reads a listing of the files that need not be sent.
pub fn run() -> Result<()> {
    // Every process of this guest but its first and this one, so that the files stand still.
    let _ = kill(Pid::from_raw(-1), Signal::SIGSTOP);
    let (mut input, mut theirs) =
        (BufReader::with_capacity(BUFFER_BYTES, io::stdin()), BTreeMap::new());
    while let Some((path, stamp)) = file_changes::receive::<(OsString, Stamp)>(&mut input)? {
        theirs.insert(path, stamp);
    }
    let (mut sender, mut changed) = (Sender::new(super::buffered_stdout()?, ""), Vec::new());
    for entry in file_changes::walk(Path::new("/")) {
        let (path, stamp) = entry?;
        changed.extend((theirs.remove(path.as_os_str()) != Some(stamp)).then_some(path));
    }
    // Removals come first, while every path still leads where it did in the image.
    theirs.into_keys().try_for_each(|path| sender.removal(path))?;
    // In one order, so that two exports share what has not changed.
    changed.sort();
    changed.iter().try_for_each(|path| sender.entry(path, path))?;
    sender.finish()
}
